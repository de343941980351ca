"""Make the database's budgets and defaults match a limits file."""

import json
import time
from dataclasses import dataclass
from typing import Any

from holdkeeper.db.connection import Database, retry_pause
from holdkeeper.db.results import raise_refusal
from holdkeeper.errors import Unavailable
from holdkeeper.limits_file.reading import MODE_UNLESS_BLOCKED, Limits
from holdkeeper.reports.settings import Settings, in_force, list_defaults, longest_prefix
from holdkeeper.values import new_id


@dataclass(frozen=True, slots=True)
class Difference:
    """Each entry has a `kind`, "budget" or "default", and a `name`."""

    # With the fields set on it `before` and `after`; None where it does not exist.
    changes: list[dict[str, Any]]
    # The blocked ones, which pruning leaves alone.
    kept: list[dict[str, Any]]
    # An attempt whose reply was lost made the changes, so they are not listed.
    replayed: bool


def sync(database: Database, limits: Limits, *, prune: bool, apply: bool) -> Difference:
    """All or nothing. Without `apply`, everything is checked and nothing is changed."""
    call = {"op": "sync", "prune": prune, "dry_run": not apply, "reference": new_id(), "actor": "operator"}
    calls = json.dumps([call | _settings_to_send(database, limits)])
    deadline = time.monotonic() + database.timeout
    attempts, wait_for = 0, None
    while (answer := database.submit("settings", calls, wait_for)[0])["status"] == "busy":
        attempts, wait_for = attempts + 1, answer.get("message")
        if time.monotonic() > deadline:
            locked = f"the budget {wait_for!r}" if wait_for else "the settings"
            raise Unavailable(f"Another transaction keeps {locked} locked, so nothing was changed; try again.")
        time.sleep(retry_pause(attempts))
    message = (answer.get("message") or "").replace("(none for unlimited)", '("unlimited" for none)')
    raise_refusal(answer["status"], message)
    return Difference(answer.get("changes") or [], answer.get("kept") or [], answer["status"] == "replayed")


def _settings_to_send(database: Database, limits: Limits) -> dict[str, dict[str, Settings]]:
    stored_defaults = list_defaults(database)
    defaults = {
        prefix: _with_mode(settings, stored_defaults.get(prefix, {})) for prefix, settings in limits.defaults.items()
    }
    # From the table, which also has the block of a follower whose default is gone.
    rows = database.rows(
        """SELECT tenant_id, stored.own, stored.follows, budget.settings
           FROM holdkeeper.budget stored
           LEFT JOIN LATERAL (SELECT settings FROM holdkeeper.budgets WHERE tenant = tenant_id OFFSET 0) budget
                ON true
           WHERE tenant_id = ANY (%s)""",
        [list(limits.budgets)],
    )
    stored = {row["tenant_id"]: row for row in rows}
    budgets = {}
    for name, settings in limits.budgets.items():
        row = stored.get(name)
        budgets[name] = _with_mode(settings, row["own"] if row else {})
        if row and row["settings"]:
            needless = _needless_fields(budgets[name], row, defaults, stored_defaults)
            budgets[name] = {field: value for field, value in budgets[name].items() if field not in needless}
    return {"budgets": budgets, "defaults": defaults}


def _with_mode(settings: Settings, stored: Settings) -> Settings:
    """A mode that is set already is not sent, so it cannot undo a block that is made meanwhile either."""
    settings = dict(settings)
    mode = settings.pop(MODE_UNLESS_BLOCKED, None)
    return settings if mode is None or stored.get("mode") in (mode, "blocked") else settings | {"mode": mode}


def _needless_fields(
    settings: Settings, budget: dict[str, Any], defaults: dict[str, Settings], stored_defaults: dict[str, Settings]
) -> set[str]:
    """A budget that is older than the default that matches its name does not follow it, but on a new database it would.

    So an export spells out where the two differ. Here, those fields are in force already, and are no change.
    """
    follows = budget["follows"] if budget["follows"] in defaults or budget["follows"] in stored_defaults else None
    has = in_force(budget)
    same = {
        field for field in has if field in settings and field not in budget["own"] and settings[field] == has[field]
    }
    if follows == longest_prefix(defaults, budget["tenant_id"]) or "unset" in settings:
        return same & {"prepaid"}  # which never changes
    if follows is None:
        return same
    is_default_unchanged = follows in defaults and defaults[follows].items() <= stored_defaults.get(follows, {}).items()
    return same if is_default_unchanged else set()
