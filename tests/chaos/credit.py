"""What a product that sells credit does while the callers work."""

import asyncio
from datetime import UTC, datetime, timedelta

from chaos.journal import true_time
from chaos.limits import subject_of
from chaos.plan import SUBSCRIBER_PREFIX

# An allowance renews at most daily, so each serves a run once, and new subscribers keep coming.
SUBSCRIBER_SECONDS, RENEWAL_AFTER_SECONDS = 5, 3
SCRIPTED_LAPSE_SECONDS = 2


def _joined_at():
    return int(true_time()) // SUBSCRIBER_SECONDS * SUBSCRIBER_SECONDS


def newest_subscriber():
    return f"{SUBSCRIBER_PREFIX}{_joined_at()}"


def some_terms(caller):
    choose = caller.random.choice
    return {"expires": choose([None, 0.5, 1, 2, 4, 8]), "priority": choose([None, None, 10, 90])}


async def _set_allowance(caller, tenant, about, renews_at, **terms):
    amount = caller.amount(about, about + 0.1, places=12)
    start = datetime.fromtimestamp(renews_at, UTC) - timedelta(days=1)
    asked = {"tenant": tenant, "amount": amount, "every": "day", "start": start}
    await caller.call(subject_of(amount), "set_allowance", **asked, **terms)


async def _grant(caller, tenant, about, way="plain", **terms):
    """Returns what `end_grant` needs, if it was done."""
    amount, named = caller.amount(about, about + 0.1, places=12), {"tenant": tenant, "reference": caller.reference("")}
    is_done = await caller.call(subject_of(amount), "grant", way, amount=amount, **named, **terms)
    return is_done and {"subject": subject_of(amount), **named}


async def subscribe(caller, way="plain"):
    """The first call for a subscriber begins its plan. The others change it, from the next renewal."""
    choose, joined_at = caller.random.choice, _joined_at()
    tenant, terms = f"{SUBSCRIBER_PREFIX}{joined_at}", {"rollover": choose([0, 3, 50]), "priority": choose([None, 10])}
    await _set_allowance(caller, tenant, choose([10, 40]), joined_at + RENEWAL_AFTER_SECONDS, **terms)
    if (pack := await _grant(caller, tenant, 3, way, **some_terms(caller))) and caller.random.random() < 0.4:
        await caller.call(op="end_grant", way=way, **pack)


async def subscribe_in_transactions(caller):
    await subscribe(caller, "using")


async def _reserve(caller, tenant, amount):
    reference = caller.reference("scripted:")
    hold = await caller.call(reference, "reserve", tenant=tenant, amount=amount, ttl=None, reference=reference, also=[])
    return hold and {"subject": reference, "id": hold["id"]}


async def before_a_lapse(caller):
    """With `after_a_lapse`, one of each thing that a run must have seen, on names that no other caller has."""
    trial, plan, idle = (caller.reference("scripted:") for _ in range(3))
    for tenant in (trial, plan, idle):
        await caller.call(tenant, "set_budget", tenant=tenant, prepaid=True, warn_below=5)
    await _grant(caller, idle, 10, expires=SCRIPTED_LAPSE_SECONDS)  # and never again, so only a daemon can warn
    await _grant(caller, trial, 10, expires=SCRIPTED_LAPSE_SECONDS)
    hold, lapses_at = await _reserve(caller, trial, 6), true_time() + SCRIPTED_LAPSE_SECONDS
    await _set_allowance(caller, plan, 10, lapses_at, rollover=3)
    await _reserve(caller, plan, 8)
    return trial, hold, lapses_at


async def after_a_lapse(caller, trial, hold, lapses_at):
    await asyncio.sleep(lapses_at - true_time())
    await _reserve(caller, trial, 2)  # only expired credit would cover it
    if hold:
        await caller.call(op="settle", actual=2, **hold)
        await _reserve(caller, trial, 2)  # only what that hold kept would cover it
        await caller.call(op="refund", amount=None, reference=caller.reference("refund:"), **hold)
    if pack := await _grant(caller, trial, 10):
        await caller.call(op="end_grant", **pack)
