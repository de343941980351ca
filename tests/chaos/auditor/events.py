"""The events that are due and the refusals that were counted, against those that exist.

Warnings, low credit and observed refusals follow from the chain. Real refusals have no record there, and come from
the journals.
"""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from datetime import datetime
from decimal import Decimal
from math import inf
from operator import itemgetter

from chaos.auditor.findings import CLOCK_SLACK_SECONDS

_ASK_FOR_ROOM = ("reserve", "hold", "resize")
# An attempt that its client gave up on, and made again, may reach the server this long after the answer.
_STRAGGLER_SECONDS = 15


def _last_day(resets_at):
    """Names a period the same in every zone of the run."""
    return round(resets_at / 86400) if resets_at < inf else None


class Events:
    def __init__(self, connection, timelines, findings):
        self._connection, self._timelines, self._findings = connection, timelines, findings
        self._missing = Counter()  # warnings and low credit: how many are due, less how many exist
        self._warned, self._above_low = {}, set()
        # Each of these has the real ones under False, and the observed ones under True.
        self._due, self._least_counts = defaultdict(set), defaultdict(Counter)
        self._may_be_observed, self._most_observed = set(), Counter()
        self._refused = defaultdict(set)
        # For each prepaid budget: since when it had each cap, and how many grants it had been given by then.
        self._credit = defaultdict(list)
        self._unexplained = []  # events of real refusals, as (time, amount, data), for which no call is known yet

    def load(self):
        latest = {}
        with self._connection.cursor("events") as cursor:
            query = "SELECT extract(epoch FROM at)::float, type, tenant_id, data FROM every_event ORDER BY seq"
            for at, type, name, data in cursor.execute(query):
                self._findings.events[type] += 1
                cap, spent = Decimal(data.get("cap", "Infinity")), Decimal(data["spent"])
                if type == "budget.refused":
                    # A change of zone can take a budget to another period and back, so only the latest counts.
                    refusal = max(self._refusals_in(name, data, at, at))
                    kind = name, data["period"], data["observed"]
                    if latest.get(kind) == refusal:
                        self._findings.violate("events", f"{data} is the second refusal of its period")
                    latest[kind] = refusal
                    self._refused[data["observed"]].add(refusal)
                    if not data["observed"]:
                        self._unexplained.append((at, Decimal(data["requested"]), data))
                else:
                    level = Decimal(data["percent" if type == "budget.warning" else "warn_below"])
                    self._missing[type, name, data["period"], level, cap, spent] -= 1
        self._unexplained.sort(key=itemgetter(0))

    def _refusals_in(self, name, figures, start, end):
        resets_at = datetime.fromisoformat(figures["resets_at"]).timestamp() if figures.get("resets_at") else inf
        return self._refusals(name, figures["period"], resets_at, Decimal(figures["cap"]), start, end)

    def _refusals(self, name, period, resets_at, cap, start, end):
        """What a refusal's event is made once for. There can be several, since an expiry can bring a cap back."""
        history = self._credit[name]
        during = history[max(bisect_left(history, (start,)) - 1, 0) : bisect_right(history, (end, inf))]
        counts = {grants for _, then, grants in during if then == cap} or {0}
        return {(name, period, _last_day(resets_at), grants) for grants in counts}

    def see_change(self, budget, at):
        """Returns whether credit.low has come due."""
        name, settings = budget.name, budget.settings
        if not _makes_events(settings):
            return False
        caps, history = budget.caps(at), self._credit[name]
        if budget.credit:
            figures = budget.credit.cap, len(budget.credit.grants)
            if not history or history[-1][1:] != figures:
                history.append((at, *figures))
        for cap in caps:
            for percent in settings.warn_at if 0 < cap.amount < inf else ():
                self._warn(name, cap, percent)
        if settings.warn_below is not None:
            [credit] = caps
            if credit.amount - credit.spent >= settings.warn_below:
                self._above_low.add(name)
            elif name in self._above_low:
                self._above_low.remove(name)
                self._missing["credit.low", name, "lifetime", settings.warn_below, credit.amount, credit.spent] += 1
                return True
        return False

    def _warn(self, name, cap, percent):
        key, day = (name, cap.period, percent), _last_day(cap.resets_at)
        warned_in, earlier_cap = self._warned.get(key, ("never", None))
        is_reached = cap.spent * 100 >= cap.amount * percent
        if warned_in == day and cap.amount > earlier_cap and not is_reached:
            del self._warned[key]
        elif warned_in == day or is_reached:
            self._warned[key] = day, cap.amount
            if warned_in != day:
                self._missing["budget.warning", *key, cap.amount, cap.spent] += 1

    def see_observed(self, budget, at):
        """An observing budget has admitted a hold or a raise."""
        room, cap = budget.room(at), budget.caps(at)[0]
        refusal = max(self._refusals(budget.name, cap.period, cap.resets_at, cap.amount, at, at))
        if room < budget.just_expired(at):
            self._may_be_observed.add(refusal)
            self._most_observed[budget.name] += 1
        if room < 0:
            self._due[True].add(refusal)
            self._least_counts[True][budget.name] += 1
            self._findings.events["observed refusal"] += 1

    def see_call(self, call):
        if call.op not in _ASK_FOR_ROOM:
            return
        if call.outcome in ("over_budget", "blocked"):
            name = call.answer["tenant"]
            self._least_counts[False][name] += 1
            versions = self._timelines.budgets[name].during(call.asked_at, call.told_at)
            possible = [version.settings for version in versions if version.settings]
            mode = "blocked" if call.outcome == "blocked" else "enforce"
            if not (possible := [settings for settings in possible if settings.mode == mode]):
                self._findings.violate("answers", f"{name} refused, though its mode was not {mode}: {call}")
            elif all(map(_makes_events, possible)):
                during = call.asked_at - CLOCK_SLACK_SECONDS, call.told_at + CLOCK_SLACK_SECONDS
                if len(refusals := self._refusals_in(name, call.answer, *during)) == 1:
                    self._due[False] |= refusals
        # Whatever it was told, an attempt whose reply was lost may have been refused.
        if call.outcome != "rolled_back":
            first = bisect_left(self._unexplained, (call.asked_at - CLOCK_SLACK_SECONDS,))
            end = bisect_left(self._unexplained, (call.ended_by + _STRAGGLER_SECONDS,))
            self._unexplained[first:end] = [
                event for event in self._unexplained[first:end] if not _could_ask(call, *event[:2])
            ]

    def check(self):
        def violate(text):
            self._findings.violate("events", text)

        for event, missing in self._missing.items():
            if missing:
                violate(f"{event} is {'missing' if missing > 0 else 'not due, or made twice'}")
        for is_observed in (False, True):
            made, kind = self._refused[is_observed], "observed refusal" if is_observed else "refusal"
            for refusal in self._due[is_observed] - made:
                violate(f"the {kind} {refusal} has no event")
        for refusal in self._refused[True] - self._may_be_observed:
            violate(f"{refusal} has an event, though the budget had room for all that it observed")
        for *_, data in self._unexplained:
            violate(f"no call can have been refused with {data}")
        self._check_refusals_were_true(violate)
        self._check_counts(violate)

    def _check_refusals_were_true(self, violate):
        query = """SELECT extract(epoch FROM at)::float, tenant_id, data FROM every_event
                   WHERE type = 'budget.refused' AND data -> 'observed' = 'false'"""
        for at, name, data in self._connection.execute(query):
            possible = [version.settings for version in self._timelines.budgets[name].during(at, at)]
            had_room = data["mode"] != "blocked" and Decimal(data["requested"]) <= Decimal(data["available"])
            if had_room or not any(settings and _makes_events(settings) for settings in possible):
                violate(f"{data} was no refusal, or its budget asked for no events")

    def _check_counts(self, violate):
        query = "SELECT tenant_id, sum(refused), sum(observed) FROM every_refusal_count GROUP BY tenant_id"
        counts = {name: counted for name, *counted in self._connection.execute(query)}
        for name in self._timelines.budgets:
            refused, observed = counts.get(name, (0, 0))
            told, least, most = (
                self._least_counts[False][name],
                self._least_counts[True][name],
                self._most_observed[name],
            )
            if refused < told or not least <= observed <= most:
                violate(f"{name} counts {refused} refusals of {told}, and {observed} observed of {least} to {most}")


def _makes_events(settings):
    return bool(settings.warn_at) or settings.warn_below is not None


def _could_ask(call, at, amount):
    """A resize asks only for what its hold lacks."""
    return amount == call.figure or (call.op == "resize" and amount < call.figure and at <= call.ended_by)
