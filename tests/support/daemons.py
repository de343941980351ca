"""What the tests of the daemon share."""

import signal
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

from support.commands import holdkeeper_json
from support.databases import sql


def count_records(url, kind):
    return sql(url, "SELECT count(*) FROM holdkeeper.audit WHERE extra ->> 'kind' = %s", kind)[0][0]


def backends(url, condition="true"):
    """The server's processes that serve holdkeeper in this database."""
    query = "SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'holdkeeper'"
    return [pid for (pid,) in sql(url, f"{query} AND {condition}")]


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
