"""`budget sync | export`."""

import sys
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import typer

from holdkeeper.cli.budget.wording import differences, tell
from holdkeeper.cli.options import Json, Url, open_database
from holdkeeper.cli.output import print_json
from holdkeeper.errors import Conflict
from holdkeeper.limits_file import export as exporting
from holdkeeper.limits_file import sync as syncing
from holdkeeper.limits_file.reading import Limits, read_limits
from holdkeeper.values import printable

_SYNC_SECONDS = 120
_USUAL_MAX_DELETES = 10


def sync(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="TOML, as `budget export` writes it.")],
    apply: Annotated[bool, typer.Option("--apply", help="Make the changes, all or none.")] = False,
    prune: Annotated[
        bool, typer.Option("--prune", help="Also delete what an earlier sync made and the file lacks, unless blocked.")
    ] = False,
    max_deletes: Annotated[
        int | None,
        typer.Option(min=0, metavar="COUNT", help="The most that --prune may delete: 10, or 0 for an empty file."),
    ] = None,
    url: Url = None,
    as_json: Json = False,
) -> None:
    """Show how a file of budgets and defaults differs from the database. Fields that it lacks are left alone."""
    limits = read_limits(file)
    with open_database(url, timeout=_SYNC_SECONDS) as database:
        objection = None
        if prune or not apply:
            difference = syncing.sync(database, limits, prune=prune, apply=False)
            objection = _too_many_deletes(file, limits, difference, max_deletes)
        if apply:
            if objection:
                raise Conflict(f"Nothing was changed. {objection}")
            difference = syncing.sync(database, limits, prune=prune, apply=True)
    if as_json:
        changes = [{"action": _action(change)} | change for change in difference.changes]
        print_json({"applied": apply, "changes": changes, "kept": difference.kept, "replayed": difference.replayed})
    else:
        _print_difference(difference, apply)
    if objection:
        tell(objection, as_json)
    elif limits.is_empty:  # a failed export leaves an empty file, so "No differences" alone would mislead
        tell(f"{file} is empty: it has no budgets or defaults.", as_json)


def _too_many_deletes(file: Path, limits: Limits, difference: syncing.Difference, most: int | None) -> str | None:
    """A file that was cut short is often valid TOML. The only sign of it is a large number of deletions."""
    if most is None:
        most = 0 if limits.is_empty else _USUAL_MAX_DELETES
    count = sum(change["after"] is None for change in difference.changes)
    if count <= most:
        return None
    doubt = "is empty" if limits.is_empty else "may be cut short"
    return f"{file} {doubt}, and --prune would delete {count}; if you mean that, add --max-deletes {count}."


def _action(change: dict[str, Any]) -> str:
    return "delete" if change["after"] is None else "create" if change["before"] is None else "change"


def _print_difference(difference: syncing.Difference, is_applied: bool) -> None:
    for change in difference.changes:
        action = _action(change)
        print(printable(f"{action} {change['kind']} {change['name']!r}"))
        for field, old, new in differences(change["before"] or {}, change["after"] or {}):
            value = {"create": new, "delete": f"was {old}", "change": f"{old} -> {new}"}[action]
            remark = " (this lifts a block)" if (field, old) == ("mode", "blocked") else ""
            print(printable(f"    {field}: {value}{remark}"))
    for kept in difference.kept:
        print(printable(f"keep {kept['kind']} {kept['name']!r}, which the file lacks, since it is blocked"))

    counts = Counter(map(_action, difference.changes))
    create, change_count, delete = (counts[action] for action in ("create", "change", "delete"))
    if difference.replayed:
        print("Applied. The database's first reply was lost, so the changes are not listed.")
    elif not counts:
        print("No differences.")
    elif is_applied:
        print(f"Applied: {create} created, {change_count} changed, {delete} deleted.")
    else:
        print(f"{create} to create, {change_count} to change, {delete} to delete. Add --apply to do that.")


def export(url: Url = None) -> None:
    """Print the defaults and budgets as a file for `budget sync`."""
    with open_database(url) as database:
        for table in exporting.export(database):
            sys.stdout.write(table)
    sys.stdout.flush()
