"""Credit as the manual states it, the slow way: each unit is an object, and each rule is applied the moment it is due.

Amounts are whole numbers of units. It shares no code with the ledger.
"""

from calendar import monthrange
from collections import Counter
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from math import inf
from typing import NamedTuple
from zoneinfo import ZoneInfo

NEVER = datetime.max.replace(tzinfo=UTC)
DEFAULT_PRIORITY = 50


@dataclass(eq=False)
class Grant:
    number: int
    reference: str
    category: str | None
    priority: int
    granted_at: datetime
    expires_at: datetime | None
    is_allowance: bool
    units: list = field(default_factory=list)

    def count(self, *states):
        return sum(unit.state in states for unit in self.units)


@dataclass(eq=False)
class Unit:
    grant: Grant
    state: str = "live"  # or kept, used, expired, taken_back
    good_until: datetime = NEVER  # of a used one: given back at this time or later, it expires


@dataclass(eq=False)
class Reservation:
    """An open hold, as one budget sees it."""

    reserved: int
    kept: list = field(default_factory=list)


class Terms(NamedTuple):
    amount: int
    every: str
    rollover: int
    category: str | None
    priority: int


@dataclass
class Allowance:
    terms: Terms | None  # for the next renewal; None stops it there
    first_start: datetime
    counted_from: datetime  # on the wall clock, which a change of zone leaves as it is
    every: str
    renewals: int  # since `counted_from`
    renews_at: datetime
    has_begun: bool = False

    @property
    def anniversary(self):
        wall, number = self.counted_from, self.renewals
        if self.every in ("day", "week"):
            return wall + timedelta(days=number * (7 if self.every == "week" else 1))
        year, month = divmod(wall.year * 12 + wall.month - 1 + number * (12 if self.every == "year" else 1), 12)
        return wall.replace(year=year, month=month + 1, day=min(wall.day, monthrange(year, month + 1)[1]))


def instant_of(wall, zone):
    """Of the two readings of a time that the clocks skip or repeat, the later."""
    return max(wall.replace(tzinfo=ZoneInfo(zone), fold=fold).astimezone(UTC) for fold in (0, 1))


class Account:
    """One prepaid budget."""

    def __init__(self, now, zone, warn_below):
        self.now, self.zone, self.warn_below = now, zone, warn_below
        self.grants, self.allowance = [], None
        self.holds = {}  # by (when it was made, its id)
        self.cap = self.spent = 0
        self.moves = Counter()  # by kind, grant's number and time; for what is used, its day
        self.lows = []  # of (time, credit less spend)
        self.seen = Counter()  # the rules that came into play
        # What is given back beyond all draws goes to a grant that is not shown, and is spent first.
        self._surplus = Grant(0, "", None, -inf, now, None, is_allowance=False)
        self._unexpired, self._draws = [self._surplus], []
        self._unpaid_cost = self._unpaid_takings = 0
        self._is_armed = False

    @property
    def held(self):
        return sum(hold.reserved for hold in self.holds.values())

    @property
    def available(self):
        """Counted from the units, and not from `cap` and `spent`."""
        kept = sum(len(hold.kept) for hold in self.holds.values())
        return len(self._live()) + kept - self._unpaid_cost - self._unpaid_takings - self.held

    @property
    def resets_at(self):
        return self.allowance.renews_at if self.allowance and self.allowance.terms else None

    @property
    def next_due(self):
        renewals = [self.allowance.renews_at] if self.allowance else []
        return min([NEVER, *renewals, *(grant.expires_at or NEVER for grant in self._unexpired)])

    def pass_time(self, until):
        while self.next_due <= until:
            self.now = self.next_due
            is_renewal = self.allowance and self.allowance.renews_at == self.now
            due = [grant for grant in self._unexpired if grant.expires_at == self.now]
            if is_renewal:
                self._renew(due)
            else:
                self._lapse(due)
            self.seen["low credit while idle"] += self.watch()
        self.now = until

    def grant(self, reference, amount, expires_at=None, priority=None, category=None):
        if amount >= 0:
            self._add(reference, amount, expires_at, DEFAULT_PRIORITY if priority is None else priority, category)
        else:
            self.cap += amount
            self._unpaid_takings -= amount
            self._collect()
        self.watch()

    def end_grant(self, grant):
        """Returns whether it changed anything, as `set_allowance` does."""
        if grant not in self._unexpired:
            return False
        self._lapse([grant])
        grant.expires_at = self.now
        self.watch()
        return True

    def set_allowance(self, terms, start):
        allowance = self.allowance
        if allowance and allowance.has_begun:
            before, allowance.terms = allowance.terms, terms
            return terms != before
        if terms is None:
            self.allowance = None
            return allowance is not None
        start = start or (allowance.first_start if allowance else self.now)
        if allowance and (allowance.terms, allowance.first_start) == (terms, start):
            return False
        self.allowance = Allowance(terms, start, start.astimezone(ZoneInfo(self.zone)), terms.every, 0, start)
        if start <= self.now:
            self._schedule()
            self._grant_allowance()
            self.watch()
        return True

    def change_hold(self, key, reserved, cost):
        """The hold now reserves so much, and its cost has changed by so much."""
        hold = self.holds.setdefault(key, Reservation(0))
        self._charge(cost, hold.kept)
        hold.reserved = reserved
        while len(hold.kept) > reserved:
            self._move(hold.kept.pop(), "expired")
            self.seen["kept credit expires"] += 1
        if not reserved:
            del self.holds[key]
        self.watch()

    def adjust(self, cost):
        self._charge(cost, [])
        self.watch()

    def watch(self):
        """Makes `credit.low` if it is due, and says so."""
        credit, was_armed = self.cap - self.spent, self._is_armed
        self._is_armed = credit >= self.warn_below
        if is_due := was_armed and not self._is_armed:
            self.lows.append((self.now, credit))
        return is_due

    def _live(self):
        """In spending order."""
        grants = sorted(self._unexpired, key=lambda grant: (grant.priority, grant.expires_at or NEVER, grant.number))
        return [unit for grant in grants for unit in grant.units if unit.state == "live"]

    def _move(self, unit, state):
        today = self.now.astimezone(ZoneInfo(self.zone)).date()
        self.moves["used", unit.grant.number, today] += (state == "used") - (unit.state == "used")
        if state in ("kept", "expired", "taken_back"):
            self.moves[state, unit.grant.number, self.now] += 1
        self.cap -= state == "expired"
        unit.state = state

    def _add(self, reference, amount, expires_at, priority, category):
        number, is_allowance = len(self.grants) + 1, reference is None
        reference = reference or f"holdkeeper:allowance:{number}"
        grant = Grant(number, reference, category, priority, self.now, expires_at, is_allowance)
        grant.units = [Unit(grant) for _ in range(amount)]
        self.grants.append(grant)
        self._unexpired.append(grant)
        self.cap += amount
        self.moves["renewed" if is_allowance else "granted", number, self.now] += amount
        self.seen["a grant repays debt"] += bool(amount and self._unpaid_cost + self._unpaid_takings)
        self._collect()

    def _use(self, unit):
        unit.good_until = self.now if unit.state == "kept" else unit.grant.expires_at or NEVER
        self._move(unit, "used")
        self._draws.append(unit)

    def _collect(self):
        """Live credit pays what is owed: costs from the front of the line, and takings from its back."""
        live = self._live()
        while live and self._unpaid_cost:
            self._use(live.pop(0))
            self._unpaid_cost -= 1
        while live and self._unpaid_takings:
            self._move(live.pop(), "taken_back")
            self._unpaid_takings -= 1

    def _charge(self, cost, kept):
        self.spent += cost
        for _ in range(cost):
            if kept:
                self._use(kept.pop(0))
                self.seen["kept credit is used"] += 1
            else:
                self._unpaid_cost += 1
        for _ in range(-cost):
            if self._unpaid_cost:
                self._unpaid_cost -= 1
            elif self._draws:
                unit = self._draws.pop()
                is_good = unit.grant in self._unexpired and self.now < unit.good_until
                self._move(unit, "live" if is_good else "expired")
                self.seen["a give-back revives credit" if is_good else "a give-back expires"] += 1
            else:
                self._surplus.units.append(Unit(self._surplus, "used"))
                self._move(self._surplus.units[-1], "live")
        self._collect()

    def _lapse(self, grants, carried=frozenset()):
        """All their live credit lapses, but for the units that are carried. Those are the last of their grant."""
        holds = [self.holds[key] for key in sorted(self.holds)]
        wanting = [hold for hold in holds for _ in range(hold.reserved - len(hold.kept))]
        for place, unit in enumerate(self._live()):
            if unit.grant in grants and unit not in carried:
                self._move(unit, "kept" if place < len(wanting) else "expired")
                if place < len(wanting):
                    wanting[place].kept.append(unit)
        going_on = {unit.grant for unit in carried}
        self._unexpired = [grant for grant in self._unexpired if grant not in grants or grant in going_on]

    def _renew(self, due):
        terms = self.allowance.terms
        unspent = [unit for grant in due if grant.is_allowance for unit in grant.units if unit.state == "live"]
        carried = set(unspent[::-1][: terms.rollover if terms else 0])
        self._lapse(due, carried)
        if terms is None:
            self.allowance = None
            return
        self._schedule()
        for unit in carried:
            unit.grant.expires_at = self.allowance.renews_at
        self.seen["rollover"] += bool(carried)
        self._grant_allowance()

    def _schedule(self):
        allowance = self.allowance
        if allowance.terms.every != allowance.every:
            allowance.counted_from = allowance.anniversary
            allowance.every, allowance.renewals = allowance.terms.every, 0
        while allowance.renews_at <= self.now:
            allowance.renewals += 1
            allowance.renews_at = instant_of(allowance.anniversary, self.zone)

    def _grant_allowance(self):
        terms, self.allowance.has_begun = self.allowance.terms, True
        self._add(None, terms.amount, self.allowance.renews_at, terms.priority, terms.category)
