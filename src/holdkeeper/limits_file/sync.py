"""Make the database's budgets and defaults match a limits file."""

import json
import time
from dataclasses import dataclass
from typing import Any

from holdkeeper.db import schema
from holdkeeper.db.connection import Database, retry_pause
from holdkeeper.db.results import Result, raise_refusal
from holdkeeper.errors import Unavailable
from holdkeeper.limits_file.blocked_names import BLOCKED_NAMES, settings_for_block
from holdkeeper.limits_file.reading import MODE_UNLESS_BLOCKED, Limits
from holdkeeper.reports.settings import Settings, in_force, list_defaults, longest_prefix
from holdkeeper.values import new_id


@dataclass(frozen=True, slots=True)
class Difference:
    """Each entry has a `kind`, "budget" or "default", and a `name`."""

    # With the fields set on it `before` and `after`; None where it does not exist.
    changes: list[dict[str, Any]]
    # The blocked ones, which --prune leaves alone.
    kept: list[dict[str, Any]]
    # True if an earlier attempt, whose reply was lost, made the changes. They are then not listed.
    replayed: bool


def sync(database: Database, limits: Limits, *, prune: bool, apply: bool) -> Difference:
    """All or nothing. Without `apply`, everything is checked and nothing is changed."""
    call = {"op": "sync", "prune": prune, "reference": new_id(), "actor": "operator"}
    call |= _settings_to_send(database, limits)
    deadline = time.monotonic() + database.timeout
    attempts, wait_for = 0, None
    while (answer := _send(database, call, apply, wait_for))["status"] == "busy":
        attempts, wait_for = attempts + 1, answer.get("message")
        if time.monotonic() > deadline:
            locked = f"the budget {wait_for!r}" if wait_for else "the settings"
            raise Unavailable(f"Another transaction keeps {locked} locked, so nothing was changed; try again.")
        time.sleep(retry_pause(attempts))
    raise_refusal(answer["status"], answer.get("message"))
    kept = [each for each in answer["kept"] if each["kind"] == "default" or each["name"] not in limits.budgets]
    return Difference(answer["changes"], kept, answer["status"] == "replayed")


def _send(database: Database, call: dict[str, Any], apply: bool, wait_for: str | None) -> Result:
    if apply:
        return database.submit("settings", json.dumps([call]), wait_for)[0]
    query = f"SELECT holdkeeper.try_sync(%s::json, {schema.VERSION}) AS answer"
    answer: Result = database.rows(query, [json.dumps(call)], needs="ledger")[0]["answer"]
    return answer


def _settings_to_send(database: Database, limits: Limits) -> dict[str, dict[str, Settings]]:
    stored_defaults = list_defaults(database)
    budgets = dict(limits.budgets)
    for row in database.rows(BLOCKED_NAMES):
        if budgets.get(name := row["tenant_id"]) == settings_for_block(name, limits.defaults):
            del budgets[name]  # it has that block already
    query = """SELECT tenant_id, stored.own, stored.follows, budget.settings
               FROM holdkeeper.budget stored,
                    LATERAL (SELECT settings FROM holdkeeper.budgets WHERE tenant = tenant_id OFFSET 0) budget
               WHERE tenant_id = ANY (%s)"""
    for row in database.rows(query, [list(budgets)]):
        settings = budgets[row["tenant_id"]]
        needless = _needless_fields(_as_modes(settings), row, limits.defaults, stored_defaults)
        if "mode" in needless:
            needless.add(MODE_UNLESS_BLOCKED)
        budgets[row["tenant_id"]] = {field: value for field, value in settings.items() if field not in needless}
    return {"budgets": budgets, "defaults": limits.defaults}


def _as_modes(settings: Settings) -> Settings:
    return {"mode" if field == MODE_UNLESS_BLOCKED else field: value for field, value in settings.items()}


def _needless_fields(
    settings: Settings, budget: dict[str, Any], defaults: dict[str, Settings], stored_defaults: dict[str, Settings]
) -> set[str]:
    """The fields of a budget's table that it has in force already, and that should not become its own.

    A budget that is older than the default that matches its name does not follow it, but on a new database it would.
    So an export states the fields in which the two differ. On the export's own database, they must show no change.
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
    stored = stored_defaults.get(follows, {})
    is_default_unchanged = follows in defaults and _as_modes(defaults[follows]).items() <= stored.items()
    return same if is_default_unchanged else set()
