"""One budget's figures, replayed from its records."""

from collections import defaultdict, deque
from datetime import datetime, time, timedelta
from decimal import Decimal
from functools import lru_cache
from math import inf
from typing import NamedTuple
from zoneinfo import ZoneInfo

from chaos.auditor.findings import TICK_SECONDS


class Cap(NamedTuple):
    period: str
    amount: Decimal  # with its grants
    spent: Decimal
    resets_at: float


@lru_cache(10_000)
def _bounds(period, zone, minute):
    if period == "lifetime":
        return -inf, inf
    today = datetime.fromtimestamp(minute * 60, ZoneInfo(zone)).date()
    first = today - timedelta({"day": 0, "week": today.weekday(), "month": today.day - 1}[period])
    following = first + timedelta({"day": 1, "week": 7, "month": 31}[period])
    following = following.replace(day=1) if period == "month" else following
    return tuple(datetime.combine(day, time(), ZoneInfo(zone)).timestamp() for day in (first, following))


class Amounts:
    """Kept by quarter of an hour, so that they can be summed for any zone and period."""

    def __init__(self):
        self._by_quarter = defaultdict(Decimal)
        self._sums = {}  # by their starts: those that were asked for since the last new quarter began

    def add(self, at, amount):
        quarter = at // 900 * 900
        if quarter not in self._by_quarter:
            self._sums.clear()
        self._by_quarter[quarter] += amount
        for start in self._sums:
            if quarter >= start:
                self._sums[start] += amount

    def since(self, start):
        if start not in self._sums:
            self._sums[start] = sum(amount for quarter, amount in self._by_quarter.items() if quarter >= start)
        return self._sums[start]


class Budget:
    def __init__(self, name, timeline):
        self.name, self.timeline, self.zone = name, timeline, "UTC"
        self.follows, self.own = None, {}
        self.held, self.counted, self.granted = Decimal(0), Amounts(), Amounts()
        self.credit = None  # once it is prepaid
        self.spent_by_day = defaultdict(Decimal)  # for reports, by the day of recording
        self.changed_at = self.used_at = 0
        self._expiries = deque()  # of (time, amount)

    @property
    def settings(self):
        return self.timeline.settings

    def day(self, at):
        return datetime.fromtimestamp(at, ZoneInfo(self.zone)).date()

    def period_start(self, at):
        """Of the cap that began last."""
        return max((_bounds(period, self.zone, at // 60)[0] for period, _ in self.settings.caps), default=-inf)

    def caps(self, at):
        """The one with the least available comes first, and of equals the one that resets last."""
        if self.credit:
            return [Cap("lifetime", self.credit.cap, self.counted.since(-inf), inf)]
        caps = []
        for period, amount in self.settings.caps:
            start, end = _bounds(period, self.zone, at // 60)
            caps.append(Cap(period, max(amount + self.granted.since(start), 0), self.counted.since(start), end))
        return sorted(caps, key=lambda cap: (cap.amount != 0, cap.amount - cap.spent, -cap.resets_at))

    def room(self, at):
        if self.credit:
            return self.credit.spendable(self.held)
        cap = self.caps(at)[0]
        if cap.amount == 0 or any(amount == 0 for _, amount in self.settings.caps):
            return Decimal("-Infinity")
        return cap.amount - cap.spent - self.held

    def expire(self, at, amount):
        self.held -= amount
        self._expiries.append((at, amount))
        self._forget_expiries(at)

    def just_expired(self, at):
        """What expiries have freed that a call at this time may not have seen, since their ticks had not committed."""
        self._forget_expiries(at)
        return sum(amount for _, amount in self._expiries)

    def _forget_expiries(self, at):
        while self._expiries and self._expiries[0][0] < at - TICK_SECONDS:
            self._expiries.popleft()
