"""Walks the chain once: checks every link, and replays every budget from nothing."""

import json
from collections import defaultdict
from decimal import Decimal
from hashlib import sha256

from chaos.auditor.budget import Budget
from chaos.auditor.credit import DERIVED, Credit
from chaos.auditor.findings import CLOCK_SLACK_SECONDS
from chaos.auditor.history import EXPIRY
from chaos.auditor.settings import Settings

_USES = ("ai.hold_reserved", "ai.spend_adjusted", "ai.cap_raised", "ai.credit_granted", "ai.credit_debited")
_NOW = "SELECT extract(epoch FROM holdkeeper.clock())::float"
_GRANTS = "SELECT number, amount, used, expired, taken_back FROM holdkeeper.grants WHERE tenant = %s"
_FIGURES = "SELECT coalesce(cap, 'Infinity'), held, spent, mode FROM holdkeeper.budgets WHERE tenant = %s"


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


class Replay:
    """The changes that a record claims are checked with its hold's history."""

    def __init__(self, timelines, followers, events, findings, unreserved):
        self._timelines, self._followers, self._events, self._findings = timelines, followers, events, findings
        self._budgets, self._charges, self._unreserved = {}, Charges(), unreserved

    def check_chain(self, connection, caught_up_at):
        """Returns the budgets, by name."""
        for linked in _linked_records(connection, self._findings):
            at = linked["ts_ns"] // 1000 / 1e6
            record = linked["extra"] | {"seq": linked["seq"], "at": at}
            if "tenant_id" in record:
                self._replay(record, at)
            elif record["kind"] in ("ai.default_set", "ai.default_deleted"):
                settings = Settings.recorded(record["budget"]) if record["kind"] == "ai.default_set" else None
                self._timelines.change_default(record, at, settings)
        for budget in self._budgets.values():
            if budget.credit:
                self._pass_time(budget, caught_up_at)
                self._compare_credit(budget, connection)
            self._compare(budget, connection)
        return self._budgets

    def _replay(self, record, at):
        kind, names = record["kind"], [record["tenant_id"], *record.get("also", ())]
        charge = Decimal(record.get("charge_usd", 0))
        dated = self._charges.dated(record.get("hold_id"), at, charge)
        for name in names:
            if name not in self._budgets:
                self._budgets[name] = Budget(name, self._timelines.budgets[name])
            budget = self._budgets[name]
            if budget.credit and kind not in (EXPIRY[0], EXPIRY[2]):
                self._pass_time(budget, at)
                budget.credit.see(record)
            if kind == "ai.hold_expired":
                budget.expire(at, Decimal(record["refund_amount_usd"]))
                if budget.credit:
                    self._events.see_change(budget, budget.credit.now)
            # A hold's expiry is timed under its own lock alone, and a move of credit bears the time when it was due.
            if kind in EXPIRY or kind in DERIVED:
                continue
            if (early := budget.changed_at - at) > CLOCK_SLACK_SECONDS:
                text = f"seq {record['seq']} is timed {early:.3f} s before the change to {name} that it waited for"
                self._findings.violate("6", text)
            budget.changed_at = at
            if charge:
                self._charge(budget, at, charge, dated)
            self._change(budget, record, at, names)
            if budget.settings:
                self._events.see_change(budget, at)

    def _pass_time(self, budget, until):
        for due in budget.credit.pass_time(until):
            self._findings.events["credit.low when credit lapsed"] += self._events.see_change(budget, due)

    def _charge(self, budget, at, charge, dated):
        budget.spent_by_day[budget.day(at)] += charge
        for counts_at, amount in dated:
            budget.counted.add(counts_at, amount)
            if counts_at < at and budget.settings and counts_at < budget.period_start(at):
                self._findings.events["give-back of an earlier period's charge"] += 1
        self._findings.events["cost on a deleted budget"] += not budget.settings

    def _change(self, budget, record, at, names):
        kind, held_change = record["kind"], Decimal(record.get("held_change_usd", 0))
        budget.held += held_change
        if kind == "ai.budget_set":
            self._followers.set(budget, at, record)
            if budget.settings.prepaid and not budget.credit:
                budget.credit = Credit(self._findings.events)
        elif kind == "ai.budget_deleted":
            self._followers.delete(budget, at, record)
        elif kind in _USES or held_change > 0:
            # The hold that an unreserved block gets afterwards is for nothing, and needs no room and no budget.
            is_late_hold = kind == "ai.hold_reserved" and not held_change and record["hold_id"] in self._unreserved
            if not budget.settings:
                if not is_late_hold:
                    self._findings.violate("1", f"seq {record['seq']} uses {budget.name}, which does not exist")
                return
            if kind in _USES:
                budget.used_at = at
            if kind == "ai.cap_raised":
                budget.granted.add(at, Decimal(record["amount_usd"]))
                self._findings.events["grant on a capped budget"] += 1
            elif kind in ("ai.hold_reserved", "ai.spend_adjusted") and not set(budget.settings.also) <= set(names):
                self._findings.violate(
                    "1", f"seq {record['seq']} leaves out a budget that {budget.name} counts against"
                )
            if held_change > 0 or (kind == "ai.hold_reserved" and not is_late_hold):
                self._admit(budget, record, at)

    def _admit(self, budget, record, at):
        mode, text = budget.settings.mode, f"seq {record['seq']} reserves {record['held_change_usd']}"
        if mode == "blocked":
            self._findings.violate("1", f"{text}, though {budget.name} is blocked")
        elif mode == "observe":
            self._events.see_observed(budget, at)
        elif (room := budget.room(at)) < 0:
            self._findings.violate("1", f"{text}, and leaves {budget.name} with {room}")
        if record["kind"] == "ai.hold_reserved":
            self._followers.see_reserve(budget, at, record["hold_id"])
        self._findings.events["reserve under several caps"] += len(budget.settings.caps) > 1

    def _compare_credit(self, budget, connection):
        for move, amount in budget.credit.unrecorded.items():
            self._findings.violate("5", f"{budget.name}: the records of {move} are {amount} short of what was due")
        if not budget.settings:  # it may be erased, and its grants with it
            return
        _, stored = _read(connection, budget, _GRANTS)
        grants = budget.credit.grants[1:]
        replayed = {(grant.number, grant.amount, grant.used, grant.expired, grant.taken_back) for grant in grants}
        if wrong := sorted(set(stored) ^ replayed):
            self._findings.violate("5", f"{budget.name}: its grants and its records differ in {wrong[:4]}")

    def _compare(self, budget, connection):
        days = connection.execute("SELECT period, spent_usd FROM every_daily_total WHERE tenant_id = %s", [budget.name])
        stored = [{day: spent for day, spent in days if spent}]
        replayed = [{day: spent for day, spent in budget.spent_by_day.items() if spent}]
        # A read shows a change of its default that the budget has no record of yet.
        if budget.settings and not self._followers.changes_missed(budget):
            now, rows = _read(connection, budget, _FIGURES)
            cap = budget.caps(now)[0]
            stored += rows[0] if rows else []
            replayed += [cap.amount, budget.held, cap.spent, budget.settings.mode]
        if stored != replayed:
            text = f"{budget.name}: its days, cap, held, spend and mode are {stored}, but its records make {replayed}"
            self._findings.violate("5", text)


def _read(connection, budget, query):
    """The time and the rows. Credit goes on lapsing during the audit, so it reads again if some lapsed meanwhile."""
    while True:
        [(before,)], rows, [(after,)] = (
            connection.execute(*asked).fetchall() for asked in ([_NOW], [query, [budget.name]], [_NOW])
        )
        if budget.credit:
            list(budget.credit.pass_time(before))
        if not budget.credit or after < budget.credit.next_due:
            return before, rows


def _linked_records(connection, findings):
    previous, fields = "0" * 64, ["seq", "ts_ns", "op", "path", "extra", "prev_chain"]
    with connection.cursor("chain") as cursor:
        cursor.itersize = 5000
        for *values, link in cursor.execute(f"SELECT {', '.join(fields)}, chain FROM every_audit ORDER BY seq"):
            record = dict(zip(fields, values, strict=True))
            findings.records += 1
            text = json.dumps(record, sort_keys=True, separators=(",", ":"), ensure_ascii=False)
            expected = findings.records, previous, sha256(text.encode() + bytes.fromhex(previous)).hexdigest()
            if (record["seq"], record["prev_chain"], link) != expected:
                findings.violate("5", f"the chain breaks at seq {record['seq']}")
            previous = link
            yield record
