"""Random calls, changes of settings, clock moves and ticks, against a model of holds and the model of limits."""

from collections import Counter
from dataclasses import dataclass, field
from datetime import timedelta
from decimal import Decimal
from random import Random
from uuid import UUID

import pytest
from support.books import decimals, problems, utc
from support.limits_model import Entry, Limits

from holdkeeper import Blocked, Conflict, HoldClosed, InvalidInput, Ledger, OverBudget, UnknownTenant
from holdkeeper.testing import set_clock

LEAST_CALLS = 400
EVENT_TYPES = {"budget.warning", "budget.refused", "credit.low"}
AMOUNTS = decimals("7", "0", "0.000000000001", "2.26", "15", "10", "40")
CAPS = [{period: cap} for period in ("day", "week", "month", "lifetime") for cap in (20, 100)]
CAPS += [{"day": 20, "month": 50}, {"day": 30, "week": 30, "lifetime": 200}, {"week": 40, "month": 100}] * 3
CAPS += [{"month": None}, {"day": 0}]
CAPPED = {
    "caps": CAPS,
    "timezone": ["UTC", "Pacific/Kiritimati", "America/Los_Angeles", "Asia/Kathmandu"],
    "mode": ["enforce", "enforce", "observe", "observe", "blocked"],
    "warn_at": [[], [50], [50, 100], [80, 100]],
    "label": [None, "Research"],
}
PREPAID = {"mode": CAPPED["mode"], "warn_at": [[], [80]], "warn_below": [None, 10, 10, 25]}
# What can be set on each kind of name. Links lead from users to teams to the organisation, so they make no cycle.
CHOICES = {
    "org": CAPPED,
    "team": CAPPED | {"also": [[], ["org"]]},
    "user": CAPPED | {"also": [[], ["org"], ["team:1"], ["team:2"]]},
    "run": CAPPED,
    "wallet": PREPAID,
}
WALLETS = ["wallet", "wallet:1"]
TENANTS = ["org", "team:1", "team:2", "user:1", "user:10", "user:2", "run:1", "run:2", *WALLETS]
PREFIXES = ["team:", "user:", "user:", "user:1", "user:1", "run:", "wallet:"]


@dataclass
class Job:
    id: UUID
    tenant: str
    budgets: set
    first_also: list
    first_amount: Decimal
    amount: Decimal
    ttl: timedelta | None
    renewed_at: object = None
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


class Books:
    """Each step makes a call on the ledger, expects what the model says, and changes the model."""

    def __init__(self, ledger, seed, has_sweeper):
        self.ledger, self.has_sweeper, self.random = ledger, has_sweeper, Random(seed)
        self.choose, self.holds, self.receipts, self.log = self.random.choice, {}, {}, []
        # Just before a midnight, daylight saving, a Monday and a new month.
        self.limits = Limits(utc("2026-03-28 22:59:30"), self.held_on)
        set_clock(ledger, self.limits.now)
        self.set_budget("org", caps={"month": 300}, warn_at=[50, 100])
        self.set_budget("team:1", caps={"week": 100}, timezone="Asia/Tokyo", also=["org"])
        self.set_budget("wallet", prepaid=True, warn_below=10)
        self.set_default(
            "user:", caps={"day": 30, "month": 90}, timezone="Europe/Berlin", also=["team:1"], warn_at=[50]
        )
        self.set_default("run:", caps={"lifetime": 20}, delete_after=3600)
        self.set_default("wallet:", prepaid=True, warn_below=10)

    def held_on(self, name):
        return sum(job.reserved for job in self.holds.values() if name in job.budgets)

    def pick(self):
        return self.choose(list(self.holds.values())[-6:])

    def some_settings(self, name):
        choices = CHOICES[name.partition(":")[0]]
        return {key: self.choose(choices[key]) for key in self.random.sample(list(choices), self.choose([1, 1, 2]))}

    def enough_for(self, name):
        """What a new budget or default needs."""
        return {"prepaid": True, "warn_below": 10} if name.startswith("wallet") else {"caps": self.choose(CAPS)}

    def call(self, refusal, method, *args, **kwargs):
        """Return None if it was refused, as it must be exactly when the model names an error."""
        self.log.append(f"{self.limits.now} {method} {args} {kwargs}, expecting {refusal or 'success'}")
        if not refusal:
            return getattr(self.ledger, method)(*args, **kwargs)
        with pytest.raises(refusal) as raised:
            getattr(self.ledger, method)(*args, **kwargs)
        self.error = raised.value
        return None

    def unknown_among(self, names):
        return not all(map(self.limits.settings, names)) and UnknownTenant

    def ask_for_room(self, names, amount, *call, **kwargs):
        limits = self.limits
        if self.unknown_among(names):
            return self.call(UnknownTenant, *call, **kwargs)
        blocked, full = (limits.lacking_room(names, amount, mode) for mode in ("blocked", "enforce"))
        if result := self.call((blocked or full) and OverBudget, *call, **kwargs):
            for name in limits.lacking_room(names, amount, "observe"):
                limits.count_refusal(name, is_observed=True)
            return result
        error = self.error
        assert error.tenant in (blocked or full)
        assert isinstance(error, Blocked) == bool(blocked)
        cap = limits.caps(error.tenant)[0]
        assert (error.period, error.resets_at, error.requested) == (cap.period, cap.resets_at, amount)
        limits.count_refusal(error.tenant, is_observed=False)
        return None

    def is_first(self, key, content, refusal, method, *args, **kwargs):
        """Make a call that has a reference of its own, and say whether it is to be applied."""
        if is_repeat := key in self.receipts:
            refusal = self.receipts[key] != content and Conflict
        if result := self.call(refusal, method, *args, reference=key[-1], **kwargs):
            assert result.replayed == is_repeat
            self.receipts[key] = content
        return result and not is_repeat

    def reference(self):
        return "reused" if self.random.random() < 0.25 else f"step {len(self.log)}"

    def charge(self, names, amount):
        self.limits.charges.append(Entry(names, self.limits.now, amount))
        return self.limits.charges[-1]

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
        if job.cost != cost:
            self.limits.changed(job.budgets)

    def reserve(self):
        tenant, amount, ttl = self.choose(TENANTS), self.choose(AMOUNTS), self.choose([20, 20, 3600, None])
        also, reference = self.choose([[], [], [], ["wallet"], ["run:1"]]), self.reference()
        names, options = self.limits.reach(tenant, *also), {"ttl": ttl, "reference": reference, "also": also}
        self.limits.use(names, creates=True)
        if job := self.holds.get((tenant, reference)):
            is_same = job.first_amount == amount and (job.first_also == also or job.budgets == names)
            refusal = HoldClosed if job.state != "held" else not is_same and Conflict
            hold = self.call(refusal, "reserve", tenant, amount, **options)
        else:
            hold = self.ask_for_room(names, amount, "reserve", tenant, amount, **options)
        if hold:
            assert hold.replayed == bool(job)
            self.limits.changed([] if job else names)
            new = Job(hold.id, tenant, names, also, amount, amount, ttl and timedelta(seconds=ttl))
            self.holds.setdefault((tenant, reference), new).renewed_at = self.limits.now

    def heartbeat(self):
        job = self.pick()
        if self.call(job.state != "held" and HoldClosed, "heartbeat", job.id):
            job.renewed_at = self.limits.now

    def progress(self, job=None):
        job, total = job or self.pick(), self.choose(AMOUNTS)
        self.limits.use(job.budgets)
        self.call(None, "progress", job.id, total)
        if not job.is_settled:
            self.change(job, charged=max(job.charged, total), renewed_at=self.limits.now)

    def resize(self):
        job, amount = self.pick(), self.choose(AMOUNTS)
        more = max(amount - job.charged, 0) - job.reserved
        self.limits.use(job.budgets, creates=True)
        if job.state == "held" and more > 0:
            is_done = self.ask_for_room(job.budgets, more, "resize", job.id, amount)
        else:
            is_done = self.call(job.state != "held" and HoldClosed, "resize", job.id, amount)
        if is_done:
            job.amount = amount

    def settle(self, job=None, actual=None):
        job, actual = job or self.pick(), self.choose(AMOUNTS) if actual is None else actual
        self.limits.use(job.budgets)
        if hold := self.call(job.is_settled and actual != job.charged and Conflict, "settle", job.id, actual):
            assert hold.replayed == job.is_settled
            self.change(job, charged=actual, is_settled=True, state="reconciled" if job.state == "held" else job.state)

    def release(self):
        job = self.choose([job for job in self.holds.values() if job.state == "held"] or [self.pick()])
        self.limits.use(job.budgets)
        self.call(None, "release", job.id)
        if job.state == "held":
            job.state = "refunded"

    def refund(self):
        job, amount = self.pick(), self.choose([None, self.choose(AMOUNTS)])
        given = job.cost if amount is None else amount
        refusal = (job.state == "held" or given > job.cost) and Conflict
        self.limits.use(job.budgets)
        if self.is_first(("refund", job.tenant, self.reference()), (job.id, amount), refusal, "refund", job.id, amount):
            self.change(job, refunded=job.refunded + given)

    def give_back_later(self):
        """Chance alone seldom puts the end of a period between a charge and its give-back."""
        self.progress(job := self.pick())
        self.move_clock(self.choose([1, 9, 24]) * 3600)
        self.settle(job, self.choose([job.charged // 2, Decimal(0)]))

    def adjust(self):
        tenant, amount = self.choose(TENANTS + WALLETS * 2), self.choose(AMOUNTS) * self.choose([1, 1, -1])
        also, key = self.choose([[], [], ["wallet"], ["run:1"]]), ("adjust", tenant, self.reference())
        names = self.limits.reach(tenant, *also)
        self.limits.use(names, creates=True)
        content = amount, also
        if self.is_first(key, content, self.unknown_among(names), "adjust", tenant, amount, also=also):
            self.charge(names, amount)
            self.limits.changed(names)

    def grant(self):
        limits, tenant = self.limits, self.choose(TENANTS + WALLETS * 3)
        amount = self.choose(AMOUNTS) * self.choose([1, 1, 1, -1])
        limits.use([tenant], creates=True)
        if limits.settings(tenant) and tenant.startswith("wallet") and self.random.random() < 0.5:
            [credit] = limits.caps(tenant)
            amount = Decimal(self.choose([12, 30])) - credit.cap + credit.spent  # or it would be in debt for good
        refusal = self.unknown_among([tenant]) or (
            (limits.allows_nothing(tenant) or limits.caps(tenant)[0].cap is None) and InvalidInput
        )
        if self.is_first(("grant", tenant, self.reference()), amount, refusal, "grant", tenant, amount):
            entries = limits.credits if limits.settings(tenant)["prepaid"] else limits.grants
            entries.append(Entry({tenant}, limits.now, amount))
            limits.changed([tenant])

    def set_budget(self, tenant=None, **fields):
        limits, tenant = self.limits, tenant or self.choose(TENANTS)
        fields = fields or self.some_settings(tenant)
        if not limits.settings(tenant) and self.random.random() < 0.8:
            fields = self.enough_for(tenant) | fields
        refusal = self.unknown_among(fields.get("also", ()))
        if not (limits.settings(tenant) or "caps" in fields or "prepaid" in fields):
            refusal = (InvalidInput, UnknownTenant)
        if self.call(refusal, "set_budget", tenant, **fields):
            budget = limits.budgets[tenant]
            budget.follows, budget.exists = limits.default_of(tenant) or budget.follows, True
            budget.own |= fields
            if budget.own.get("label", "") is None:
                del budget.own["label"]
            limits.use([tenant])

    def unset(self):
        limits, tenant = self.limits, self.choose(self.limits.listed() or ["org"])
        budget = limits.budgets[tenant]
        dropped = [name for name in budget.own if name != "prepaid" and self.random.random() < 0.7]
        if not dropped:
            return
        follows = limits.default_of(tenant)
        if "caps" in dropped and follows is None:
            follows = max(filter(tenant.startswith, limits.defaults), key=len, default=None)
        if self.call("caps" in dropped and follows is None and InvalidInput, "set_budget", tenant, unset=dropped):
            budget.follows, budget.own = (
                follows or budget.follows,
                {key: budget.own[key] for key in budget.own if key not in dropped},
            )
            limits.use([tenant])

    def set_default(self, prefix=None, **fields):
        prefix = prefix or self.choose(PREFIXES)
        fields = fields or self.some_settings(prefix)
        if prefix not in self.limits.defaults:
            fields = self.enough_for(prefix) | fields
            fields.setdefault("delete_after", self.choose([None, 3600, 86_400]))
        refusal = self.unknown_among(fields.get("also", ()))
        self.call(refusal, "set_default", prefix, **fields)
        if not refusal:
            self.limits.defaults[prefix] = self.limits.defaults.get(prefix, {}) | fields

    def delete_default(self):
        defaults, prefix = self.limits.defaults, self.choose(PREFIXES)
        deleted = defaults.pop(prefix, None)
        links = [link for settings in defaults.values() for link in settings.get("also", ())]
        if deleted:
            own_links = [self.limits.budgets[name].own.get("also", ()) for name in self.limits.listed()]
            links += [link for some in own_links for link in some if link.startswith(prefix)]
        if self.unknown_among(links):
            self.call(Conflict, "delete_default", prefix)
            defaults[prefix] = deleted
        else:
            assert self.call(None, "delete_default", prefix) == bool(deleted)

    def must_stay(self, name):
        credit = self.limits.caps(name)[0]
        has_credit = self.limits.settings(name)["prepaid"] and credit.cap > credit.spent
        return has_credit or self.limits.is_linked_to(name)

    def delete_budget(self):
        tenant = self.choose(TENANTS)
        existed = tenant in self.limits.listed()
        refusal = existed and self.must_stay(tenant) and Conflict
        if (answer := self.call(refusal, "delete_budget", tenant)) is not None:
            assert answer == (existed or bool(self.limits.budgets[tenant].own))
            if answer:
                self.limits.delete(tenant)

    def delete_idle(self):
        """Whether a call that changes nothing counts as use is left open. So is a default that is not yet taken on."""
        limits = self.limits

        def is_idle(name, since):
            after = limits.settings(name).get("delete_after")
            is_needed = limits.budgets[name].own or self.held_on(name) or self.must_stay(name)
            return after and not is_needed and (not since or since + timedelta(seconds=after) <= limits.now)

        listed = {name: limits.budgets[name] for name in limits.listed()}
        may_go = {name for name, budget in listed.items() if is_idle(name, budget.changed_at)}
        must_go = {name for name in may_go if is_idle(name, listed[name].used_at)}
        must_go -= {name for name in may_go if listed[name].follows != limits.default_of(name)}
        self.log.append(f"{limits.now} delete idle budgets, expecting {must_go} to {may_go}")
        [(count,)] = self.rows("SELECT holdkeeper.delete_idle_budgets()")
        gone = listed.keys() - {budget.tenant for budget in self.ledger.budgets()}
        assert must_go <= gone <= may_go
        assert count == len(gone)
        for name in gone:
            limits.delete(name)

    def move_clock(self, seconds):
        self.limits.now += timedelta(seconds=seconds)
        set_clock(self.ledger, self.limits.now)

    def wait(self):
        self.move_clock(self.choose([30, 20, 20, 3600, 3600, 86_400, 3 * 86_400]))
        if self.has_sweeper and self.random.random() < 0.7:
            leased = [job for job in self.holds.values() if job.state == "held" and job.ttl]
            lapsed = [job for job in leased if job.renewed_at + job.ttl < self.limits.now]
            assert self.call(None, "run_tick").expired_hold_ids == sorted(job.id for job in lapsed)
            for job in lapsed:
                job.state = "expired"

    def step(self):
        weights = {self.reserve: 24, self.adjust: 7, self.grant: 7, self.wait: 5}
        weights |= {self.set_budget: 6, self.unset: 4, self.delete_budget: 2, self.delete_idle: 2}
        weights |= {self.set_default: 7, self.delete_default: 1.5}
        if self.holds:
            weights |= {self.heartbeat: 2, self.progress: 4, self.resize: 5, self.settle: 8, self.release: 6}
            weights |= {self.refund: 4, self.give_back_later: 1}
        self.random.choices(list(weights), list(weights.values()))[0]()

    def rows(self, query):
        return [tuple(row.values()) for row in self.ledger._database.rows(query)]

    def compare_balance(self, name, balance):
        caps, mode = self.limits.caps(name), self.limits.settings(name)["mode"]
        assert (balance.mode, set(balance.by_period)) == (mode, {cap.period for cap in caps}), name
        for cap, shown in [(caps[0], balance), *((cap, balance.by_period[cap.period]) for cap in caps)]:
            expected = cap._replace(available=0) if mode == "blocked" else cap
            assert cap._make(getattr(shown, figure) for figure in cap._fields) == expected, name

    def compare_budgets(self):
        limits, listed = self.limits, self.ledger.budgets()
        assert [budget.tenant for budget in listed] == limits.listed()
        for budget in listed:
            name, settings = budget.tenant, limits.settings(budget.tenant)
            assert budget.default == limits.default_of(name), name
            for key in ("label", "prepaid", "timezone", "warn_below"):
                assert getattr(budget, key) == settings[key], name
            assert (list(budget.also), list(budget.warn_at)) == (settings["also"], settings["warn_at"]), name
            self.compare_balance(name, budget.balance)
        if limits.settings(name := self.choose(TENANTS)):
            self.compare_balance(name, self.ledger.balance(name))
        else:
            with pytest.raises(UnknownTenant):
                self.ledger.balance(name)

    def compare_tables(self):
        holds = self.rows("SELECT hold_id, state, amount, charged FROM holdkeeper.holds")
        assert set(holds) == {(job.id, job.state, job.amount, job.charged) for job in self.holds.values()}
        refusals = Counter()
        for name, day, refused, observed in self.rows("SELECT tenant, day, refused, observed FROM holdkeeper.refusals"):
            refusals.update({(name, day, False): refused, (name, day, True): observed})
        assert (refusals - self.limits.refusals, self.limits.refusals - refusals) == ({}, {})
        events = Counter()
        for at, type, name, data in self.rows("SELECT at, type, tenant_id, data FROM holdkeeper.event"):
            detail = data[{"budget.warning": "percent", "budget.refused": "observed", "credit.low": "warn_below"}[type]]
            events[at, type, name, data["period"], Decimal(detail)] += 1
        assert (events - self.limits.events, self.limits.events - events) == ({}, {})


@pytest.mark.parametrize("seed", range(4))
def test_the_ledger_agrees_with_the_model(url, seed):
    with Ledger(url, timeout=60) as ledger:
        books = Books(ledger, seed, has_sweeper=seed % 2)
        try:
            while len(books.log) < LEAST_CALLS or {type for _, type, *_ in books.limits.events} != EVENT_TYPES:
                books.step()
                books.compare_budgets()
                books.compare_tables()
        finally:
            print(*books.log, sep="\n")  # shown after a failure
    assert problems(url) == []
