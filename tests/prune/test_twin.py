"""Two databases get the same random calls, and one of them is pruned now and then. They must answer alike.

TWIN_SEEDS=50 tries more seeds.
"""

import os
import random
from collections import Counter
from datetime import date, timedelta
from decimal import Decimal

import pytest
from support import sql
from support.books import problems
from support.pruning import DAY, START, balances, move_clock, prune, verify_archives

from holdkeeper import HoldkeeperError, Ledger
from holdkeeper.reports.budget_details import daily_spend

NAMES = ["org", "team", "acct", "user:1", "user:2"]
ZONES = ["UTC", "Pacific/Kiritimati", "Etc/GMT+12", "Asia/Kathmandu", "America/New_York"]
PERIODS = ["day", "week", "month", "lifetime"]


class Twins:
    def __init__(self, urls, ledgers, seed):
        self.urls, self.ledgers, self.random = urls, ledgers, random.Random(seed)
        self.now, self.horizon = START, START
        self.holds = []  # each with its two ids, and when a call last changed it
        self.references = iter(range(10**9))
        self.seen = Counter()
        self.wait(timedelta())
        self.call("set_budget", "org", caps={"lifetime": 10**6, "month": 600}, warn_at=[10])
        self.call("set_budget", "team", cap=400, also=["org"])
        self.call("set_budget", "acct", prepaid=True, warn_below=5)
        self.call("set_default", "user:", caps={"day": 60, "month": 300}, also=["team"])
        self.call("set_default", "run:", cap=50, period="lifetime", also=["org"])

    def call(self, name, *args, ids=None, **options):
        results = []
        for ledger, first in zip(self.ledgers, ids or [None, None], strict=True):
            try:
                results.append(getattr(ledger, name)(*([first] if ids else []), *args, **options))
            except HoldkeeperError as error:
                results.append(error)
        assert type(results[0]) is type(results[1]), (name, args, options, results)
        return None if isinstance(results[0], Exception) else results

    def wait(self, time):
        self.now += time
        for url in self.urls:
            move_clock(url, self.now)

    def amount(self):
        return Decimal(self.random.randrange(2000)) / 100

    def reserve(self, tenant):
        options = {"ttl": self.random.choice([None, 600]), "also": self.random.choice([[], [], ["acct"]])}
        if made := self.call("reserve", tenant, self.amount(), reference=str(next(self.references)), **options):
            self.holds.append({"ids": [hold.id for hold in made], "at": self.now})
            return self.holds[-1]
        return None

    def on_hold(self, hold, name=None):
        if self.ledgers[0].get(hold["ids"][0]) is None:
            assert self.ledgers[1].get(hold["ids"][1]).state != "held"
            assert hold["at"] < self.horizon
            self.holds.remove(hold)
            self.seen["pruned holds"] += 1
            return
        name = name or self.random.choice(["progress", "progress", "settle", "settle", "resize", "refund", "release"])
        args = [] if name == "release" else [self.amount() / (5 if name == "refund" else 1)]
        options = {"reference": str(next(self.references))} if name == "refund" else {}
        version = "SELECT version FROM holdkeeper.hold WHERE id = %s"
        before = self.ledgers[1]._database.rows(version, hold["ids"][1:])
        if results := self.call(name, *args, ids=hold["ids"], **options):
            assert (results[0].state, results[0].charged) == (results[1].state, results[1].charged)
        if self.ledgers[1]._database.rows(version, hold["ids"][1:]) != before and name != "progress":
            self.seen["calls on old holds"] += hold["at"] < self.horizon
            hold["at"] = self.now

    def change_settings(self):
        choose, name = self.random.choice, self.random.choice(NAMES)
        match self.random.randrange(6):
            case 0 | 1:
                self.call("set_budget", name, timezone=choose(ZONES))
            case 2:
                self.call("set_budget", name, caps=dict.fromkeys(self.random.sample(PERIODS, 2), 5000))
            case 3:
                self.call("set_default", "user:", caps={choose(PERIODS): 900}, timezone=choose(ZONES))
            case 4:
                self.call("delete_budget", name)
            case 5:  # made again, perhaps as the other kind
                self.call("delete_budget", name)
                self.call("set_budget", name, **choose([{"prepaid": True}, {"cap": 5000, "period": choose(PERIODS)}]))
                self.call("grant", name, 300, reference=str(next(self.references)))

    def act(self):
        choose, roll = self.random.choice, self.random.random()
        reference = str(next(self.references))
        if roll < 0.25:
            if (hold := self.reserve(choose(NAMES))) and self.random.random() < 0.6:
                self.on_hold(hold, "settle")
        elif roll < 0.55 and self.holds:
            self.on_hold(choose(choose([self.holds, self.holds[-3:]])))
        elif roll < 0.63:
            for copy in range(choose([1, 3])):  # equal ones of one instant
                self.call("adjust", choose(NAMES[2:]), choose([-2, 0, 4, 4]), reference=f"{reference}.{copy}")
        elif roll < 0.69:
            terms = choose([{}, {"expires": 86400 * choose([1, 50]), "category": "trial"}])
            self.call("grant", choose(["acct", "acct", "team"]), 8 * self.amount(), reference=reference, **terms)
        elif roll < 0.71:
            self.call("set_allowance", "acct", choose([None, 20, 40]), every="week", rollover=10)
        elif roll < 0.73:  # a budget that will be erased
            if hold := self.reserve(f"run:{reference}"):
                self.on_hold(hold, "settle")
                self.holds.remove(hold)
            self.call("delete_budget", f"run:{reference}")
        elif roll < 0.82:
            self.change_settings()
        else:
            self.wait(timedelta(seconds=self.random.randrange(choose([900, 86400, 86400 * 30]))))
            self.call("run_tick")

    def prune(self, folder):
        for name in set(NAMES) - {budget.tenant for budget in self.ledgers[1].budgets()}:
            self.call("delete_budget", name)  # changes nothing, but is recent, so that the budget is not erased
        days = self.random.choice([35, 35, 60])
        self.horizon = max(self.horizon, self.now - days * DAY)
        self.seen += prune(self.urls[0], folder, days=days, step_rows=self.random.choice([25, 1000])).rows

    def compare(self):
        assert balances(self.urls[0]) == balances(self.urls[1])
        assert problems(self.urls[0]) == []
        span = (self.now - START).days + 2
        for days in [(date.min, date.max), sorted(START.date() + self.random.randrange(span) * DAY for _ in range(2))]:
            for report in (
                lambda ledger, days: ledger.spend(*days, "day"),
                lambda ledger, days: ledger.spend(*days, "tenant", prefix=NAMES),
                lambda ledger, days: ledger.spend(*days, "budget", prefix=NAMES),
                lambda ledger, days: ledger.spend(*days, "day", "org"),
                lambda ledger, days: ledger.credits(*days),
                lambda ledger, days: daily_spend(ledger._database, "team", *days),
            ):
                assert report(self.ledgers[0], days) == report(self.ledgers[1], days)
            self.compare_statements("acct", days)
        self.compare_statements(self.random.choice(NAMES), days)

    def compare_statements(self, name, days):
        if not sql(self.urls[1], "SELECT FROM holdkeeper.budget WHERE tenant_id = %s", name):
            return
        whole = self.ledgers[1].statement(name, *days, limit=10_000)
        pruned, is_reversed, after = [], self.random.random() < 0.5, None
        while page := self.ledgers[0].statement(name, *days, limit=20, after=after, newest_first=is_reversed):
            pruned += page
            after = page[-1]
        pruned = pruned[::-1] if is_reversed else pruned

        def by_day(entries):
            sums = Counter()
            for entry in entries:
                sums[entry.day, entry.kind in ("grant", "expiry")] += entry.amount
            return dict(sums)

        assert by_day(pruned) == by_day(whole)
        # What follows the last sum is as it was, and nothing before that claims a balance.
        [(last_at,)] = sql(self.urls[0], "SELECT coalesce(holdkeeper.last_pruned_at(%s), '2000-01-01')", name)
        later = [sorted((e.at, e.kind, e.amount) for e in entries if e.at > last_at) for entries in (pruned, whole)]
        assert later[0] == later[1]
        closing = [{e.at: e.balance for e in entries if e.at > last_at} for entries in (pruned, whole)]
        assert closing[0] == closing[1]
        assert {entry.balance for entry in pruned if entry.at < last_at} <= {None}


@pytest.mark.parametrize("seed", range(int(os.environ.get("TWIN_SEEDS", 1))))
def test_a_pruned_database_answers_like_its_twin(postgres, fresh_template, url, folder, seed):
    urls = url, postgres.create_database(fresh_template)
    with Ledger(urls[0], timeout=60) as pruned, Ledger(urls[1], timeout=60) as whole:
        pruned._gives_grace = whole._gives_grace = False
        twins = Twins(urls, (pruned, whole), seed)
        for _ in range(3):
            for _ in range(80):
                twins.act()
            twins.prune(folder)
            twins.compare()
            for hold in twins.holds[:12]:
                twins.on_hold(hold, twins.random.choice(["settle", "refund"]))
    postgres.drop_database(urls[1])
    assert verify_archives(url, folder).ok
    if seed == 0:  # others may happen to miss one
        assert set(+twins.seen) >= {"hold", "charge", "receipt", "budget", "pruned holds", "calls on old holds"}
