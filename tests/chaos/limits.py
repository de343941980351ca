"""What a company's operators do to its limits while the callers work."""

from decimal import Decimal

from chaos.journal import true_time
from chaos.plan import DEFAULTS, IDLE_PREFIX, PROJECTS, SEATS, SUBSCRIBER_PREFIX, SYNCED_PREFIX, USERS, ZONES

DELETE_IDLE = "SELECT holdkeeper.delete_idle_budgets()"


def subject_of(amount):
    return f"{Decimal(amount).normalize():f}"


def some_run(caller):
    """Each second, all processes begin on one new name. Some return to an old one just as it becomes idle."""
    return f"{IDLE_PREFIX}{int(true_time()) - caller.random.choice([0] * 9 + [4])}"


def _caps(caller, periods):
    return {period: caller.amount(3, 20, places=12) for period in periods}


def _default(caller, prefix):
    planned = DEFAULTS[prefix]
    if "caps" in planned:
        return planned | {"caps": _caps(caller, planned["caps"])}
    return planned if prefix == SUBSCRIBER_PREFIX else planned | {"warn_below": caller.amount(8, 15)}


async def set_default(caller, prefix, way="plain", **more):
    await caller.call(prefix, "set_default", way, prefix=prefix, **_default(caller, prefix), **more)


async def change_default(caller, way="plain"):
    prefix, chance = caller.random.choice(list(DEFAULTS)), caller.random.random
    if prefix in ("user:1", SYNCED_PREFIX) and chance() < 0.4:
        await caller.call(prefix, "delete_default", way, prefix=prefix)
    elif prefix == "user:" and chance() < 0.3:
        await set_default(caller, prefix, way, timezone=caller.random.choice(ZONES))
    else:
        await set_default(caller, prefix, way)


async def change_mode(caller, way="plain"):
    tenant = caller.random.choice(["company", *USERS, *SEATS, *PROJECTS])
    mode = caller.random.choice([None, None, "enforce", "enforce", "observe", "observe", "blocked"])
    await caller.call(tenant, "set_budget", way, tenant=tenant, **({"mode": mode} if mode else {"unset": ["mode"]}))


async def change_own_caps(caller, way="plain"):
    tenant = caller.random.choice(USERS + SEATS)
    settings = caller.random.choice([{"caps": _caps(caller, ["day", "week"])}, {"unset": ["caps"]}])
    await caller.call(tenant, "set_budget", way, tenant=tenant, **settings)


async def delete_budget(caller, way="plain"):
    tenant = caller.random.choice([*USERS, *SEATS, *PROJECTS, some_run(caller)])
    await caller.call(tenant, "delete_budget", way, tenant=tenant)


async def change_in_a_transaction(caller):
    await caller.random.choice([change_default, change_mode, change_own_caps, delete_budget])(caller, "using")


async def delete_idle_budgets(caller):
    """As a daemon does, but often enough to meet a first use."""
    await caller.run_sql(DELETE_IDLE)


async def sync(caller):
    """The file never names a mode."""
    budgets = {name: {"caps": _caps(caller, ["month"])} for name in SEATS if caller.random.random() < 0.5}
    defaults = {SYNCED_PREFIX: _default(caller, SYNCED_PREFIX)} if caller.random.random() < 0.8 else {}
    lacks = {"budgets": sorted(set(SEATS) - set(budgets)), "defaults": [] if defaults else [SYNCED_PREFIX]}
    await caller.sync(budgets, defaults, lacks)


async def every_kind_of_change(caller):
    """One of each thing that a run must have seen, on names that no other caller has."""
    prefix = caller.reference("scripted:") + ":"
    user, account = f"{prefix}user", f"{prefix}account"

    async def reserve(amount, tenant=user):
        reference = caller.reference("scripted:")
        hold = await caller.call(
            reference, "reserve", tenant=tenant, amount=amount, ttl=None, reference=reference, also=[]
        )
        return hold and {"subject": reference, "id": hold["id"]}

    async def move(op, tenant, about):
        amount = caller.amount(about, about + 0.1, places=12)
        await caller.call(subject_of(amount), op, tenant=tenant, amount=amount, reference=caller.reference("scripted:"))

    async def change(op, **arguments):
        await caller.call(prefix, op, **arguments)

    await change("set_default", prefix=prefix, caps={"month": 5, "lifetime": 50}, warn_at=[50])
    hold = await reserve(1)
    await move("adjust", user, 3)
    await move("grant", user, 1)
    await reserve(100)
    await change("set_default", prefix=prefix, caps={"month": 9, "lifetime": 50})
    await reserve(1)
    for mode, amount in [("blocked", 0), ("observe", 100)]:
        await change("set_budget", tenant=user, mode=mode)
        await reserve(amount)
    await change("delete_budget", tenant=user)
    if hold:
        await caller.call(op="settle", actual=1, **hold)
    await move("adjust", user, 1)
    await change("delete_default", prefix=prefix)
    await reserve(1)
    await change("set_default", prefix=prefix, caps={"month": 7})
    await change("set_budget", tenant=user, unset=["mode"])  # changes nothing, so it leaves no record
    await change("delete_default", prefix=prefix)

    await change("set_budget", tenant=account, prepaid=True, warn_below=5)
    await move("grant", account, 6)
    await move("adjust", account, 2)
    await move("adjust", f"{IDLE_PREFIX}{prefix}", 1)  # and never again
    await sync(caller)
