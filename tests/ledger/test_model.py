"""Random calls, clock moves and ticks, against a model that keeps no totals and sums a list of charges instead."""

from dataclasses import dataclass, field
from datetime import datetime, timedelta
from decimal import Decimal
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test
from support.books import problems, utc

from holdkeeper import Conflict, HoldClosed, Ledger, OverBudget
from holdkeeper.testing import set_clock

REACH = {"key": {"key", "team", "org"}, "team": {"team", "org"}, "org": {"org"}, "wallet": {"wallet"}}
PERIODS = {
    "day": lambda day: day,
    "week": lambda day: day.isocalendar()[:2],
    "month": lambda day: (day.year, day.month),
    "lifetime": lambda day: None,
}

tenants = st.sampled_from(sorted(REACH))
amounts = st.sampled_from(["7", "0", "0.000000000001", "2.26", "15", "40"]).map(Decimal)
signs = st.sampled_from([1, -1])
picks = st.integers(0, 5)
has_holds = precondition(lambda books: books.holds)


@dataclass
class Budget:
    cap: Decimal | int | None
    period: str
    timezone: str


@dataclass
class Charge:
    budgets: set
    at: datetime
    standing: Decimal  # what has not been given back


@dataclass
class Job:
    id: UUID
    budgets: set
    first_amount: Decimal
    amount: Decimal
    ttl: timedelta | None
    renewed_at: datetime
    state: str = "held"
    charged: Decimal = 0
    refunded: Decimal = 0
    is_settled: bool = False
    charges: list = field(default_factory=list)

    @property
    def reserved(self):
        return max(self.amount - self.charged, 0) if self.state == "held" else 0

    @property
    def cost(self):
        return max(self.charged - self.refunded, 0)


class Books(RuleBasedStateMachine):
    def __init__(self, postgres, template, has_sweeper):
        super().__init__()
        self.postgres, self.has_sweeper = postgres, has_sweeper
        self.url = postgres.create_database(template)
        self.ledger = Ledger(self.url, timeout=60)
        self.now = utc("2026-03-28 22:59:30")  # just before a midnight, daylight saving, a Monday and a new month
        self.holds, self.charges, self.receipts = {}, [], {}
        self.budgets = {
            "org": Budget(100, "month", "UTC"),
            "team": Budget(60, "week", "Asia/Tokyo"),
            "key": Budget(30, "day", "Europe/Berlin"),
            "wallet": Budget(30, "lifetime", "UTC"),
        }
        set_clock(self.ledger, self.now)
        for name, also in {"org": [], "team": ["org"], "key": ["team"]}.items():
            self.ledger.set_budget(name, also=also, **vars(self.budgets[name]))
        self.ledger.set_budget("wallet", prepaid=True)
        self.ledger.grant("wallet", 30, reference="opening")

    def teardown(self):
        self.ledger.close()
        assert problems(self.url) == []
        self.postgres.drop_database(self.url)

    def period_of(self, name, moment):
        budget = self.budgets[name]
        return PERIODS[budget.period](moment.astimezone(ZoneInfo(budget.timezone)).date())

    def allows_nothing(self, name):
        return name != "wallet" and self.budgets[name].cap == 0

    def figures(self, name):
        cap, period = self.budgets[name].cap, self.period_of(name, self.now)
        spent = sum(c.standing for c in self.charges if name in c.budgets and self.period_of(name, c.at) == period)
        held = sum(job.reserved for job in self.holds.values() if name in job.budgets)
        available = None if cap is None else cap - spent - held
        return cap, spent, held, min(available, 0) if self.allows_nothing(name) else available

    def has_room(self, names, amount):
        fits = all(available is None or available >= amount for *_, available in map(self.figures, names))
        return fits and not any(map(self.allows_nothing, names))

    def charge(self, names, amount):
        self.charges.append(Charge(names, self.now, amount))
        return self.charges[-1]

    def change(self, job, **fields):
        cost = job.cost
        vars(job).update(fields)
        if job.cost > cost:
            job.charges.append(self.charge(job.budgets, job.cost - cost))
        # The hold's earliest charges stand, as far as its cost reaches.
        left = job.cost
        for charge in job.charges:
            charge.standing = min(charge.standing, left)
            left -= charge.standing

    def pick(self, back):
        return list(self.holds.values())[-1 - back % len(self.holds)]

    def call(self, refusal, method, *args, **kwargs):
        """Return None if it was refused, as it must be exactly when the model names an error."""
        if not refusal:
            return getattr(self.ledger, method)(*args, **kwargs)
        with pytest.raises(refusal):
            getattr(self.ledger, method)(*args, **kwargs)
        return None

    def is_first(self, key, content, refusal, method, *args):
        """Make a call that has a reference of its own, and say whether it is to be applied."""
        if is_repeat := key in self.receipts:
            refusal = self.receipts[key] != content and Conflict
        if result := self.call(refusal, method, *args, reference=key[-1]):
            assert result.replayed == is_repeat
            self.receipts[key] = content
        return result and not is_repeat

    @rule(tenant=tenants, amount=amounts, ttl=st.sampled_from([20, 3600, None]), number=picks, pays=st.booleans())
    def reserve(self, tenant, amount, ttl, number, pays):
        names = REACH[tenant] | ({"wallet"} if pays else set())
        reference = "reused" if number > 3 else f"job {len(self.holds)}"
        if job := self.holds.get((tenant, reference)):
            refusal = (
                HoldClosed if job.state != "held" else (job.first_amount, job.budgets) != (amount, names) and Conflict
            )
        else:
            refusal = not self.has_room(names, amount) and OverBudget
        if hold := self.call(refusal, "reserve", tenant, amount, ttl=ttl, reference=reference, also=["wallet"] * pays):
            assert hold.replayed == bool(job)
            new = Job(hold.id, names, amount, amount, ttl and timedelta(seconds=ttl), self.now)
            self.holds.setdefault((tenant, reference), new).renewed_at = self.now

    @has_holds
    @rule(back=picks)
    def heartbeat(self, back):
        job = self.pick(back)
        if self.call(job.state != "held" and HoldClosed, "heartbeat", job.id):
            job.renewed_at = self.now

    @has_holds
    @rule(back=picks, total=amounts)
    def progress(self, back, total):
        job = self.pick(back)
        self.ledger.progress(job.id, total)
        if not job.is_settled:
            self.change(job, charged=max(job.charged, total), renewed_at=self.now)

    @has_holds
    @rule(back=picks, amount=amounts)
    def resize(self, back, amount):
        job = self.pick(back)
        more = max(amount - job.charged, 0) - job.reserved
        refusal = (
            HoldClosed if job.state != "held" else more > 0 and not self.has_room(job.budgets, more) and OverBudget
        )
        if self.call(refusal, "resize", job.id, amount):
            job.amount = amount

    @has_holds
    @rule(back=picks, actual=amounts)
    def settle(self, back, actual):
        job = self.pick(back)
        if hold := self.call(job.is_settled and actual != job.charged and Conflict, "settle", job.id, actual):
            assert hold.replayed == job.is_settled
            self.change(job, charged=actual, is_settled=True, state="reconciled" if job.state == "held" else job.state)

    @has_holds
    @rule(back=picks)
    def release(self, back):
        job = self.pick(back)
        self.ledger.release(job.id)
        if job.state == "held":
            job.state = "refunded"

    @has_holds
    @rule(back=picks, amount=st.none() | amounts, number=picks)
    def refund(self, back, amount, number):
        job = self.pick(back)
        tenant = next(tenant for (tenant, _), other in self.holds.items() if other is job)
        given = job.cost if amount is None else amount
        refusal = (job.state == "held" or given > job.cost) and Conflict
        if self.is_first(("refund", tenant, str(number)), (job.id, amount), refusal, "refund", job.id, amount):
            self.change(job, refunded=job.refunded + given)

    @has_holds
    @rule(back=picks, total=amounts, hours=st.sampled_from([1, 9, 24]), share=st.sampled_from([0, 2]))
    def give_back_later(self, back, total, hours, share):
        """Chance alone seldom puts the end of a period between a charge and its give-back."""
        self.progress(back, total)
        self.wait(hours * 3600, ticks=False)
        self.settle(back, self.pick(back).charged // share if share else Decimal(0))

    @rule(tenant=tenants, amount=amounts, sign=signs, number=picks)
    def adjust(self, tenant, amount, sign, number):
        if self.is_first(("adjust", tenant, str(number)), sign * amount, None, "adjust", tenant, sign * amount):
            self.charge(REACH[tenant], sign * amount)

    @rule(amount=amounts, sign=signs, number=picks)
    def grant(self, amount, sign, number):
        if self.is_first(("grant", str(number)), sign * amount, None, "grant", "wallet", sign * amount):
            self.budgets["wallet"].cap += sign * amount

    @rule(
        tenant=st.sampled_from(["key", "team", "org"]),
        fields=st.fixed_dictionaries(
            {},
            optional={
                "cap": st.sampled_from([20, 100, 100, None, 0]),
                "period": st.sampled_from(sorted(PERIODS)),
                "timezone": st.sampled_from(["UTC", "Pacific/Kiritimati", "America/Los_Angeles", "Asia/Kathmandu"]),
            },
        ),
    )
    def set_budget(self, tenant, fields):
        self.ledger.set_budget(tenant, **fields)
        vars(self.budgets[tenant]).update(fields)

    @rule(seconds=st.sampled_from([30, 20, 3600, 86_400, 3 * 86_400]), ticks=st.sampled_from([True, True, False]))
    def wait(self, seconds, ticks):
        self.now += timedelta(seconds=seconds)
        set_clock(self.ledger, self.now)
        if self.has_sweeper and ticks:
            leased = [job for job in self.holds.values() if job.state == "held" and job.ttl]
            lapsed = [job for job in leased if job.renewed_at + job.ttl < self.now]
            assert self.ledger.run_tick().expired_hold_ids == sorted(job.id for job in lapsed)
            for job in lapsed:
                job.state = "expired"

    @invariant()
    def balances_and_holds_agree(self):
        for name in self.budgets:
            balance = self.ledger.balance(name)
            assert (balance.cap, balance.spent, balance.held, balance.available) == self.figures(name), name
        stored = self.ledger._database.rows("SELECT hold_id, state, amount, charged FROM holdkeeper.holds")
        modelled = {(job.id, job.state, job.amount, job.charged) for job in self.holds.values()}
        assert {tuple(row.values()) for row in stored} == modelled


@pytest.mark.parametrize("has_sweeper", [True, False], ids=["with a sweeper", "without"])
def test_the_ledger_agrees_with_the_model(postgres, fresh_template, has_sweeper):
    run_state_machine_as_test(
        seed(int(has_sweeper))(lambda: Books(postgres, fresh_template, has_sweeper)),
        settings=settings(
            max_examples=15,
            stateful_step_count=80,
            deadline=None,
            database=None,
            phases=[Phase.generate],  # shrinking, at a database for each try, would outlast the time limit
            suppress_health_check=list(HealthCheck),
        ),
    )
