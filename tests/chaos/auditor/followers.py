"""Each budget's recorded settings: its own are those that were asked for, and the rest are its default's."""

from math import inf

from chaos.auditor.actors import check_actor
from chaos.auditor.findings import CLOCK_SLACK_SECONDS
from chaos.auditor.settings import Settings, Version
from chaos.plan import IDLE_PREFIX, IDLE_SECONDS

_UNSET = "unset"


class Followers:
    def __init__(self, timelines, findings):
        self._defaults, self._findings = timelines.defaults, findings
        self._outdated = {}  # by hold: when a change of a default that it was not under was acknowledged

    def set(self, budget, at, record):
        recorded, before, seen = record["budget"], budget.settings, self._findings.events
        settings, prefix = Settings.recorded(recorded), recorded.get("default")
        own = self._checked_own(budget, at, recorded, settings)
        self._check_actor(budget, at, record)
        seen["first use under a default"] += prefix is not None and not before and not own
        if before:
            seen["follower taking on a change"] += record["actor"] == "default"
            seen["change of zone or period"] += bool(budget.spent_by_day) and _calendar(before) != _calendar(settings)
        else:
            seen["budget made again with its spend"] += bool(budget.spent_by_day)
        budget.follows, budget.own, budget.zone = prefix, own, settings.timezone
        budget.timeline.versions.append(Version(at, settings))
        if prefix is not None and not (budget.name.startswith(prefix) and self.changes_missed(budget) is not None):
            self._violate(budget, f"{recorded} is no mix of its own settings and those that its default has had")

    def _checked_own(self, budget, at, recorded, settings):
        """The fields that are set on it. Each is as it was, or as a call asked."""
        is_follower, was_alone = "default" in recorded, bool(budget.settings) and budget.follows is None
        own = {name: value for name, value in settings._asdict().items() if not is_follower or name in recorded["own"]}
        # Only a follower's record tells a built-in value from the same one set by hand.
        unset = Settings._field_defaults if was_alone or not is_follower else {}
        requests = [request for request in budget.timeline.requests_at(at) if request.fields is not None]
        for name in Settings._fields:
            old, new = (fields.get(name, unset.get(name, _UNSET)) for fields in (budget.own, own))
            asked = [request.fields[name] for request in requests if name in request.fields]
            asked += [unset.get(name, _UNSET) for request in requests if name in request.unset]
            if new != old and new not in asked:
                self._violate(budget, f"nobody asked that its own {name} go from {old} to {new}")
        return own if is_follower else {name: value for name, value in own.items() if value != unset[name]}

    def _check_actor(self, budget, at, record):
        if record["actor"] in ("default", "daemon"):
            return
        if not (requests := budget.timeline.requests_at(at)):
            self._violate(budget, f"{record['actor']} is on record as changing it, and nobody asked for that")
        check_actor(self._findings, budget.name, record, requests)

    def delete(self, budget, at, record):
        self._check_actor(budget, at, record)
        if budget.settings:  # otherwise it drops only what was kept for it while it was unknown
            self._findings.events[self._checked_cause(budget, at, record["actor"])] += 1
        kept = budget.own if record["actor"] == "default" else None
        budget.follows, budget.own = None, kept or {}
        budget.timeline.versions.append(Version(at, None, kept=kept))

    def _checked_cause(self, budget, at, actor):
        if actor == "default":
            if "caps" in budget.own or all(version.settings for version in self.changes_missed(budget) or ()):
                self._violate(budget, "it was deleted with its default, which exists or was not all that it had")
            return "follower left with no default"
        if actor == "daemon":
            idle_seconds = at - budget.used_at
            if budget.follows != IDLE_PREFIX or budget.own or idle_seconds < IDLE_SECONDS - CLOCK_SLACK_SECONDS:
                self._violate(budget, f"it was deleted as idle, {idle_seconds:.3f} s after use, with {budget.own}")
            return "deletion when idle"
        deletions = [request for request in budget.timeline.requests_at(at) if request.fields is None]
        if all(request.is_prune and budget.own.get("mode") == "blocked" for request in deletions):
            self._violate(budget, "it was deleted unasked, or pruned while it was blocked")
        return "deletion by hand"

    def see_reserve(self, budget, at, hold_id):
        acknowledged_at = min((version.acknowledged_at for version in self.changes_missed(budget) or ()), default=inf)
        if acknowledged_at < at:
            self._outdated[hold_id] = acknowledged_at, budget.name

    def check_hold(self, case):
        for row in case.rows:
            acknowledged_at, name = self._outdated.get(row["id"], (inf, None))
            if all(acknowledged_at < call.asked_at for call in case.possible("reserve", "hold")) and name:
                case.violate("settings", f"it was asked for after the default of {name} changed, and is not under that")

    def changes_missed(self, budget):
        """Its default's versions since the last that its settings agree with. None if they agree with none."""
        if budget.follows is None:
            return []
        versions = self._defaults[budget.follows].versions
        for place in reversed(range(len(versions))):
            # One with caps of its own outlives its default, and goes on naming it.
            if (versions[place].settings or Settings())._replace(**budget.own) == budget.settings:
                return versions[place + 1 :]
        return None

    def _violate(self, budget, text):
        self._findings.violate("settings", f"{budget.name}: {text}")


def _calendar(settings):
    return settings.timezone, [period for period, _ in settings.caps]
