"""Walks the chain once: checks every link, and replays every budget from nothing."""

import json
from collections import defaultdict
from datetime import datetime, time, timedelta
from decimal import Decimal
from hashlib import sha256
from zoneinfo import ZoneInfo

from chaos.auditor.findings import CLOCK_SLACK_SECONDS


class Budget:
    def __init__(self):
        self.cap, self.held, self.allows_nothing = Decimal(0), Decimal(0), False
        self.period, self.zone = "lifetime", ZoneInfo("UTC")
        self.spent_by_day = defaultdict(Decimal)  # for reports, by the day of recording
        self.changed_at = 0
        self._counted_by_minute = defaultdict(Decimal)  # against the cap, whatever its zone and period become

    def configure(self, settings):
        self.period, self.zone = settings["period"], ZoneInfo(settings["timezone"])
        if not settings["prepaid"]:
            self.cap = Decimal(settings.get("cap_usd", "Infinity"))
            self.allows_nothing = self.cap == 0

    def day(self, at):
        return datetime.fromtimestamp(at, self.zone).date()

    def count(self, at, amount):
        self._counted_by_minute[at // 60 * 60] += amount

    def period_start(self, at):
        today = self.day(at)
        days_back = {"day": 0, "week": today.weekday(), "month": today.day - 1, "lifetime": 10_000}[self.period]
        return datetime.combine(today - timedelta(days_back), time(), self.zone).timestamp()

    def spent(self, at):
        start = self.period_start(at)
        return sum(amount for minute, amount in self._counted_by_minute.items() if minute >= start)

    def room(self, at):
        return Decimal("-Infinity") if self.allows_nothing else self.cap - self.held - self.spent(at)


class Charges:
    """What stands of each hold's charges. A give-back takes from the latest, and counts when those were made."""

    def __init__(self):
        self._by_hold = defaultdict(list)

    def dated(self, hold_id, at, charge):
        """The times at which a charge counts, with its part at each."""
        if not charge or not hold_id:
            return [(at, charge)]
        standing, parts = self._by_hold[hold_id], []
        if charge > 0:
            standing.append((at, charge))
            return [(at, charge)]
        while charge < 0 and standing:
            charged_at, amount = standing.pop()
            parts.append((charged_at, max(charge, -amount)))
            charge += amount
        if charge > 0:
            standing.append((charged_at, charge))
        return parts


def check_chain(connection, findings):
    budgets, charges = defaultdict(Budget), Charges()
    for record in _linked_records(connection, findings):
        if "tenant_id" in record["extra"]:
            _replay(record, budgets, charges, findings)
    for name, budget in budgets.items():
        query = "SELECT coalesce(cap, 'Infinity'), held, spent, period_start FROM holdkeeper.balance(%s)"
        *figures, start = connection.execute(query, [name]).fetchone()
        days = connection.execute("SELECT period, spent_usd FROM cost_ledger WHERE tenant_id = %s", [name])
        stored = *figures, {day: spent for day, spent in days if spent}
        by_day = {day: spent for day, spent in budget.spent_by_day.items() if spent}
        replayed = budget.cap, budget.held, budget.spent(start.timestamp() if start else budget.changed_at), by_day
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


def _replay(record, budgets, charges, findings):
    """The changes that a record claims are checked with its hold's history."""
    extra, seq, at = record["extra"], record["seq"], record["ts_ns"] // 1000 / 1e6
    kind = extra["kind"]
    held_change, charge = Decimal(extra.get("held_change_usd", 0)), Decimal(extra.get("charge_usd", 0))
    dated = charges.dated(extra.get("hold_id"), at, charge)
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
            calendar = budget.period, budget.zone
            budget.configure(extra["budget"])
            findings.events["change of zone or period"] += bool(budget.spent_by_day) and calendar != (
                budget.period,
                budget.zone,
            )
        elif kind == "ai.credit_granted":
            budget.cap += Decimal(extra["amount_usd"])
        budget.held += held_change
        if charge:
            budget.spent_by_day[budget.day(at)] += charge
            for counts_at, amount in dated:
                budget.count(counts_at, amount)
                findings.events["give-back of an earlier period's charge"] += (
                    counts_at < at and counts_at < budget.period_start(at)
                )
        if (kind == "ai.hold_reserved" or held_change > 0) and budget.room(at) < 0:
            findings.violate("1", f"seq {seq} reserves {held_change}, and leaves {name} with {budget.room(at)}")
