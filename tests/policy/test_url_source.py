"""A SQL policy connects from its worker, to the URL that its caller was given."""

import pickle

import pytest

from holdkeeper import Unavailable
from holdkeeper.db.connection import Database
from holdkeeper.policy.reconcilers import prepare


def test_its_connection_error_names_where_the_url_was_given(postgres, monkeypatch, tmp_path):
    url = postgres.create_database()
    postgres.drop_database(url)
    monkeypatch.setenv("HOLDKEEPER_DATABASE_URL", url)
    (tmp_path / "keep.sql").write_text("SELECT 'keep', NULL")
    with Database() as database:
        load = pickle.loads(prepare(tmp_path / "keep.sql", database, 60).loader)
    with pytest.raises(Unavailable, match="correct HOLDKEEPER_DATABASE_URL"):
        load()
