"""A database that is away, that refuses the server, or whose history has been pruned."""

import pytest
from support import Proxy, holdkeeper, sql, wait_until
from support.books import figures
from support.clients import cut_off
from support.pruning import keep_history, prune
from support.roles import Site
from support.servers import Server, answer, every_item, make_key, raw_request, reservation, send

from holdkeeper import Ledger

pytestmark = pytest.mark.xdist_group("server")


def test_costs_that_come_in_an_outage_are_recorded_after_it_if_their_key_may(site, tenant, prefix):
    ledger, outsider = site.ledger, f"{prefix}outsider"
    ledger.set_budget(outsider, cap=100)
    key, revoked = site.key("spend", tenant), make_key(site.url, name=f"revoked-{prefix[:-1]}")
    reader = site.key("read")
    early, late, running, last = (ledger.reserve(tenant, 5, ttl=600).id for _ in range(4))
    outside = ledger.reserve(outsider, 5, ttl=600).id
    adjustment = {"tenant": tenant, "amount": 4, "reference": "call", "note": "private"}

    def begin_outage():
        cut_off(proxy)
        wait_until(lambda: server.client().get("/healthz").status_code == 503)

    seconds = {"keyring._READ": 1, "keyring._TRUSTED": 2, "process._CALL": 2}
    with Proxy(site.url) as proxy, Server(proxy.url, seconds=seconds) as server:
        wait_until(lambda: server.client().get("/healthz").status_code == 200)
        cut_off(proxy)  # the key is still trusted, but the hold's tenant cannot be read
        send(server.port, raw_request("POST", f"/v1/holds/{early}/settle", key, {"actual": 1})).close()
        begin_outage()
        for sender, path, body in [
            (key, f"/v1/holds/{late}/settle", {"actual": 2}),
            (key, f"/v1/holds/{running}/progress", {"total": 3}),
            (key, "/v1/adjustments", adjustment),
            (key, "/v1/adjustments", adjustment),
            (key, f"/v1/holds/{outside}/settle", {"actual": 20}),
            (key, "/v1/adjustments", adjustment | {"amount": -20, "reference": "back"}),
            (key, "/v1/adjustments", {"amount": 20}),
            (reader, "/v1/adjustments", adjustment | {"reference": "reader"}),
            (revoked, "/v1/adjustments", adjustment | {"reference": "revoked"}),
        ]:
            answer(server.client(sender).post(path, json=body), 503, "unavailable")
        server.wait_for("cost_kept", 7)
        holdkeeper(site.url, "key", "revoke", f"revoked-{prefix[:-1]}")
        proxy.heal()
        server.wait_for("cost_not_recorded", 3)
        wait_until(lambda: figures(ledger, tenant) == (10, 7, 83))
        assert figures(ledger, outsider) == (0, 5, 95)

        begin_outage()
        answer(server.client(key).post(f"/v1/holds/{last}/settle", json={"actual": "0.5"}), 503)
        server.process.terminate()
        assert server.process.wait(60) == 1
        logged = {"operation": "settle", "id": str(last), "actual": "0.5"}
        wait_until(lambda: any(entry.items() > logged.items() for entry in server.events("cost_not_recorded")))
    assert "private" not in "".join(server.lines)


def test_a_lasting_error_of_the_database_is_not_a_call_to_repeat(postgres):
    with Site(postgres).grant() as roles, Server(roles.app) as server, Ledger(roles.owner) as ledger:
        api, role = server.client(make_key(roles.owner)), roles.names["app"]
        ledger.set_budget("acme", cap=10)
        hold = answer(api.post("/v1/holds", json=reservation("acme")))

        def assert_refused(reply):
            assert role not in answer(reply, 424, "database_error")["detail"]
            assert "retry-after" not in reply.headers

        ledger.migrate(revoke=[role], grant_spender=[role], grant_reader=[role])
        assert_refused(api.post("/v1/holds", json=reservation("acme")))
        ledger.migrate(revoke=[role], grant_reader=[role])
        assert_refused(api.post(f"/v1/holds/{hold['id']}/settle", json={"actual": 1}))
        ledger.migrate(grant_app=[role])
        wait_until(lambda: figures(ledger, "acme") == (1, 0, 9))

        sql(roles.owner, "DROP SCHEMA holdkeeper CASCADE")
        assert_refused(api.get("/v1/budgets"))
        server.wait_for("keys_unreadable")
        assert_refused(server.client("hk_" + "0" * 64).get("/v1/budgets"))  # which needs the keys read
        wait_until(lambda: any("holdkeeper migrate" in entry.get("error", "") for entry in server.events("requests")))


def test_reports_over_pruned_days_are_right_or_refused_and_so_is_one_that_takes_too_long(postgres, fresh_template):
    url = postgres.create_database(fresh_template)
    holds, days = keep_history(url), {"first": "2026-01-01", "last": "2026-12-31"}
    with Server(url, seconds={"readers._READ": 3}) as server:
        clients = [server.client(make_key(url, "manage", *prefixes)) for prefixes in [(), ("team", "acct", "user:1")]]
        queries = [("spend", {"by": by}) for by in ("day", "budget")] + [("credits", {"tenant": "acct"})]

        def totals(api):
            rows = [every_item(api, f"/v1/{path}", limit=1, **days, **query) for path, query in queries]
            rows[1] = [row for row in rows[1] if row["key"] not in ("leaver", None)]  # which is erased
            return rows

        before = list(map(totals, clients))
        prune(url)
        assert list(map(totals, clients)) == before
        for api in clients:
            assert "pruned" in {entry["kind"] for entry in every_item(api, "/v1/statement", tenant="team", limit=1)}
            assert every_item(api, "/v1/spend", limit=1, **days)
            for query in ({"by": "metadata.model"}, {"budget": "team"}):
                assert "start on 2026-01-0" in answer(api.get("/v1/spend", params=days | query), 422)["detail"]
            answer(api.post(f"/v1/holds/{holds.gone}/settle", json={"actual": 1}), 404, "unknown_hold")

        slow = "SELECT NULL::json FROM pg_sleep(5)"
        sql(url, f"CREATE OR REPLACE FUNCTION holdkeeper.report_refusal(tenant text) RETURNS json RETURN ({slow})")
        assert "fewer days" in answer(clients[0].get("/v1/spend", params=days), 422, "invalid_input")["detail"]
    postgres.drop_database(url)
