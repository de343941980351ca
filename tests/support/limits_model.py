"""Budgets, defaults and events as the manual states them. It keeps no totals, and sums lists instead."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from typing import NamedTuple
from zoneinfo import ZoneInfo

BUILT_IN = {"timezone": "UTC", "prepaid": False, "also": [], "mode": "enforce", "warn_at": [], "warn_below": None}
NEVER = datetime.max.replace(tzinfo=UTC)


@dataclass
class Entry:
    """A charge or a grant."""

    budgets: set
    at: datetime
    standing: Decimal  # what has not been given back


@dataclass
class Budget:
    own: dict = field(default_factory=dict)
    follows: str | None = None
    exists: bool = False
    changed_at: datetime | None = None
    used_at: datetime | None = None  # also by a call that was refused, or changed nothing
    is_above_low: bool = False
    warned: dict = field(default_factory=dict)  # by period and percentage: the period's first day, and the cap since
    refused: dict = field(default_factory=dict)  # by period and whether observed: the period's first day


class Cap(NamedTuple):
    period: str
    cap: Decimal | None
    spent: Decimal
    held: Decimal
    available: Decimal | None
    resets_at: datetime | None


def days_of(period, day):
    """The first day of the period that has this day, and of the next."""
    if period == "lifetime":
        return date.min, None
    first = day - timedelta({"day": 0, "week": day.weekday(), "month": day.day - 1}[period])
    following = first + timedelta({"day": 1, "week": 7, "month": 31}[period])
    return first, following.replace(day=1) if period == "month" else following


class Limits:
    def __init__(self, now, held_on):
        self.now, self._held_on = now, held_on
        self.budgets, self.defaults = defaultdict(Budget), {}
        self.charges, self.grants, self.credits = [], [], []
        self.events, self.refusals = Counter(), Counter()

    def exists(self, name):
        """A follower that a call has found without a default is back as soon as that default is."""
        return self.budgets[name].exists or self.budgets[name].follows in self.defaults

    def default_of(self, name):
        """The prefix that it follows, or would if it were used."""
        budget = self.budgets[name]
        if budget.follows in self.defaults or (budget.exists and budget.follows is None):
            return budget.follows
        if budget.exists and ("caps" in budget.own or budget.own.get("prepaid")):
            return None
        return max(filter(name.startswith, self.defaults), key=len, default=None)

    def settings(self, name):
        """None if the name is unknown."""
        budget = self.budgets[name]
        inherited = self.defaults.get(self.default_of(name), {})
        settings = BUILT_IN | inherited | {"label": None} | budget.own
        if budget.exists and any(name in credit.budgets for credit in self.credits):
            settings["prepaid"] = True
        return settings if "caps" in settings or settings["prepaid"] else None

    def listed(self):
        return sorted(name for name in list(self.budgets) if self.exists(name) and self.settings(name))

    def reach(self, *names):
        linked = [link for name in names for link in (self.settings(name) or BUILT_IN)["also"]]
        return set(names) | (self.reach(*linked) if linked else set())

    def is_linked_to(self, name):
        sources = [*map(self.settings, self.listed()), *self.defaults.values()]
        return any(name in settings.get("also", ()) for settings in sources)

    def day(self, name, at):
        return at.astimezone(ZoneInfo(self.settings(name)["timezone"])).date()

    def caps(self, name):
        """The one with the least available comes first, and of equals the one that resets last, or else the longer."""
        settings, found = self.settings(name), []
        starts = {}
        zone, held = ZoneInfo(settings["timezone"]), self._held_on(name)
        for period, base in ({"lifetime": 0} if settings["prepaid"] else settings["caps"]).items():
            first, following = days_of(period, self.day(name, self.now))
            starts[period] = first
            spent, raised = (
                sum(e.standing for e in entries if name in e.budgets and e.at.astimezone(zone).date() >= first)
                for entries in (self.charges, self.credits if settings["prepaid"] else self.grants)
            )
            cap = None if base is None else base + raised
            available = None if base is None else cap - spent - held
            if base is not None and min(base, cap) <= 0 and not settings["prepaid"]:
                cap, available = 0, min(-spent - held, 0)
            found.append(
                Cap(period, cap, spent, held, available, following and datetime.combine(following, time(), zone))
            )
        return sorted(
            found, key=lambda cap: (cap.cap != 0, cap.available, NEVER - (cap.resets_at or NEVER), starts[cap.period])
        )

    def allows_nothing(self, name):
        settings = self.settings(name)
        return not settings["prepaid"] and 0 in settings["caps"].values()

    def lacking_room(self, names, amount, mode):
        def lacks(name):
            cap = self.caps(name)[0]
            is_closed = cap.cap == 0 and not self.settings(name)["prepaid"]
            return mode == "blocked" or is_closed or (cap.available is not None and cap.available < amount)

        return {name for name in names if self.settings(name)["mode"] == mode and lacks(name)}

    def use(self, names, creates=False):
        """A call has locked them, so each takes on what has become of its default."""
        for name in names:
            budget = self.budgets[name]
            if self.exists(name) or creates:
                is_known, follows = bool(self.settings(name)), self.default_of(name)
                budget.exists, budget.follows, budget.used_at = is_known, follows or budget.follows, self.now
        self.make_due_events(names)

    def delete(self, name):
        budget = self.budgets[name]
        budget.own, budget.follows, budget.exists = {}, None, False

    def count_refusal(self, name, is_observed):
        budget, settings, period = self.budgets[name], self.settings(name), self.caps(name)[0].period
        self.refusals[name, self.day(name, self.now), is_observed] += 1
        if settings["warn_at"] or settings["warn_below"] is not None or is_observed:
            grants = sum(name in credit.budgets and credit.standing > 0 for credit in self.credits)
            since = grants if settings["prepaid"] else days_of(period, self.day(name, self.now))[0]
            if budget.refused.get((period, is_observed)) != since:
                budget.refused[period, is_observed] = since
                self.events[self.now, "budget.refused", name, period, is_observed] += 1

    def changed(self, names):
        for name in names:
            self.budgets[name].changed_at = self.now
        self.make_due_events(names)

    def make_due_events(self, names):
        for name in names:
            budget = self.budgets[name]
            if not budget.exists:
                continue
            settings = self.settings(name)
            for cap in self.caps(name):
                for percent in settings["warn_at"]:
                    self._warn(name, cap, percent)
            if settings["warn_below"] is not None:
                [credit], low = self.caps(name), settings["warn_below"]
                is_above = credit.cap - credit.spent >= low
                if budget.is_above_low and not is_above:
                    self.events[self.now, "credit.low", name, "lifetime", low] += 1
                budget.is_above_low = is_above

    def _warn(self, name, cap, percent):
        if cap.cap is None or cap.cap <= 0:
            return
        warned, key = self.budgets[name].warned, (cap.period, percent)
        first, _ = days_of(cap.period, self.day(name, self.now))
        warned_in, earlier_cap = warned.get(key, (None, None))
        is_reached = cap.spent * 100 >= cap.cap * percent
        if warned_in != first:
            if is_reached:
                warned[key] = first, cap.cap
                self.events[self.now, "budget.warning", name, cap.period, percent] += 1
        elif cap.cap > earlier_cap and not is_reached:
            del warned[key]
        else:
            warned[key] = first, cap.cap
