import os
import socket
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from support import crash, freeze, sql

from holdkeeper.errors import HoldkeeperError, InvalidInput
from holdkeeper.local import LocalPostgres
from holdkeeper.local.folder import ServerFolder


def test_the_url_is_a_superusers_on_a_utf8_database_on_loopback(postgres):
    names = ["is_superuser", "server_encoding", "listen_addresses", "unix_socket_directories", "fsync"]
    values = [sql(postgres.url, "SELECT current_setting(%s)", name)[0][0] for name in names]
    assert values == ["on", "UTF8", "127.0.0.1", "", "on"]


def test_nobody_gets_in_without_the_password(postgres):
    assert sql(postgres.url, "SELECT DISTINCT auth_method FROM pg_hba_file_rules") == [("scram-sha-256",)]
    with pytest.raises(psycopg.OperationalError, match="password authentication failed"):
        sql(postgres.url_for("holdkeeper", password="wrong"), "SELECT 1")


def test_url_for_takes_any_text(postgres):
    sql(postgres.url, """CREATE ROLE "a@b/c" LOGIN PASSWORD 'p:w%41 #?'""")
    url = postgres.url_for("holdkeeper", user="a@b/c", password="p:w%41 #?")
    assert sql(url, "SELECT current_user") == [("a@b/c",)]


def test_databases_are_cloned_and_dropped_while_in_use(postgres, empty_url):
    sql(empty_url, "CREATE TABLE t AS SELECT 1")
    clone = postgres.create_database(empty_url)
    with psycopg.connect(clone) as connection:
        assert connection.execute("TABLE t").fetchall() == [(1,)]
        postgres.drop_database(clone)
        connection.close()
    with pytest.raises(HoldkeeperError, match="does not exist"):
        postgres.create_database(clone)


def test_it_starts_again_at_the_same_url_after_a_stop_or_a_crash(own_postgres):
    url = own_postgres.url
    sql(url, "CREATE TABLE t AS SELECT 1")
    for end in (LocalPostgres.stop, crash, lambda server: (freeze(server), server.stop())):
        end(own_postgres)
        with pytest.raises(psycopg.OperationalError):
            sql(url, "SELECT 1")
        own_postgres.start()
        assert sql(url, "TABLE t") == [(1,)]


def test_a_throwaway_outlives_the_thread_that_started_it_but_not_close():
    server = LocalPostgres()
    with ThreadPoolExecutor(1) as thread:
        thread.submit(server.start).result()
    with server:
        assert sql(server.url, "SELECT 1 FROM pg_sleep(0.2)") == [(1,)]
        folder = server.log.parent
    assert not folder.exists()


def test_a_kept_server_has_the_same_url_and_data_and_stays_private(tmp_path):
    tmp_path.chmod(0o700)
    folder = tmp_path / "it's $HOME" / "café"
    with LocalPostgres(folder) as first:
        url = first.url
        sql(url, "CREATE TABLE t AS SELECT 1")
        crash(first)
    with LocalPostgres(folder) as second:
        assert second.url == url
        assert sql(url, "TABLE t") == [(1,)]
    private = [tmp_path, folder, folder / "data", folder / "holdkeeper-server.json", folder / "server.log"]
    assert [stat.S_IMODE(path.stat().st_mode) & 0o077 for path in private] == [0] * 5


def test_a_folder_in_use_or_whose_port_is_taken_is_refused(tmp_path):
    with LocalPostgres(tmp_path) as first:
        port = first.port
        with pytest.raises(HoldkeeperError, match="Another holdkeeper is using"), LocalPostgres(tmp_path):
            pass
        assert sql(first.url, "SELECT 1") == [(1,)]
    with (
        socket.create_server(("127.0.0.1", port)),
        pytest.raises(HoldkeeperError, match=f"Port {port}.* is taken"),
        LocalPostgres(tmp_path),
    ):
        pass


def test_somebody_elses_folder_or_a_file_is_left_alone(tmp_path):
    notes = tmp_path / "notes.txt"
    notes.write_text("mine")
    with pytest.raises(InvalidInput, match="not empty"):
        LocalPostgres(tmp_path).start()
    with pytest.raises(InvalidInput, match="Cannot keep a database in"):
        LocalPostgres(notes).start()
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can open another user's folder")
def test_root_does_not_take_over_a_users_database(tmp_path):
    ServerFolder(tmp_path).close()
    os.chown(tmp_path / "holdkeeper-server.json", 65534, -1)
    with pytest.raises(InvalidInput, match="another user's"):
        LocalPostgres(tmp_path).start()


def test_a_bad_setting_is_named():
    with pytest.raises(HoldkeeperError, match="work_mem"), LocalPostgres(settings={"work_mem": "plenty"}):
        pass


def test_the_owners_environment_does_not_redirect_it(monkeypatch, tmp_path):
    monkeypatch.setenv("PGDATA", str(tmp_path))
    monkeypatch.setenv("PGSSLMODE", "require")
    monkeypatch.setenv("PGOPTIONS", "-c default_transaction_read_only=on")
    with LocalPostgres() as server:
        assert server.create_database() != server.url
    assert not any(tmp_path.iterdir())


def test_importing_it_is_light():
    code = "import sys, holdkeeper.local; print(*{name.partition('.')[0] for name in sys.modules})"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"rattler", "rich", "typer", "opentelemetry", "structlog"} & set(loaded)
