"""Walks the chain once: checks every link, and replays every budget from nothing."""

import json
from collections import defaultdict
from datetime import datetime, timedelta
from decimal import Decimal
from hashlib import sha256
from zoneinfo import ZoneInfo

from chaos.auditor.findings import CLOCK_SLACK_SECONDS


class Budget:
    def __init__(self):
        self.cap, self.held = Decimal(0), Decimal(0)
        self.period, self.zone = "lifetime", ZoneInfo("UTC")
        self.spent_by_day = defaultdict(Decimal)
        self.changed_at = 0

    def configure(self, settings):
        self.period, self.zone = settings["period"], ZoneInfo(settings["timezone"])
        if not settings["prepaid"]:
            self.cap = Decimal(settings.get("cap_usd", "Infinity"))

    def day(self, at):
        return datetime.fromtimestamp(at, self.zone).date()

    def room(self, at):
        today = self.day(at)
        days_back = {"day": 0, "week": today.weekday(), "month": today.day - 1, "lifetime": 10_000}[self.period]
        first = today - timedelta(days_back)
        return self.cap - self.held - sum(spent for day, spent in self.spent_by_day.items() if day >= first)


def check_chain(connection, findings):
    budgets = defaultdict(Budget)
    for record in _linked_records(connection, findings):
        if "tenant_id" in record["extra"]:
            _replay(record, budgets, findings)
    for name, budget in budgets.items():
        cap, held = connection.execute("SELECT cap, held FROM holdkeeper.balance(%s)", [name]).fetchone()
        days = connection.execute("SELECT period, spent_usd FROM cost_ledger WHERE tenant_id = %s", [name])
        stored = Decimal("Infinity") if cap is None else cap, held, {day: spent for day, spent in days if spent}
        replayed = budget.cap, budget.held, {day: spent for day, spent in budget.spent_by_day.items() if spent}
        if stored != replayed:
            findings.violate("5", f"{name}: cap, held and spend are {stored}, but its records make {replayed}")


def _linked_records(connection, findings):
    previous, fields = "0" * 64, ["seq", "ts_ns", "op", "path", "extra", "prev_chain"]
    with connection.cursor("chain") as cursor:
        cursor.itersize = 5000
        for *values, link in cursor.execute(f"SELECT {', '.join(fields)}, chain FROM holdkeeper.audit ORDER BY seq"):
            record = dict(zip(fields, values, strict=True))
            findings.records += 1
            text = json.dumps(record, sort_keys=True, separators=(",", ":"), ensure_ascii=False)
            expected = findings.records, previous, sha256(text.encode() + bytes.fromhex(previous)).hexdigest()
            if (record["seq"], record["prev_chain"], link) != expected:
                findings.violate("5", f"the chain breaks at seq {record['seq']}")
            previous = link
            yield record


def _replay(record, budgets, findings):
    """The changes that a record claims are checked with its hold's history."""
    extra, seq, at = record["extra"], record["seq"], record["ts_ns"] // 1000 / 1e6
    kind = extra["kind"]
    held_change, charge = Decimal(extra.get("held_change_usd", 0)), Decimal(extra.get("charge_usd", 0))
    for name in [extra["tenant_id"], *extra.get("also", ())]:
        budget = budgets[name]
        if kind == "ai.hold_expired":
            budget.held -= Decimal(extra["refund_amount_usd"])
        # An expiry is decided under its hold's lock alone, so it has no place in the order of the budget's lock.
        if kind.startswith("ai.hold_expired"):
            continue
        if at < budget.changed_at - CLOCK_SLACK_SECONDS:
            early = budget.changed_at - at
            findings.violate("6", f"seq {seq} is timed {early:.3f} s before the change to {name} that it waited for")
        budget.changed_at = at
        if kind == "ai.budget_set":
            budget.configure(extra["budget"])
        elif kind == "ai.credit_granted":
            budget.cap += Decimal(extra["amount_usd"])
        budget.held += held_change
        if charge:
            budget.spent_by_day[budget.day(at)] += charge
        if (kind == "ai.hold_reserved" or held_change > 0) and budget.room(at) < 0:
            findings.violate("1", f"seq {seq} reserves {held_change}, and leaves {name} with {budget.room(at)}")
