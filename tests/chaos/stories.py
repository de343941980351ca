"""What callers do: each story is one piece of work, as a host would run it, mistakes included."""

import asyncio
import random
import time
from contextlib import suppress

from chaos import credit, limits
from chaos.caller import resolved
from chaos.journal import true_time
from chaos.model_calls import call_model
from chaos.plan import (
    ACCOUNTS,
    BUDGETS,
    DEFAULTS,
    JOB_PREFIX,
    LIMITED,
    MODEL_CALL_PREFIX,
    PERIODS,
    POTS,
    PROJECTS,
    SEATS,
    TENANTS,
    USERS,
    ZONES,
    is_prepaid,
)
from holdkeeper import Unavailable


def new_hold(caller, prefix="request:", ttls=(1, 2, 5)):
    choose = caller.random.choice
    followers = [*USERS, *SEATS, *ACCOUNTS, limits.some_run(caller), credit.newest_subscriber()]
    return {
        "tenant": choose(choose([TENANTS, followers])),
        "amount": caller.amount(0.1, 2),
        "ttl": choose(ttls),
        "reference": caller.reference(prefix),
        "also": choose([[], [], [], [choose(POTS + PROJECTS)]]),
    }


async def request(caller, way="plain"):
    chance, asked = caller.random.random, new_hold(caller)
    subject = asked["reference"]
    if not (hold := await caller.call(subject, "reserve", way, **asked)):
        return

    async def maybe(odds, op, **arguments):
        if chance() < odds:
            await caller.call(subject, op, way, **arguments)

    id, cost = hold["id"], caller.amount(0, 1.5)
    await maybe(0.1, "reserve", **asked)
    await maybe(0.02, "reserve", **asked | {"amount": asked["amount"] + 1})
    await maybe(0.3, "heartbeat", id=id)
    for _ in range(2):
        await maybe(0.4, "progress", id=id, total=caller.amount(0, 1))
    await maybe(0.2, "resize", id=id, amount=caller.amount(0, 3))
    await maybe(0.03, "get", id=id)
    if chance() < 0.04:  # it stalls, so its lease lapses
        caller.unfinished.append((time.monotonic() + caller.random.uniform(2, 15), subject, id))
        return
    await maybe(0.2, "release", id=id)
    await maybe(0.9, "settle", id=id, actual=cost)
    await maybe(0.15, "settle", id=id, actual=cost)
    await maybe(0.04, "settle", id=id, actual=cost + 1)
    await maybe(0.04, "progress", id=id, total=caller.amount(0, 2))
    await maybe(0.03, "heartbeat", id=id)
    await maybe(0.25, "release", id=id)
    await maybe(0.02, "reserve", **asked)
    await maybe(0.02, "find", tenant=asked["tenant"], reference=subject)
    if chance() < 0.08:
        amount = caller.random.choice([None, caller.amount(0.01, 0.5)])
        refund = {"id": id, "amount": amount, "reference": caller.reference("refund:")}
        await maybe(1, "refund", **refund)
        await maybe(0.3, "refund", **refund)


async def bulk_request(caller):
    """No other story uses its budget, so its calls go in large batches and wait for no lock."""
    subject, cost = caller.reference("routine:"), caller.amount(0.2, 1)
    if hold := await caller.call(subject, "reserve", tenant="roomy", amount="0.5", ttl=5, reference=subject):
        await caller.call(subject, "heartbeat", id=hold["id"])
        if caller.random.random() < 0.3:
            await caller.call(subject, "progress", id=hold["id"], total="0.1")
        for _ in range(1 + (caller.random.random() < 0.3)):
            await caller.call(subject, "settle", id=hold["id"], actual=cost)


async def some_requests(caller, count):
    for _ in range(count):
        await treasurer(caller)
        await request(caller)


async def request_in_sql(caller):
    await request(caller, "sql")


async def request_in_procedures(caller):
    await request(caller, "procedure")


async def request_in_transactions(caller):
    await request(caller, "using")


async def late_report(caller):
    if caller.unfinished and min(caller.unfinished)[0] < time.monotonic():
        caller.unfinished.sort()
        _, subject, id = caller.unfinished.pop(0)
        await caller.call(subject, "get", id=id)
        if caller.random.random() < 0.3:
            await caller.call(subject, "progress", id=id, total=caller.amount(0, 1.5))
        await caller.call(subject, "settle", id=id, actual=caller.amount(0, 1.5))


async def _work_in(caller, subject, handle):
    chance = caller.random.random
    await caller.in_block(subject, handle, "note", total=caller.amount(0, 0.5))
    if chance() < 0.02:
        await asyncio.sleep(1.5)  # longer than some leases
    if chance() < 0.3:
        await caller.in_block(subject, handle, "progress", total=caller.amount(0, 1))
    if chance() < 0.1:
        await caller.in_block(subject, handle, "resize", amount=caller.amount(0, 3))
    if chance() < 0.7:
        await caller.in_block(subject, handle, "settle", actual=caller.amount(0, 1.5))
    elif chance() < 0.3:
        await caller.in_block(subject, handle, "release")


async def block(caller):
    asked = new_hold(caller)
    async with caller.block(asked["reference"], "hold", **asked) as handle:
        if handle:
            await _work_in(caller, asked["reference"], handle)


async def queued_task(caller):
    asked = new_hold(caller)
    if hold := await caller.call(asked["reference"], "reserve", **asked):
        async with caller.block(asked["reference"], "attach", id=hold["id"]) as handle:
            if handle:
                await _work_in(caller, asked["reference"], handle)


async def callbacks(caller):
    """A block that is started and ended from hooks. Some fall silent for longer than their deadline."""
    chance, asked = caller.random.random, new_hold(caller)
    subject, op, falls_silent = asked["reference"], "hold", chance() < 0.05
    if chance() < 0.1 and (hold := await caller.call(subject, "reserve", **asked)):
        op, asked = "attach", {"id": hold["id"]}
    if not (handle := await caller.start(subject, op, 0.2 if falls_silent else 600, **asked)):
        return
    await caller.in_block(subject, handle, "note", total=caller.amount(0, 0.5))
    await asyncio.sleep(0.5 * falls_silent)
    if chance() < 0.5:
        await caller.in_block(subject, handle, caller.random.choice(["note", "progress"]), total=caller.amount(0, 1))
    actual = caller.amount(0, 1.5) if chance() < 0.7 else None
    for _ in range(1 + (chance() < 0.1)):
        await caller.end(subject, op, handle, actual)


async def model_call(caller):
    asked = new_hold(caller, MODEL_CALL_PREFIX)
    await call_model(caller, asked["tenant"], asked["also"], asked["ttl"], subject=asked["reference"])


async def job(caller):
    """Its hold is the policy's to close, even if it has a lease."""
    chance, asked = caller.random.random, new_hold(caller, JOB_PREFIX, ttls=(None, 1))
    subject = asked["reference"]
    if not await caller.run_sql("INSERT INTO job (reference) VALUES (%s)", [subject]):
        return
    hold = await caller.call(subject, "reserve", **asked)
    if hold and chance() < 0.3:
        await caller.call(subject, "progress", id=hold["id"], total=caller.amount(0, 1))
    if chance() < 0.9:
        ending = ["done", caller.amount(0, 1.5)] if chance() < 0.6 else ["failed", None]
        query = "UPDATE job SET state = %s, cost = %s WHERE reference = %s AND state = 'running'"
        await caller.run_sql(query, [*ending, subject])
    if hold and chance() < 0.3:
        caller.unfinished.append((time.monotonic() + caller.random.uniform(1, 12), subject, hold["id"]))


async def forgotten_hold(caller):
    """With no lease and no policy, nothing may ever close it."""
    asked = new_hold(caller, "forgotten:", ttls=[None])
    await caller.call(asked["reference"], "reserve", **asked)


async def duplicate_delivery(caller):
    """Callers in every process take the same piece of work at the same moment."""
    subject = f"shared:{int(true_time() * 4)}"
    tenant = random.Random(subject).choice([*TENANTS, *[f"run:{subject}"] * 3])
    asked = {"tenant": tenant, "amount": "0.5", "ttl": 1, "also": []}
    if hold := await caller.call(subject, "reserve", reference=subject, **asked):
        await asyncio.sleep(0.25 - true_time() % 0.25)
        if caller.random.random() < 0.3:
            await caller.call(subject, "release", id=hold["id"])
        await caller.call(subject, "settle", id=hold["id"], actual=caller.random.choice(["0.25", "0.75"]))


async def operator(caller):
    """Goes for the oldest open holds, as the sweeper and the policy do."""
    prefix = caller.random.choice(["request:", JOB_PREFIX])
    with suppress(Unavailable):
        for hold in await resolved(caller.ledger.pending_holds(older_than=1, reference_prefix=prefix, limit=2)):
            await caller.call(hold.reference, caller.random.choice(["heartbeat", "release"]), id=hold.id)


async def treasurer(caller):
    """Keeps every budget near its limit. Records have no references, so each amount here is one of a kind."""
    tenant, chance = caller.random.choice(LIMITED + USERS + SEATS + PROJECTS + ACCOUNTS), caller.random.random
    if not (balance := await caller.call(tenant, "balance", tenant=tenant)):
        return
    # Negative grants can bring a cap down to 0, which admits nothing.
    room = balance["cap"] and balance["cap"] - balance["spent"] - balance["held"]
    change = caller.amount(10, 50, places=12) if room < 10 else -caller.amount(0.1, 1, places=12)
    planned = BUDGETS.get(tenant, {})
    if is_prepaid(tenant) or not balance["cap"] or chance() < 0.2:
        op, amount = "grant", change
    elif "cap" not in planned or chance() < 0.7:
        op, amount = "adjust", -change
    else:
        cap = max(balance["cap"] + change, abs(change))
        calendar = {"timezone": caller.random.choice(ZONES), "period": caller.random.choice(PERIODS)}
        calendar = calendar if chance() < 0.3 else {"period": balance["period"]}
        await caller.call(tenant, "set_budget", tenant=tenant, cap=cap, **calendar)
        return
    asked = {"tenant": tenant, "amount": amount, "reference": caller.reference("invoice:")}
    if op == "adjust" and chance() < 0.1:
        asked["also"] = [caller.random.choice(PROJECTS)]
    if planned.get("prepaid") and amount > 0:
        asked |= credit.some_terms(caller)
    for _ in range(1 + (chance() < 0.2)):
        await caller.call(limits.subject_of(amount), op, **asked)


async def open_budgets(caller):
    for tenant, settings in BUDGETS.items():
        await caller.call(tenant, "set_budget", tenant=tenant, **settings)
        if settings.get("prepaid"):
            amount = caller.amount(20, 40, places=12)
            await caller.call(limits.subject_of(amount), "grant", tenant=tenant, amount=amount, reference="opening")
    for prefix in DEFAULTS:
        await limits.set_default(caller, prefix)


async def evening_job(caller):
    """It charges all of a daily cap before midnight, and returns what `morning_after` needs."""
    asked = new_hold(caller, "evening:", ttls=[None]) | {"tenant": "overnight", "also": []}
    hold = await caller.call(asked["reference"], "reserve", **asked)
    await caller.call(asked["reference"], "progress", id=hold["id"], total=BUDGETS["overnight"]["cap"])
    return asked["reference"], hold["id"]


async def morning_after(caller, subject, id):
    """It cost less after all. That must not let anyone reserve more than the cap today."""
    await caller.call(subject, "settle", id=id, actual=1)
    asked = new_hold(caller, "morning:", ttls=[None]) | {"tenant": "overnight", "also": [], "amount": 11}
    await caller.call(asked["reference"], "reserve", **asked)


async def long_transaction(caller, seconds):
    holds = [new_hold(caller), new_hold(caller)]
    holds[1] |= {"tenant": holds[0]["tenant"], "also": holds[0]["also"], "amount": 0}
    await caller.transaction([(asked["reference"], "reserve", asked) for asked in holds], pause=seconds / 2)


async def quiet_request(caller, way):
    asked = new_hold(caller) | {"tenant": "quiet", "also": []}
    if hold := await caller.call(asked["reference"], "reserve", way, **asked):
        await caller.call(asked["reference"], "settle", way, id=hold["id"], actual=caller.amount(0.1, 1))


async def bulky_hold(caller):
    """Every answer about it repeats its metadata."""
    asked = new_hold(caller, "bulky:", ttls=[None]) | {"tenant": "bulky", "also": []}
    hold = await caller.call(asked["reference"], "reserve", metadata={"text": "x" * 4000}, **asked)
    return hold and hold["id"]


# Stories, with their weights.
ON_HTTP = {
    request: 60,
    late_report: 10,
    treasurer: 14,
    limits.change_default: 1,
    limits.change_mode: 2,
    limits.change_own_caps: 0.5,
    limits.delete_budget: 0.5,
    credit.subscribe: 1.5,
    duplicate_delivery: 1,
    forgotten_hold: 0.1,
}
ON_BLOCKS = {block: 9, callbacks: 5, model_call: 4}
ON_THE_LEDGER = ON_HTTP | ON_BLOCKS | {queued_task: 3, limits.sync: 0.5, operator: 0.2}
ON_A_CONNECTION = {request_in_sql: 2, request_in_procedures: 2, request_in_transactions: 2, late_report: 1}
ON_A_CONNECTION |= {
    limits.change_in_a_transaction: 1,
    limits.delete_idle_budgets: 0.5,
    credit.subscribe_in_transactions: 0.5,
}
IN_BULK = {bulk_request: 1}
ON_JOBS = {job: 1, late_report: 1}
