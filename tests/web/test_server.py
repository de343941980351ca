"""The command: whom it answers, how it ends, and the databases that it may be given."""

import signal
import socket
import subprocess
import sys

import psutil
import psycopg
import pytest
from support import Standby, environment, holdkeeper, migrated, sql, wait_until
from support.clients import start, waiters
from support.holds import seed
from support.roles import Site

from holdkeeper import Ledger
from holdkeeper.testing import lapse

NO_SUCH_ID = "00000000-0000-0000-0000-000000000000"


@pytest.fixture
def ui(serve, url):
    """A server for this test alone."""
    return serve(url)


def test_it_answers_only_on_loopback_and_only_with_the_token_which_it_never_repeats(ui, ledger):
    ledger.set_budget("acme", cap=5)
    listening = [each.laddr for each in psutil.Process(ui.process.pid).net_connections() if each.status == "LISTEN"]
    assert listening == [("127.0.0.1", ui.port)]
    assert len(ui.token) >= 32

    for path in ("", "budget?tenant=acme", "statement.csv?tenant=acme", "style.css", "nowhere"):
        allowed = ui.client.get(path)
        assert allowed.status_code == (404 if path == "nowhere" else 200)
        assert ui.token not in allowed.text and "set-cookie" not in allowed.headers
        assert allowed.headers["content-security-policy"].startswith("default-src 'none'; style-src 'self';")
        assert (allowed.headers["referrer-policy"], allowed.headers["cache-control"]) == ("no-referrer", "no-store")
        for prefix in (
            "",
            "/",
            f"/{ui.token[:-1]}",
            f"/{ui.token}x",
            f"/{ui.token.swapcase()}",
            "/é",
            f"/x/{ui.token}",
        ):
            for method in ("GET", "POST"):
                refused = ui.client.request(method, f"{ui.origin}{prefix}/{path}")
                assert refused.status_code == 403 and refused.text.startswith("Open the whole address")
    assert "acme" in ui.get(ui.address.rstrip("/"))
    assert ui.client.post("").status_code == 405

    ui.process.send_signal(signal.SIGINT)
    assert ui.process.communicate(timeout=30) == ("", "")
    assert ui.process.returncode == 0


def test_sigterm_ends_it_quietly_while_a_page_waits_and_its_port_is_free_at_once(ui, url, serve):
    ui.get()
    with psycopg.connect(url) as connection:
        connection.execute("LOCK holdkeeper.budget")
        start(ui.get)
        wait_until(lambda: waiters(url))
        ui.process.terminate()
        assert ui.process.communicate(timeout=5) == ("", "")
    assert ui.process.returncode == 0
    again = serve(url, "--port", ui.port)
    assert again.port == ui.port and again.token != ui.token


def test_a_busy_port_gets_one_sentence(url):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        done = holdkeeper(url, "ui", "--port", port, expect=1)
    assert done.stderr == f"Cannot listen on port {port} (address already in use); choose another with --port.\n"
    assert not done.stdout


def test_a_missing_extra_gets_one_sentence(url):
    program = "import sys; sys.modules['jinja2'] = None; from holdkeeper.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", program, "ui"], env=environment(url), capture_output=True, text=True)
    [sentence] = done.stderr.splitlines()
    assert done.returncode == 1 and "needs jinja2" in sentence and "extra `ui`" in sentence


def test_it_does_not_start_without_a_database_url():
    assert "DATABASE_URL" in holdkeeper(None, "ui", expect=2).stderr


def test_bad_addresses_get_a_page_that_names_the_cause(ui, ledger):
    ledger.set_budget("acme", cap=5)
    for path, code, cause in [
        ("budget?tenant=nobody", 404, "There is no budget"),
        ("budget?tenant=%ff", 404, "There is no budget"),
        ("budget", 400, "needs a value for tenant"),
        ("budget?tenant=%00", 400, "NUL"),
        (f"budget?tenant={'x' * 256}", 400, "255"),
        *((f"?budgets={bad}", 400, "must be a whole number") for bad in ("0", "-1", "x", "²", "9" * 5000, "")),
        ("?budgets=9", 200, "The list ends before this page."),
        *(
            (f"{path}?tenant={query}", code, cause)
            for path in ("spend", "statement", "statement.csv")
            for query, code, cause in [
                ("acme&from=May", 400, "must be a day"),
                ("acme&from=2026-05-02&to=2026-05-01", 400, "after the last"),
                ("acme&to=0001-01-01", 200, ""),
                ("acme&from=9999-12-31", 200, ""),
                ("nobody", 404, "no budget"),
            ]
        ),
        ("spend?tenant=acme&by=colour", 400, "metadata."),
        ("spend?tenant=acme&key=%00", 400, "NUL"),
        ("statement?tenant=acme&after=x", 400, "after"),
        ("hold?id=7", 400, "must be a UUID"),
        (f"hold?id={NO_SUCH_ID}", 404, "No hold has the id"),
        ("search?q=nothing", 404, "Nothing was found"),
        ("search?q=%00", 400, "NUL"),
        ("a/b/c", 404, 'href="../../style.css"'),
    ]:
        assert cause in ui.get(path, code), path


def test_it_explains_an_unmigrated_or_unreachable_database_and_recovers(serve, own_postgres):
    ui = serve(own_postgres.url)
    assert "<code>holdkeeper migrate</code>" in ui.get(expect=503)
    migrated(own_postgres.url)
    assert "There are no budgets yet" in ui.get()
    own_postgres.stop()
    down = ui.get(expect=503)
    assert (
        "Cannot reach the database" in down
        and psycopg.conninfo.conninfo_to_dict(own_postgres.url)["password"] not in down
    )
    own_postgres.start()
    assert "There are no budgets yet" in ui.get()


def test_a_gateways_database_has_health_and_timelines_by_id(serve, gateway_url):
    [hold_id] = seed(gateway_url, prefix="call-")
    ui = serve(gateway_url)
    front = ui.get()
    assert "No daemon is running" in front and "belongs to a gateway" in front
    assert "only the holds that expired" in ui.get(f"search?q={hold_id}", 404)
    with Ledger(gateway_url) as ledger:
        ledger.run_tick()
    timeline = ui.get(f"search?q={hold_id}")
    assert "org:acme" in timeline and timeline.count("held -0.0085") == 1
    assert "search by id" in ui.get("search?q=call-1", 404)
    assert "belong to a gateway" in ui.get("budget?tenant=org:acme", 503)


def late_settle(url):
    """A hold with a sealed expiry, and then a settle that is not sealed."""
    with Ledger(url) as ledger:
        ledger.set_budget("acme", cap=10)
        ledger.set_budget("account", prepaid=True)
        ledger.set_allowance("account", 2, every="day")
        hold = ledger.reserve("acme", 3, ttl=60, reference="job-1")
        lapse(ledger, hold.id)
        ledger.run_tick()
        ledger.settle(hold.id, "1.25")


def assert_shows_all_and_seals_nothing(ui, url):
    assert "8.75" in ui.get() and "8.75" in ui.get("budget?tenant=acme")
    assert all("1.25" in ui.get(f"{path}?tenant=acme") for path in ("spend", "statement", "statement.csv"))
    assert "2.00 a day" in ui.get("search?q=acc")
    timeline = ui.get("search?q=job-1")
    assert "held -3.00" in timeline and "cost +1.25" in timeline and timeline.count("not sealed yet") == 1
    assert sql(url, "SELECT kind FROM holdkeeper.audit_pending") == [("hold_settled",)]


def test_an_applications_role_is_enough(serve, postgres):
    with Site(postgres).grant() as site:
        late_settle(site.owner)
        assert_shows_all_and_seals_nothing(serve(site.app), site.owner)


def test_a_standby_is_enough(serve, own_postgres):
    late_settle(migrated(own_postgres.url))
    with Standby(own_postgres) as standby:
        ui = serve(standby.url)
        assert_shows_all_and_seals_nothing(ui, standby.url)
        assert "Read from a standby" in ui.get()
