"""`prune`."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from holdkeeper.cli.options import Json, Url, open_database
from holdkeeper.cli.output import cell, print_json, print_table, progress_bar, say
from holdkeeper.errors import InvalidInput
from holdkeeper.prune import run
from holdkeeper.prune.folder import require_own
from holdkeeper.prune.plan import Outcome, Plan, require_owner, to_keep_seconds
from holdkeeper.values import parse_duration

_TABLES = {
    "audit": "audit records",
    "hold": "closed holds",
    "charge": "charges",
    "event": "events",
    "receipt": "receipts",
    "budget": "deleted budgets, with all their rows",
}
_KEEPERS = {
    "hold": "a hold or a charge that is kept, so none of its rows is erased",
    "receipt": "the receipt of another budget's adjustment",
    "settings": "the settings that another budget had at its last call",
}


def prune(
    keep: Annotated[str, typer.Option(metavar="DURATION", help="How much to keep, such as 90d. At least 35d.")],
    archive: Annotated[str | None, typer.Option(metavar="DIR", help="Write what goes to this folder first.")] = None,
    no_archive: Annotated[bool, typer.Option("--no-archive", help="Keep no copy of what goes.")] = False,
    apply: Annotated[bool, typer.Option("--apply", help="Do it. Without this, it only says what would go.")] = False,
    url: Url = None,
    as_json: Json = False,
) -> None:
    """Archive and delete old history, as the owner. No balance changes. It can be stopped and run again."""
    keep_seconds = to_keep_seconds(parse_duration(keep, "--keep"))
    if (archive is not None) == no_archive or archive == "":  # as an unset shell variable gives
        raise InvalidInput("Give either --archive DIR, or --no-archive to keep no copy of what goes.")
    folder = Path(archive) if archive else None
    with open_database(url) as database, progress_bar() as bar:

        def watch(steps: Iterable[Any], count: int | None, title: str) -> Iterator[Any]:
            task = bar.add_task(title, total=count)
            yield from bar.track(steps, count, task_id=task)
            bar.remove_task(task)

        if apply:
            require_owner(database)
            outcome = run.prune(database, keep_seconds, folder, watch)
        else:
            if folder:
                require_own(database, folder)
            outcome = Plan(database, keep_seconds).preview(watch)
    if as_json:
        print_json({"applied": apply} | {name: getattr(outcome, name) for name in Outcome.__dataclass_fields__})
    else:
        _print(outcome, apply, folder)


def _print(outcome: Outcome, is_applied: bool, folder: Path | None) -> None:
    before = cell(outcome.before)
    if not outcome.rows:
        say(f"Nothing from before {before} can be pruned.")
    else:
        say(f"{'Pruned' if is_applied else 'Would prune'}, from before {before}:")
        counted = [{"count": outcome.rows[table], "what": what} for table, what in _TABLES.items()]
        print_table([row for row in counted if row["count"]], "count", "what")
        if not is_applied:
            say(f"They would first be archived in {folder}." if folder else "No copy would be kept.")
            say("Nothing was changed; add --apply to do it.")
        elif folder:
            say(f"New archives in {folder}: {outcome.archives}.", "green")
    if outcome.records_owed:
        say(
            f"Older records that stay until the relay has delivered them: {outcome.records_owed}. "
            "If you want no relay, start a daemon with HOLDKEEPER_AUDIT_RELAY=off.",
            "yellow",
        )
    if outcome.referring_tables:
        say(f"Holds stay for as long as a row of {' or '.join(outcome.referring_tables)} refers to them.", "yellow")
    for name, keepers in outcome.named_in.items():
        say(f"The name of the deleted budget {name!r} stays in {' and '.join(map(_KEEPERS.__getitem__, keepers))}.")
    if more := outcome.names_left - len(outcome.named_in):
        say(f"So do the names of {more} more.")
