"""`holdkeeper run --budget-metrics`."""

import subprocess

from support import Daemon, holdkeeper, require_program, sql, wait_until
from support.books import spend
from support.daemons import get


def gauges(daemon):
    prefix = "holdkeeper_budget_"
    return {name.removeprefix(prefix): value for name, value in daemon.metrics().items() if name.startswith(prefix)}


def test_each_cap_of_the_matching_budgets_has_gauges_until_they_cannot_be_read(ledger, url):
    odd = 'team:"é"\\\n'
    ledger.set_budget("team:a", caps={"day": 5, "month": 50})
    ledger.set_budget(odd, cap=None)
    ledger.set_budget("wallet", prepaid=True)
    ledger.grant("wallet", 20)
    spend(ledger, 1.5, "team:a")
    ledger.reserve("team:a", 2, ttl=None, also=["wallet"])
    caps = [("team:a", "day", 5, 1.5, 2), ("team:a", "month", 50, 1.5, 2), ("wallet", "lifetime", 20, 0, 2)]
    wanted = {
        f"{name}{{period={period},tenant={tenant}}}": figure
        for tenant, period, *figures in [*caps, (odd, "month", None, 0, 0)]
        for name, figure in zip(("cap", "spent", "held"), figures, strict=True)
        if figure is not None
    }
    with Daemon(url, "--budget-metrics", "team:", "--budget-metrics", "w", "--budget-metrics", "team:a") as daemon:
        wait_until(lambda: gauges(daemon) == wanted)
        text = get(daemon.address, "/metrics")[1]
        sql(url, "ALTER VIEW holdkeeper.budgets RENAME TO hidden")
        daemon.wait_for("budget_metrics_failed")
        assert gauges(daemon) == {}
        daemon.stop()
    lint = subprocess.run([require_program("promtool"), "check", "metrics"], input=text, capture_output=True, text=True)
    assert "holdkeeper_budget" not in lint.stderr


def test_only_the_first_thousand_budgets_have_gauges_and_the_log_says_so(ledger, url):
    ledger.set_default("user:", cap=5)
    sql(
        url, "INSERT INTO holdkeeper.budget (tenant_id, follows) SELECT 'user:' || generate_series(1000, 2001), 'user:'"
    )
    with Daemon(url, "--budget-metrics", "user:") as daemon:
        assert daemon.wait_for("budget_metrics_limited")["last"] == "user:1999"
        assert len(gauges(daemon)) == 3000


def test_a_gateways_database_has_no_budgets_to_show(gateway_url):
    assert "belong to a gateway" in holdkeeper(gateway_url, "run", "--budget-metrics", "", expect=2, timeout=60).stderr
