"""Random calls, clock moves and ticks on prepaid budgets, against a model that tracks each unit of credit."""

from collections import Counter
from dataclasses import dataclass
from datetime import datetime, timedelta
from decimal import Decimal
from random import Random
from uuid import UUID

import pytest
from support.books import ERRORS, apply, problems, utc
from support.credit import DAY, MICROSECOND, catch_up
from support.credit_model import DEFAULT_PRIORITY, NEVER, Account, Terms

import holdkeeper
from holdkeeper import Ledger
from holdkeeper.testing import set_clock

LEAST_STEPS = 150
UNIT = Decimal("0.250000000001")
HOUR = timedelta(hours=1)
# Before a leap day, on one, and at times of day that Berlin's or New York's clocks soon skip or repeat.
STARTS = ["2028-01-31 12:00", "2028-02-29 23:30", "2026-03-26 01:30", "2026-10-22 00:30", "2026-10-29 05:30"]
ZONES = ["UTC", "Europe/Berlin", "America/New_York", "Pacific/Kiritimati"]
# The prepaid budgets that each tenant counts against. "key" has no cap of its own.
REACH = {"acct": ["acct"], "pool": ["pool"], "key": ["acct"]}
ESSENTIAL = {"kept credit is used", "kept credit expires", "a give-back expires", "a give-back revives credit"}
ESSENTIAL |= {"a grant repays debt", "rollover", "low credit while idle"}
FIGURES = ("cap", "spent", "held", "available")
MOVES = """SELECT kind, grant_number, at, day, amount
           FROM (SELECT * FROM holdkeeper.credit_move
                 UNION ALL
                 SELECT due.* FROM holdkeeper.budget, holdkeeper.due_moves(budget, holdkeeper.clock()) due
                 WHERE prepaid) every
           WHERE tenant_id = %s AND kind NOT IN ('debited', 'ended')"""
VERDICT = """SELECT holdkeeper.apply(json_build_array(json_build_object(
                 'op', %s::text, 'amount', %s::numeric, 'hold_id', id, 'seen_version', version, 'actor', 'policy',
                 'policy', 'model')), 0, NULL, NULL)
             FROM holdkeeper.hold WHERE id = %s"""
LOWS = """SELECT at, (data ->> 'credit')::numeric FROM holdkeeper.event
          WHERE type = 'credit.low' AND tenant_id = %s ORDER BY seq"""


@dataclass
class Job:
    id: UUID
    made_at: datetime
    accounts: list
    amount: int
    ttl: timedelta | None
    renewed_at: datetime
    is_open: bool = True
    is_settled: bool = False
    charged: int = 0
    refunded: int = 0

    @property
    def reserved(self):
        return max(self.amount - self.charged, 0) if self.is_open else 0

    @property
    def cost(self):
        return max(self.charged - self.refunded, 0)


class Books:
    """Each step makes a call on the ledger, expects what the model says, and changes the model."""

    def __init__(self, url, ledger, connection, seed):
        self.url, self.ledger, self.connection, self.random = url, ledger, connection, Random(seed)
        self.choose, self.chance = self.random.choice, self.random.random
        self.now, self.jobs, self.granted, self.log = utc(STARTS[seed % len(STARTS)]), [], {}, []
        self.batch = None  # or the calls that wait to be sent together, with the status that each must get
        self.answered = {}  # the balance that the last call returned, by its tenant
        self.accounts = {name: Account(self.now, self.choose(ZONES), warn_below=10) for name in ("acct", "pool")}
        # A read need not store the events that came due while a budget was idle, but a change must.
        self.lows_stored = Counter()
        set_clock(ledger, self.now)
        for name, account in self.accounts.items():
            ledger.set_budget(name, prepaid=True, timezone=account.zone, warn_below=account.warn_below * UNIT)
        ledger.set_budget("key", cap=None, also=["acct"])

    def some_account(self):
        name = self.choose(["acct", "acct", "pool"])
        return name, self.accounts[name]

    def some_budgets(self):
        tenant, also = self.choose(["acct", "acct", "key", "pool"]), self.choose([[], [], ["pool"]])
        also = [name for name in also if name != tenant]
        return tenant, also, REACH[tenant] + also

    def some_job(self, prefers_open=True):
        jobs = [job for job in self.jobs if job.is_open == prefers_open]
        return self.choose(jobs[-5:] if jobs and self.chance() < 0.8 else self.jobs[-8:])

    def reference(self):
        return f"step {len(self.log)}"

    def call(self, status, op, subject, *amount, **options):
        """`subject` is a tenant or a hold's id. Returns the answer if the call was made at once, and was done."""
        self.log.append(f"{self.now} {op} {subject} {amount} {options}, expecting {status}")
        amount = [units if units is None else units * UNIT for units in amount]
        if self.batch is not None:
            self.batch.append((as_batched(op, subject, *amount, **options), status))
            return None
        if status in ERRORS:
            with pytest.raises(ERRORS[status]):
                getattr(self.ledger, op)(subject, *amount, **options)
            return None
        answer = getattr(self.ledger, op)(subject, *amount, **options)
        assert status == "done" or answer.replayed == (status == "replayed")
        if isinstance(answer, holdkeeper.Balance):
            self.answered = {subject: answer}
        return answer

    def changed(self, *names):
        for name in names:
            self.lows_stored[name] = len(self.accounts[name].lows)

    def change(self, job, **fields):
        cost = job.cost
        vars(job).update(fields)
        for name in job.accounts:
            self.accounts[name].change_hold((job.made_at, job.id), job.reserved, job.cost - cost)
        self.changed(*job.accounts if job.cost != cost else ())

    def room(self, names):
        return min(self.accounts[name].available for name in names)

    def open_job(self, id, names, amount, ttl):
        self.jobs.append(Job(id, self.now, names, amount, ttl, self.now))
        self.change(self.jobs[-1])

    def reserve(self):
        tenant, also, names = self.some_budgets()
        room, ttl = self.room(names), self.choose([None, None, HOUR, 3 * DAY])
        amount = max(self.choose([3, 8, room // 3, room // 2, room, room + 1]), 0)
        options = {"ttl": ttl, "also": also, "reference": self.reference()}
        if self.batch is not None:
            options["hold_id"] = UUID(int=self.random.getrandbits(128))
        hold = self.call("ok" if amount <= room else "over_budget", "reserve", tenant, amount, **options)
        if amount <= room:
            self.open_job(options.get("hold_id") or hold.id, names, amount, ttl)
        if hold:  # its id is not the seed's, so it must not decide which of two holds is the older
            self.move_clock(self.now + MICROSECOND)

    def insert_by_hand(self):
        (name, _), amount, id = self.some_account(), self.choose([2, 9]), UUID(int=self.random.getrandbits(128))
        self.log.append(f"{self.now} insert {id} of {amount} on {name}")
        insert = "INSERT INTO cost_ledger_hold (id, tenant_id, estimated_usd, created_at) VALUES (%s, %s, %s, %s)"
        self.connection.execute(insert, [id, name, amount * UNIT, self.now])
        self.open_job(id, [name], amount, None)

    def some_cost(self, job):
        return self.choose([0, 1, job.amount // 3, job.amount // 2, job.amount, job.amount + 4, job.charged // 2])

    def progress(self):
        total = self.some_cost(job := self.some_job())
        self.call("done", "progress", job.id, total)
        if not job.is_settled:
            self.change(job, charged=max(job.charged, total), renewed_at=self.now)

    def resize(self):
        amount = self.some_cost(job := self.some_job())
        more = max(amount - job.charged, 0) - job.reserved
        status = (
            "hold_closed" if not job.is_open else "over_budget" if more > max(self.room(job.accounts), 0) else "done"
        )
        self.call(status, "resize", job.id, amount)
        if status == "done":
            self.change(job, amount=amount)

    def settle(self):
        actual = self.some_cost(job := self.some_job(prefers_open=self.chance() < 0.8))
        status = "ok" if not job.is_settled else "replayed" if actual == job.charged else "conflict"
        self.call(status, "settle", job.id, actual)
        if status == "ok":
            self.change(job, charged=actual, is_open=False, is_settled=True)

    def release(self):
        self.call("done", "release", (job := self.some_job()).id)
        self.change(job, is_open=False)

    def refund(self):
        job = self.choose([job for job in self.jobs if job.cost][-6:] or self.jobs)
        amount = self.choose([None, 1, max(job.cost // 2, 1)])
        given = job.cost if amount is None else amount
        status = "conflict" if job.is_open or given > job.cost else "ok"
        self.call(status, "refund", job.id, amount, reference=self.reference())
        if status == "ok":
            self.change(job, refunded=job.refunded + given)

    def adjust(self):
        (tenant, also, names), amount = self.some_budgets(), self.choose([2, 7, 20, -3, -12, -25])
        self.call("ok", "adjust", tenant, amount, also=also, reference=self.reference())
        for name in names:
            self.accounts[name].adjust(amount)
        self.changed(*names)

    def grant(self):
        (name, account), reference = self.some_account(), self.reference()
        amount, terms = self.choose([0, 4, 12, 12, 25, max(15 - account.available, 1)]), {}
        if self.chance() < (0.5 if account.available > 40 else 0.1):
            amount = -max(self.choose([3, account.available // 2, account.available + 6]), 1)
        else:
            together = self.now + 2 * DAY if account.next_due == NEVER else account.next_due
            terms["expires"] = self.choose([None, HOUR, DAY, DAY, 5 * DAY, self.now + 40 * DAY, together])
            terms |= {"priority": self.choose([None, None, None, -1, 90]), "category": self.choose([None, "pack"])}
        self.call("ok", "grant", name, amount, reference=reference, **terms)
        expires = terms.get("expires")
        expires_at = self.now + expires if isinstance(expires, timedelta) else expires
        account.grant(reference, amount, expires_at, terms.get("priority"), terms.get("category"))
        self.granted[name, reference] = amount, terms
        self.changed(name)

    def grant_again(self):
        (name, reference), (amount, terms) = self.choose(list(self.granted.items()))
        other = self.choose([{}, {}, {}, {"priority": 7}, {"category": "gift"}, {"expires": 3 * DAY}]) if terms else {}
        self.call("conflict" if other else "replayed", "grant", name, amount, reference=reference, **terms | other)

    def end_grant(self):
        name, account = self.some_account()
        if grants := [grant for grant in account.grants if grant.count("live")] + account.grants[-2:]:
            grant = self.choose(grants)
            self.call("ok" if account.end_grant(grant) else "replayed", "end_grant", name, reference=grant.reference)

    def set_allowance(self):
        name, account = self.some_account()
        old = account.allowance
        terms = Terms(
            amount=self.choose([6, 15]),
            every=self.choose(["day", "day", "day", "week", "month", "year"]),
            rollover=self.choose([0, 4, 9, 20, 40]),
            category=self.choose([None, "plan"]),
            priority=self.choose([DEFAULT_PRIORITY] * 3 + [-1, 90]),
        )
        if old and old.terms and self.chance() < 0.6:
            name_of_term = self.choose(Terms._fields)
            terms = old.terms._replace(**{name_of_term: getattr(terms, name_of_term)})
        if old and old.has_begun:
            start = self.choose([None, None, None, old.first_start, old.first_start + MICROSECOND])
        else:
            start = self.choose([None, None, self.now + HOUR, self.now + 2 * DAY, self.now - DAY, self.now - 61 * DAY])
        if self.chance() < 0.15:
            self.call("ok" if account.set_allowance(None, None) else "replayed", "set_allowance", name, None)
            return
        if old and old.has_begun and start not in (None, old.first_start):
            status = "conflict"
        else:
            status = "ok" if account.set_allowance(terms, start) else "replayed"
        options = terms._asdict() | {"rollover": terms.rollover * UNIT, "start": start}
        self.call(status, "set_allowance", name, options.pop("amount"), **options)

    def change_zone(self):
        name, account = self.some_account()
        account.zone = self.choose(ZONES)
        self.call("done", "set_budget", name, timezone=account.zone)

    def move_clock(self, to):
        self.now = to
        set_clock(self.ledger, to)
        for account in self.accounts.values():
            account.pass_time(to)

    def wait(self):
        due = min(self.now + 40 * DAY, self.some_account()[1].next_due)
        later = self.now + self.choose([HOUR, 9 * HOUR, DAY, 4 * DAY])
        self.move_clock(self.choose([due, due, due - MICROSECOND, later, later]))
        self.log.append(f"{self.now} is reached")

    def sweep(self):
        lapsed = [job for job in self.jobs if job.is_open and job.ttl and job.renewed_at + job.ttl < self.now]
        lapsed.sort(key=lambda job: job.id)
        self.log.append(f"{self.now} tick")
        assert self.ledger.run_tick().expired_hold_ids == [job.id for job in lapsed]
        for job in lapsed:
            self.change(job, is_open=False)

    def give_verdict(self):
        """As the policy's runner sends it. Asking a real policy would start a process each time."""
        job = self.some_job()
        cost = self.choose([None, self.some_cost(job)])
        op, cost = ("release", job.charged) if cost is None else ("settle", cost)
        self.log.append(f"{self.now} the policy says {op} {job.id} at {cost}")
        [(answer,)] = self.connection.execute(VERDICT, [op, cost * UNIT if op == "settle" else None, job.id])
        assert answer[0]["status"] == ("ok" if job.is_open else "already_closed")
        if job.is_open:
            self.change(job, is_open=False, charged=cost)

    def catch_up(self):
        self.log.append(f"{self.now} the daemon catches up")
        catch_up(self.url)
        self.changed(*self.accounts)

    def send_batch(self):
        self.log.append("a batch begins")
        self.batch, figures = [], []
        for _ in range(self.random.randint(2, 8)):
            self.take_one_of(self.batchable())
            figures.append({name: figures_of(account) for name, account in self.accounts.items()})
        (calls, statuses), self.batch = zip(*self.batch, strict=True), None
        self.log.append("the batch ends")
        for answer, status, then in zip(apply(self.connection, calls), statuses, figures, strict=True):
            assert answer["status"] in (("ok", "replayed") if status == "done" else [status]), answer
            if (balance := answer.get("balance")) and balance["tenant"] in then:
                assert [Decimal(balance[name]) / UNIT for name in FIGURES] == then[balance["tenant"]], answer

    def batchable(self):
        weights = {self.reserve: 14, self.grant: 10, self.adjust: 5, self.grant_again: 2 * bool(self.granted)}
        if self.jobs:
            weights |= {self.progress: 7, self.resize: 4, self.settle: 7, self.release: 2, self.refund: 5}
        return weights

    def take_one_of(self, weights):
        self.random.choices(list(weights), list(weights.values()))[0]()

    def step(self):
        weights = {self.wait: 16, self.send_batch: 7, self.set_allowance: 6, self.end_grant: 3, self.sweep: 3}
        weights |= {
            self.catch_up: 2,
            self.change_zone: 1,
            self.insert_by_hand: 1,
            self.give_verdict: 2 * bool(self.jobs),
        }
        self.take_one_of(self.batchable() | weights)

    def stay_idle(self):
        allowances = [account.allowance for account in self.accounts.values() if account.resets_at]
        is_daily = any(allowance.terms.every == "day" for allowance in allowances)
        self.move_clock(self.now + (70 if is_daily else 1830) * DAY)
        self.log.append(f"{self.now} is reached")

    def compare(self):
        for name, account in self.accounts.items():
            balance = self.ledger.balance(name)
            assert [figure / UNIT for figure in figures_of(balance)] == figures_of(account), name
            assert balance.resets_at == account.resets_at, name
            assert self.answered.pop(name, balance) == balance, name
            for grant, modelled in zip(self.ledger.grants(name), account.grants, strict=True):
                assert grant == as_shown(modelled), name
            lows = [(at, credit / UNIT) for at, credit in self.connection.execute(LOWS, [name])]
            assert lows == account.lows[: max(len(lows), self.lows_stored[name])], name

    def compare_moves(self):
        for name, account in self.accounts.items():
            differences = Counter(account.moves)
            for kind, number, at, day, amount in self.connection.execute(MOVES, [name]):
                differences[kind, number, day if kind == "used" else at] -= amount / UNIT
            assert {move: units for move, units in differences.items() if units} == {}, name

    @property
    def seen(self):
        return {rule for account in self.accounts.values() for rule in +account.seen}


def figures_of(source):
    return [getattr(source, name) for name in FIGURES]


def as_batched(op, subject, amount=None, *, ttl=None, **options):
    terms = {name: options.pop(name) for name in ("expires", "priority", "category") if name in options}
    if isinstance(terms.get("expires"), timedelta):
        terms["expires"] = terms["expires"].total_seconds()
    call = {"op": op, "hold_id" if isinstance(subject, UUID) else "tenant": subject, "amount": amount}
    return call | options | {"ttl_seconds": ttl and ttl.total_seconds(), "terms": terms or None}


def as_shown(grant):
    states = {"used": ["used"], "expired": ["expired"], "taken_back": ["taken_back"], "remaining": ["live", "kept"]}
    return holdkeeper.Grant(
        amount=len(grant.units) * UNIT,
        **{figure: grant.count(*counted) * UNIT for figure, counted in states.items()},
        **{name: getattr(grant, name) for name in ("reference", "category", "granted_at", "expires_at", "priority")},
    )


@pytest.mark.parametrize("seed", range(5))
def test_credit_agrees_with_the_model(url, connect, seed):
    with Ledger(url, timeout=60) as ledger:
        books = Books(url, ledger, connect(autocommit=True), seed)
        try:
            while len(books.log) < LEAST_STEPS or ESSENTIAL - books.seen:
                assert len(books.log) < LEAST_STEPS + 700, f"this seed does not reach {ESSENTIAL - books.seen}"
                books.step()
                books.compare()
            for step in (books.stay_idle, books.send_batch, books.sweep, books.catch_up):
                step()
                books.compare()
                books.compare_moves()
        finally:
            print(*books.log, sep="\n")  # shown after a failure
    assert problems(url) == []
