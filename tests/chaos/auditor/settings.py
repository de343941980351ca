"""The settings of budgets and defaults over time, against the calls that changed them.

Such calls are about one in a hundred, so they are kept in memory.
"""

from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from decimal import Decimal
from math import inf
from operator import attrgetter
from typing import NamedTuple

from chaos.auditor.actors import check_actor
from chaos.auditor.findings import CLOCK_SLACK_SECONDS

OPS = ("set_budget", "delete_budget", "set_default", "delete_default", "sync")
_LONGEST_CALL_SECONDS = 120
_asked_at, _at = attrgetter("asked_at"), attrgetter("at")


class Settings(NamedTuple):
    caps: tuple = ()  # of (period, amount)
    timezone: str = "UTC"
    prepaid: bool = False
    also: tuple = ()
    mode: str = "enforce"
    warn_at: tuple = ()
    warn_below: Decimal | None = None

    @classmethod
    def recorded(cls, budget):
        cap = {} if budget["prepaid"] or "caps" in budget else {"cap": budget.get("cap_usd")}
        return cls(**_fields(budget | cap))


def _fields(given):
    """The settings that a call or a record names, in one form."""
    fields = {name: given[name] for name in ("timezone", "prepaid", "mode") if name in given}
    if caps := {given.get("period", "month"): given["cap"]} if "cap" in given else given.get("caps"):
        fields["caps"] = tuple(
            (period, Decimal("Infinity" if cap is None else cap)) for period, cap in sorted(caps.items())
        )
    if "also" in given:
        fields["also"] = tuple(sorted(given["also"]))
    if "warn_at" in given:
        fields["warn_at"] = tuple(sorted(map(Decimal, given["warn_at"])))
    if "warn_below" in given:
        fields["warn_below"] = Decimal(given["warn_below"])
    return fields


class Request(NamedTuple):
    """What one call asked of one budget or default."""

    asked_at: float
    ended_by: float
    is_done: bool
    fields: dict | None  # None asks for its deletion
    unset: tuple
    is_prune: bool
    actor: str
    is_in_transaction: bool


class Version(NamedTuple):
    at: float
    settings: Settings | None  # None while it is deleted
    acknowledged_at: float = inf
    kept: dict | None = None  # the own fields of a follower that has lost its default

    def meets(self, fields):
        """A follower is back as soon as its default is, and has no record of that until a call changes or uses it."""
        if fields is None:
            return self.settings is None
        present = self.settings._asdict() if self.settings else self.kept
        return present is not None and fields.items() <= present.items()


class Timeline:
    """One budget or default."""

    def __init__(self):
        self.requests, self.versions = [], [Version(-inf, None)]

    @property
    def settings(self):
        return self.versions[-1].settings

    def requests_at(self, at):
        """Those that could have been carried out at that time."""
        first = bisect_left(self.requests, at - _LONGEST_CALL_SECONDS, key=_asked_at)
        end = bisect_right(self.requests, at + CLOCK_SLACK_SECONDS, key=_asked_at)
        return [request for request in self.requests[first:end] if at <= request.ended_by + CLOCK_SLACK_SECONDS]

    def during(self, start, end):
        """The versions that were in force at some time between the two."""
        first = bisect_left(self.versions, start - CLOCK_SLACK_SECONDS, key=_at) - 1
        return self.versions[first : bisect_right(self.versions, end + CLOCK_SLACK_SECONDS, key=_at)]

    def surely_existed(self, start, end):
        versions = self.during(start, end)
        return versions[0].acknowledged_at < start and all(version.settings for version in versions)


class Timelines:
    def __init__(self, findings):
        self.budgets, self.defaults = defaultdict(Timeline), defaultdict(Timeline)
        self._findings = findings

    def add_call(self, call):
        def add(timeline, given, is_done=call.is_done):
            fields, unset = (None, ()) if given is None else (_fields(given), given.get("unset", ()))
            is_prune = call.op == "sync" and given is None
            request = Request(
                call.asked_at, call.ended_by, is_done, fields, unset, is_prune, call.actor, call.way == "using"
            )
            insort(timeline.requests, request, key=_asked_at)

        asked = call.arguments
        if call.op == "sync":
            for kind in ("budgets", "defaults"):
                for name, given in asked[kind].items():
                    add(getattr(self, kind)[name], given)
                for name in asked["lacks"][kind]:
                    add(getattr(self, kind)[name], None, is_done=False)  # it may be blocked, or not a sync's to prune
            self._findings.events["sync"] += call.is_done
            return
        timeline = self.budgets[asked["tenant"]] if "tenant" in asked else self.defaults[asked["prefix"]]
        if call.op.startswith("set_"):
            add(timeline, asked)
        else:
            add(timeline, None, is_done=call.is_done and call.answer["existed"])

    def change_default(self, record, at, settings):
        prefix = record["prefix"]
        timeline = self.defaults[prefix]
        before = timeline.settings or Settings()
        causes = [
            request
            for request in timeline.requests_at(at)
            if settings == (None if request.fields is None else before._replace(**request.fields))
        ]
        if not causes:
            self._findings.violate("settings", f"nobody asked that the default {prefix} become {settings}")
        check_actor(self._findings, prefix, record, causes)
        acknowledged_at = max((cause.ended_by if cause.is_done else inf for cause in causes), default=inf)
        timeline.versions.append(Version(at, settings, acknowledged_at))

    def check_that_requests_took_effect(self):
        for name, timeline in [*self.budgets.items(), *self.defaults.items()]:
            for request in timeline.requests:
                # A change in an open transaction has its record's time already, but others still see what it replaces.
                uncommitted = [other for other in timeline.requests_at(request.asked_at) if other.is_in_transaction]
                versions = timeline.during(min(map(_asked_at, [request, *uncommitted])), request.ended_by)
                if request.is_done and not any(version.meets(request.fields) for version in versions):
                    self._findings.violate("on disk", f"{name}: {request} was acknowledged, and never took effect")

    def surely_had_default(self, name, start, end):
        return any(
            name.startswith(prefix) and each.surely_existed(start, end) for prefix, each in self.defaults.items()
        )

    def check_is_unknown(self, name, call):
        if self.surely_had_default(name, call.asked_at, call.ended_by):
            self._findings.violate("settings", f"{name} was unknown, though it had a default: {call}")
