"""One prepaid budget's credit, worked out from the calls in the chain and the passing of time, by docs/credit.md.

It believes no record of an expiry, a renewal or kept credit. It works those out, and compares them with the records.
"""

from bisect import insort
from collections import Counter, deque
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from decimal import Decimal
from math import inf
from operator import attrgetter

# The records of what the ledger did by its rules. No call asks for them.
DERIVED = tuple(f"ai.credit_{kind}" for kind in ("used", "taken_back", "kept", "expired", "renewed"))
_DAY = timedelta(days=1)  # every allowance of a run is daily, in UTC
_spending_order = attrgetter("priority", "expires_at", "number")


@dataclass(eq=False)
class Grant:
    number: int
    priority: float
    expires_at: float
    amount: Decimal = 0
    is_allowance: bool = False
    live: Decimal = 0
    used: Decimal = 0
    expired: Decimal = 0
    taken_back: Decimal = 0


@dataclass
class Hold:
    made_at: float
    id: str
    reserved: Decimal = 0
    kept: deque = field(default_factory=deque)  # of [grant, amount]

    @property
    def need(self):
        return self.reserved - sum(amount for _, amount in self.kept)


def moment(text):
    return datetime.fromisoformat(text).timestamp() if text else inf


class Credit:
    def __init__(self, seen):
        self.now, self.cap = -inf, Decimal(0)
        # What is given back beyond all draws goes to a grant 0, which is spent first.
        self.grants = [Grant(0, -inf, inf)]
        self.unrecorded = Counter()  # by move: what is due, less what is recorded
        self._seen, self._holds = seen, {}
        self._live = []  # the grants that have live credit, in spending order
        self._draws = []  # of [grant, when that credit lapses, amount]
        self._unpaid_cost = self._unpaid_takings = self._kept = 0
        self._allowance = self._renews_at = None

    def spendable(self, held):
        """The live credit that no open hold needs, less debt."""
        unkept = held - self._kept
        return sum(grant.live for grant in self._live) - unkept - self._unpaid_cost - self._unpaid_takings

    @property
    def next_due(self):
        renewal = self._renews_at.timestamp() if self._renews_at else inf
        return min([renewal, *(grant.expires_at for grant in self._live)])

    def pass_time(self, until):
        """Yields each time at which something was due, once that is done."""
        while (due := self.next_due) <= until:
            self.now = due
            lapsing = {grant: grant.live for grant in self._live if grant.expires_at == due}
            if self._renews_at and self._renews_at.timestamp() == due:
                self._renew(lapsing)
            else:
                self._lapse(lapsing)
            yield due
        self.now = max(self.now, until)

    def see(self, record):
        kind, amount = record["kind"], Decimal(record.get("amount_usd", 0))
        terms = record.get("credit", {})
        if kind in DERIVED:
            if kind != "ai.credit_used":  # costs are drawn late, so only their totals can be compared
                self._note(
                    kind.removeprefix("ai.credit_"), terms["grant"], -amount, terms.get("kept_for"), record["at"]
                )
        elif kind == "ai.credit_granted":
            self._add(amount, terms["priority"], moment(record.get("expires_at")))
        elif kind == "ai.credit_debited":
            self.cap -= amount
            self._unpaid_takings += amount
        elif kind == "ai.credit_ended":
            grant = self.grants[terms["grant"]]
            self._lapse({grant: grant.live})
            grant.expires_at = self.now
            self._seen["grant ended by hand"] += 1
        elif kind == "ai.allowance_set":
            self._set_allowance(terms)
        elif "hold_id" in record:
            self._change_hold(record)
        else:
            self._charge(Decimal(record.get("charge_usd", 0)))
        self._collect()

    def _note(self, kind, number, amount, keeper=None, at=None):
        # The sweeper reads the clock again for the credit of a hold that it expires, so that has a time of its own.
        move = kind, number, keeper, None if kind == "expired" and keeper else at or self.now
        self.unrecorded[move] += amount
        if not self.unrecorded[move]:
            del self.unrecorded[move]

    def _change_live(self, grant, amount):
        if grant.live and not grant.live + amount:
            self._live.remove(grant)
        elif amount and not grant.live:
            insort(self._live, grant, key=_spending_order)
        grant.live += amount

    def _add(self, amount, priority, expires_at, is_allowance=False):
        self.grants.append(Grant(len(self.grants), priority, expires_at, amount, is_allowance))
        self._change_live(self.grants[-1], amount)
        self.cap += amount

    def _expire(self, grant, amount, keeper=None):
        grant.expired += amount
        self.cap -= amount
        self._note("expired", grant.number, amount, keeper)

    def _draw(self, grant, amount, lapses_at):
        grant.used += amount
        if not self._draws or self._draws[-1][:2] != [grant, lapses_at]:
            self._draws.append([grant, lapses_at, 0])
        self._draws[-1][2] += amount

    def _collect(self):
        while self._live and self._unpaid_cost:
            grant = self._live[0]
            amount = min(grant.live, self._unpaid_cost)
            self._unpaid_cost -= amount
            self._change_live(grant, -amount)
            self._draw(grant, amount, grant.expires_at)
        while self._live and self._unpaid_takings:
            grant = self._live[-1]
            amount = min(grant.live, self._unpaid_takings)
            self._unpaid_takings -= amount
            self._change_live(grant, -amount)
            grant.taken_back += amount
            self._note("taken_back", grant.number, amount)

    def _charge(self, cost):
        self._unpaid_cost += cost
        while self._unpaid_cost < 0:
            draw = self._draws[-1] if self._draws else [self.grants[0], inf, -self._unpaid_cost]
            grant, lapses_at, amount = *draw[:2], min(draw[2], -self._unpaid_cost)
            self._unpaid_cost += amount
            grant.used -= amount
            draw[2] -= amount
            if self._draws and not draw[2]:
                self._draws.pop()
            if self.now < min(lapses_at, grant.expires_at):
                self._change_live(grant, amount)
            else:
                self._expire(grant, amount)
                self._seen["give-back to expired credit"] += 1

    def _change_hold(self, record):
        id, cost = record["hold_id"], Decimal(record.get("charge_usd", 0))
        hold = self._holds.setdefault(id, Hold(record["at"], id))
        is_swept = record["kind"] == "ai.hold_expired"
        hold.reserved += -Decimal(record["refund_amount_usd"]) if is_swept else Decimal(record["held_change_usd"])
        for grant, amount in self._take_kept(hold, cost, place=0):
            cost -= amount
            self._draw(grant, amount, self.now)
            self._seen["cost paid from kept credit"] += 1
        self._charge(cost)
        for grant, amount in self._take_kept(hold, -hold.need, place=-1):
            self._expire(grant, amount, id)
            self._seen["expiry of kept credit" + " by the sweeper" * is_swept] += 1
        if record.get("state") != "held":
            del self._holds[id]

    def _take_kept(self, hold, most, place):
        while hold.kept and most > 0:
            grant, amount = hold.kept[place][0], min(hold.kept[place][1], most)
            most -= amount
            self._kept -= amount
            hold.kept[place][1] -= amount
            if not hold.kept[place][1]:
                del hold.kept[place]
            yield grant, amount

    def _lapse(self, lapsing):
        """`lapsing` has the amount for each grant, which is the first part of its live credit."""
        holds = sorted(self._holds.values(), key=attrgetter("made_at", "id"))
        needs = [(hold, hold.need) for hold in holds]
        grant_start = 0
        for grant in list(self._live):
            lapsed, kept, need_start = lapsing.get(grant, 0), 0, 0
            for hold, need in needs if lapsed else ():
                opposite = min(grant_start + lapsed, need_start + need) - max(grant_start, need_start)
                need_start += need
                if opposite > 0:
                    kept += opposite
                    hold.kept.append([grant, opposite])
                    self._note("kept", grant.number, opposite, hold.id)
                    self._seen["credit kept over a renewal" if grant.is_allowance else "credit kept for a hold"] += 1
            grant_start += grant.live
            self._kept += kept
            self._change_live(grant, -lapsed)
            self._expire(grant, lapsed - kept)
            self._seen["expiry of credit"] += lapsed > kept

    def _set_allowance(self, terms):
        self._allowance = terms
        if not self._renews_at:
            self._renews_at = datetime.fromisoformat(terms["start"])
            if self._renews_at.timestamp() <= self.now:
                self._grant_allowance()

    def _renew(self, lapsing):
        rollover, carried = Decimal(self._allowance["rollover_usd"]), []
        for grant in sorted(lapsing, key=attrgetter("number"), reverse=True):
            if grant.is_allowance and (amount := min(grant.live, rollover)):
                rollover -= amount
                lapsing[grant] -= amount
                carried.append(grant)
        self._lapse(lapsing)
        self._grant_allowance()
        for grant in carried:
            grant.expires_at = self._renews_at.timestamp()
        self._live.sort(key=_spending_order)
        self._collect()
        self._seen.update({"renewal": 1, "rollover": len(carried)})

    def _grant_allowance(self):
        while self._renews_at.timestamp() <= self.now:
            self._renews_at += _DAY
        amount = Decimal(self._allowance["amount_usd"])
        self._add(amount, int(self._allowance["priority"]), self._renews_at.timestamp(), is_allowance=True)
        self._note("renewed", self.grants[-1].number, amount)
