"""Fills a database of each kind with every sort of row, and freezes it for the upgrade tests.

Run it once for each release, with that release installed: `python tests/upgrade/freeze.py FOLDER`.
It writes KIND.dump, and beside it KIND.json: what that release itself answered about the database.
"""

import json
import re
import subprocess
import sys
from dataclasses import asdict
from datetime import UTC, datetime, timedelta
from pathlib import Path
from uuid import uuid4

import psycopg

from holdkeeper import Ledger, Settle
from holdkeeper.local import LocalPostgres
from holdkeeper.testing import set_clock

NOW = datetime(2026, 3, 31, 12, tzinfo=UTC)
ODD_NAME = '東京 "é" \\ \n'

HOSTS_OWN = """
    CREATE TABLE jobs (name text PRIMARY KEY, hold_id uuid REFERENCES cost_ledger_hold);
    CREATE TABLE closings (hold_id uuid, state text);
    CREATE FUNCTION note_closing() RETURNS trigger LANGUAGE plpgsql AS $$
        BEGIN INSERT INTO public.closings VALUES (NEW.id, NEW.state); RETURN NULL; END $$;
    CREATE TRIGGER note_closing AFTER UPDATE ON cost_ledger_hold
        FOR EACH ROW WHEN (NEW.state <> OLD.state) EXECUTE FUNCTION note_closing();
    CREATE VIEW spend_by_day AS SELECT tenant_id, period, spent_usd FROM cost_ledger;
    GRANT SELECT ON cost_ledger TO frozen_other;
    GRANT SELECT (id, state) ON cost_ledger_hold TO frozen_other"""


class Filling:
    def __init__(self, ledger, connection):
        self.ledger, self.execute = ledger, connection.execute
        self.replays = []  # of calls that the next release must answer as repeats

    def at(self, **ago):
        set_clock(self.ledger, NOW - timedelta(**ago))

    def once(self, method, *args, **options):
        self.replays.append([method, args, options])
        return getattr(self.ledger, method)(*args, **options)

    def spend(self, tenant, amount, **options):
        return self.once("settle", self.ledger.reserve(tenant, 1, ttl=60, **options).id, amount)

    def insert_hold(self, tenant, lapsed_seconds, columns="", values=""):
        return self.execute(
            f"""INSERT INTO cost_ledger_hold (tenant_id, idempotency_key, estimated_usd, expires_at {columns})
                VALUES (%s, gen_random_uuid(), 0.0085, holdkeeper.clock() - %s * interval '1 s' {values})
                RETURNING id""",
            [tenant, lapsed_seconds],
        ).fetchone()[0]

    def daemons_traces(self, failed_id, unsealed_id):
        daemon = uuid4()
        self.execute("SELECT holdkeeper.touch_daemon(%s, 'host', 7, 30, NULL, 0, NULL)", [daemon])
        self.execute("SELECT holdkeeper.lease_relay(%s, 10, 3, NULL)", [daemon])
        self.execute("SELECT holdkeeper.note_expiry_failure(%s, 'a trigger failed')", [failed_id])
        self.execute("SELECT holdkeeper.expire_hold(%s, 'TICK', 'infinity')", [unsealed_id])
        self.execute("SELECT holdkeeper.finish_tick('TICK', %s)", [[unsealed_id]])


def fill_gateway(fill):
    required = ", resolved_provider, resolved_model", ", 'p', 'm'"
    fill.at(hours=1)
    fill.execute("INSERT INTO cost_ledger (tenant_id, period, monthly_cap_usd) VALUES ('org:acme', '2026-03-01', 100)")
    for tenant in ("org:acme", ODD_NAME):
        fill.insert_hold(tenant, 10, *required)
    fill.ledger.run_tick()
    fill.at()
    fill.execute("INSERT INTO jobs VALUES ('open', %s)", [fill.insert_hold("org:acme", -60, *required)])
    fill.daemons_traces(*(fill.insert_hold("org:acme", 10, *required) for _ in range(2)))


def fill_ledger(fill):
    ledger = fill.ledger
    fill.at(days=45)
    ledger.set_budget("org", cap=1000)
    ledger.set_budget("team", cap=500, period="week", timezone="Asia/Tokyo", also=["org"])
    ledger.set_budget("key", cap=100, period="day", timezone="Asia/Kathmandu", also=["team"])
    ledger.set_budget("wallet", prepaid=True)
    ledger.set_budget(ODD_NAME, cap=None, period="lifetime")
    ledger.set_budget("closed", cap=0)
    for name in ("refunded next day", "moved zone"):
        ledger.set_budget(name, cap=100, period="day")
    for amount, reference in ((100, "invoice-1"), (50, "invoice-2"), (-20, "chargeback")):
        fill.once("grant", "wallet", amount, reference=reference)
    for days in (45, 20, 1, 0):
        fill.at(days=days, hours=2)
        fill.spend("key", f"{days + 1}.000000000001", also=["wallet"], metadata={"model": "é"})
        fill.once("adjust", ODD_NAME, days - 3, reference=f"ticket-{days}", note="not metered")

    fill.at(hours=16)
    yesterdays = fill.spend("refunded next day", 80)
    fill.spend("moved zone", 100)
    fill.at(hours=1)
    fill.once("refund", yesterdays.id, reference="sorry")
    ledger.set_budget("moved zone", timezone="Asia/Tokyo")

    late, dead = (ledger.reserve("key", 5, ttl=60, reference=name) for name in ("late", "dead"))
    ledger.progress(dead.id, 1)
    fill.once("release", ledger.reserve("key", 2, ttl=60).id, "not needed")
    fill.once("refund", fill.spend("key", 9).id, 4, reference="ticket-5", note="goodwill")
    lowered = ledger.reserve("team", 30, ttl=None)
    ledger.progress(lowered.id, 25)
    fill.once("settle", lowered.id, 20)
    ledger.reserve("wallet", 6, ttl=None, reference="job:judged")
    fill.execute("SELECT holdkeeper.cover_prefix('job:', 'host:decide')")
    ledger.reconcile_holds(older_than=0, reference_prefix="job:", reconciler=lambda hold: Settle(3))
    fill.once("reserve", "wallet", 4, ttl=60, reference="job:lapsed")
    fill.at(minutes=30)
    ledger.run_tick()
    fill.once("settle", late.id, 7)
    ledger.run_tick()

    # None of the rest is sealed.
    fill.at()
    running = fill.once("reserve", "key", 10, ttl=600, reference="running", metadata={"job": 1})
    ledger.progress(running.id, 3)
    ledger.resize(running.id, 12)
    fill.execute("INSERT INTO jobs VALUES ('open', %s)", [running.id])
    fill.once("grant", "wallet", 5, reference="invoice-3")
    fill.once("adjust", "key", "0.5", reference="ticket-6")
    fill.spend(ODD_NAME, 2)
    ledger.set_budget("key", cap=120)
    fill.execute("SELECT holdkeeper.cover_prefix('old:', 'host:old'), holdkeeper.drop_prefix('old:', false)")
    fill.daemons_traces(fill.insert_hold("stranger", 10), fill.insert_hold("key", 10))


def answers(fill, kind):
    """The last thing that it does is to seal, so it comes after the dump."""

    def head():
        return fill.execute("SELECT seq || ':' || chain FROM holdkeeper.chain_head").fetchone()[0]

    fill.at()
    found = {"now": NOW, "replays": fill.replays, "head": head()}
    if kind == "ledger":
        tenants = [name for (name,) in fill.execute("SELECT tenant FROM holdkeeper.budgets ORDER BY 1")]
        ids = [id for (id,) in fill.execute("SELECT id FROM cost_ledger_hold ORDER BY 1")]
        found["balances"] = {name: asdict(fill.ledger.balance(name)) for name in tenants}
        found["holds"] = [asdict(fill.ledger.get(id)) for id in ids]
    fill.execute("SELECT holdkeeper.seal()")
    return found | {"head_when_sealed": head()}


def freeze(server, kind, folder):
    url = server.create_database()
    with Ledger(url) as ledger, psycopg.connect(url, autocommit=True) as connection:
        if kind == "gateway":
            connection.execute((Path(__file__).parents[1] / "support" / "gateway.sql").read_text())
        ledger.migrate(grant_app=["frozen_app"], grant_daemon=["frozen_daemon"])
        connection.execute(HOSTS_OWN)
        fill = Filling(ledger, connection)
        {"ledger": fill_ledger, "gateway": fill_gateway}[kind](fill)
        set_clock(ledger, None)
        dump = subprocess.check_output(["pg_dump", "--no-owner", "--inserts", url], text=True)
        # Without psql's own commands, a driver can load it.
        (folder / f"{kind}.dump").write_text(re.sub(r"^\\(un)?restrict .*\n", "", dump, flags=re.MULTILINE))
        (folder / f"{kind}.json").write_text(json.dumps(answers(fill, kind), default=str, indent=1) + "\n")
    with (folder / f"{kind}.jsonl").open("w") as export:
        subprocess.check_call(
            [sys.executable, "-m", "holdkeeper", "audit", "export", "--database-url", url], stdout=export
        )


if __name__ == "__main__":
    with LocalPostgres() as server:
        with psycopg.connect(server.url, autocommit=True) as administrator:
            administrator.execute("CREATE ROLE frozen_app; CREATE ROLE frozen_daemon; CREATE ROLE frozen_other")
        for kind in ("ledger", "gateway"):
            freeze(server, kind, Path(sys.argv[1]))
