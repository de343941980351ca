import pytest
from support.pruning import keep_history


@pytest.fixture(scope="session")
def history_template(postgres, fresh_template):
    template = postgres.create_database(fresh_template)
    return template, keep_history(template)


@pytest.fixture
def holds(history_template):
    return history_template[1]


@pytest.fixture
def old_url(postgres, history_template):
    """A new database with the history of `keep_history`."""
    url = postgres.create_database(history_template[0])
    yield url
    postgres.drop_database(url)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "archives"
