"""What the tests of the daemon share."""

import signal
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psycopg

from support.commands import holdkeeper_json
from support.databases import sql


def insert_holds(url, count, lapsed_seconds=10):
    """By hand, so no worker can renew them, on either kind of database."""
    is_gateway = sql(url, "SELECT kind FROM holdkeeper.installation") == [("gateway",)]
    columns, values = (", idempotency_key, resolved_provider, resolved_model", ", gen_random_uuid(), 'p', 'm'")
    sql(
        url,
        f"""INSERT INTO cost_ledger_hold (tenant_id, estimated_usd, expires_at {columns * is_gateway})
            SELECT 'org:acme', 0.0085, now() - make_interval(secs => %s) {values * is_gateway}
            FROM generate_series(1, %s)""",
        lapsed_seconds,
        count,
    )


def states(url):
    return dict(sql(url, "SELECT state, count(*) FROM cost_ledger_hold GROUP BY state"))


def count_records(url, kind):
    return sql(url, "SELECT count(*) FROM holdkeeper.audit WHERE extra ->> 'kind' = %s", kind)[0][0]


def before_each_update(url, statement):
    sql(
        url,
        f"""CREATE FUNCTION interfere() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN {statement}; RETURN NEW; END $$;
            CREATE TRIGGER interfere BEFORE UPDATE ON cost_ledger_hold FOR EACH ROW EXECUTE FUNCTION interfere()""",
    )


def backends(url, condition="true"):
    """The server's processes that serve holdkeeper in this database."""
    query = "SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'holdkeeper'"
    return [pid for (pid,) in sql(url, f"{query} AND {condition}")]


@contextmanager
def locked(url, statement):
    with psycopg.connect(url) as connection:
        connection.execute(statement)
        yield


def status(url):
    return holdkeeper_json(url, "status", expect=None)


def get(address, path):
    """The status and the text of an HTTP reply."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        reply = direct.open(f"http://{address}{path}", timeout=10)
    except urllib.error.HTTPError as error:
        reply = error
    with reply:
        return reply.status, reply.read().decode()


def stop_by_each_signal(first, second):
    with ThreadPoolExecutor() as pool:
        for stopping in [pool.submit(first.stop, signal.SIGTERM), pool.submit(second.stop, signal.SIGINT)]:
            stopping.result()
    assert first.wait_for("process_shutdown", timeout=0)["signal"] == "SIGTERM"
    assert second.wait_for("process_shutdown", timeout=0)["signal"] == "SIGINT"
