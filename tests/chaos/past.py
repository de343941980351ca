"""Old history for pruning to work on: real, journalled calls on the run's own budgets, with the clock set back."""

from concurrent.futures import ThreadPoolExecutor

from support import sql

from chaos import limits, stories
from chaos.plan import DAY_SECONDS, LEAST_KEPT_DAYS, MIDNIGHT
from chaos.pruner import STEP_ROWS

CALLERS, REQUESTS_EACH = 3, 8  # on each day
WORK_BEGINS_SECONDS = 3600  # after midnight
LAST_OLD_DAYS_AGO = LEAST_KEPT_DAYS + 2
FEWEST_STEPS = 8  # of a prune, so that a fault has the time to land in it


class Past:
    """Each prune is told to take only the oldest day or two that are left, so there is work for the next."""

    def __init__(self, cluster, days):
        """It opens the budgets on the first of those days. One more day is just too recent to be pruned."""
        self._cluster = cluster
        self._holds = {}  # by the start of their day
        self._day_to_prune = 0
        for days_ago in [*range(LAST_OLD_DAYS_AGO + days - 1, LAST_OLD_DAYS_AGO - 1, -1), LEAST_KEPT_DAYS - 1]:
            cluster.move_clock(seconds_to_midnight=days_ago * DAY_SECONDS - WORK_BEGINS_SECONDS)
            if not self._holds:
                cluster.play(stories.open_budgets)
                cluster.play(_first_adjustment)
            cluster.sweep()
            with ThreadPoolExecutor() as threads:
                for shift in [threads.submit(cluster.play, _shift) for _ in range(CALLERS)]:
                    shift.result()
            cluster.play(_customer_who_leaves)
            self._holds[MIDNIGHT - days_ago * DAY_SECONDS] = cluster.play(_loose_ends)
        cluster.move_clock(seconds_to_midnight=3600)
        cluster.sweep()

    def next_cut(self):
        """The time before which to prune. It is after midnight, since some records bear their day's last moment."""
        query = "SELECT ts_ns / 1000000000 FROM holdkeeper.audit ORDER BY seq OFFSET %s LIMIT 1"
        [(at,)] = sql(self._cluster.url, query, FEWEST_STEPS * STEP_ROWS)
        last_old_day = MIDNIGHT - LAST_OLD_DAYS_AGO * DAY_SECONDS
        self._day_to_prune = min(max(self._day_to_prune, at // DAY_SECONDS * DAY_SECONDS), last_old_day)
        return self._day_to_prune + DAY_SECONDS + WORK_BEGINS_SECONDS / 2

    async def revisit(self, caller):
        """Late settles and refunds on the day that is being pruned. Some of those holds have gone already."""
        for subject, id in caller.random.sample(self._holds[self._day_to_prune], 3):
            if not await caller.call(subject, "settle", id=id, actual=caller.amount(0.1, 1)):
                await caller.call(subject, "refund", id=id, amount=None, reference=caller.reference("refund:"))
        await _first_adjustment(caller)


async def _first_adjustment(caller):
    """It is sent again long after its charge has been pruned, and must not count twice."""
    await caller.call("1.5", "adjust", tenant="quiet", amount="1.5", reference="first")


async def _shift(caller):
    await caller.random.choice([limits.change_mode, limits.change_own_caps])(caller)
    await limits.set_default(caller, caller.random.choice(["user:", "project:", "account:"]))
    await stories.some_requests(caller, REQUESTS_EACH)


async def _loose_ends(caller):
    """Returns holds that are open, released or settled."""
    holds = []
    while len(holds) < 9:
        asked = stories.new_hold(caller, "old:", ttls=[None]) | {"amount": caller.amount(0.01, 0.1)}
        subject = asked["reference"]
        if hold := await caller.call(subject, "reserve", **asked):
            holds.append((subject, hold["id"]))
            if len(holds) % 2:
                await caller.call(subject, "settle", id=hold["id"], actual=caller.amount(0.1, 1))
            elif len(holds) % 4:
                await caller.call(subject, "release", id=hold["id"])
    return holds


async def _customer_who_leaves(caller):
    """It uses up its credit and is deleted, so pruning erases it. Its spend must stay in the other budget's."""
    tenant, subject, credit = caller.reference("leaver:"), caller.reference("old:"), caller.amount(1, 2, places=12)
    await caller.call(tenant, "set_budget", tenant=tenant, prepaid=True, warn_below=1)
    await caller.call(limits.subject_of(credit), "grant", tenant=tenant, amount=credit, reference=subject)
    hold = await caller.call(subject, "reserve", tenant=tenant, amount=1, ttl=None, reference=subject, also=["quiet"])
    await caller.call(subject, "settle", id=hold["id"], actual=credit)
    await caller.call(tenant, "delete_budget", tenant=tenant)
