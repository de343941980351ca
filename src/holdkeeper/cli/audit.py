"""`audit export | verify | head`."""

import sys
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from rich.progress import Progress

from holdkeeper.audit.archive import verify_with_archives
from holdkeeper.audit.chain import current_head, despite_pruning, last_cut, read_chain
from holdkeeper.audit.export import read_export, write_export
from holdkeeper.audit.record import Head, Record
from holdkeeper.audit.verify import Verification
from holdkeeper.audit.verify import verify as verify_records
from holdkeeper.cli.options import Json, Url, command_group, open_database
from holdkeeper.cli.output import print_json, progress_bar, say
from holdkeeper.db.connection import Database
from holdkeeper.errors import InvalidInput
from holdkeeper.values import trim

app = command_group("Export and verify the hash chain.")


@app.command()
def export(url: Url = None, as_json: Annotated[bool, typer.Option("--json", hidden=True)] = True) -> None:
    """Write all of the chain that is not pruned to stdout, one JSON record on each line."""
    with open_database(url) as database, progress_bar(hidden=sys.stdout.isatty()) as bar:
        write_export(_tracked(database, bar, "Exporting"), sys.stdout)


@app.command()
def verify(
    file: Annotated[Path | None, typer.Option(metavar="EXPORT", help="Verify this file; needs no database.")] = None,
    head: Annotated[str | None, typer.Option(metavar="SEQ:HASH", help="A head that was kept elsewhere.")] = None,
    archive: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Also verify the archives of `prune`, back to seq 1.")
    ] = None,
    url: Url = None,
    as_json: Json = False,
) -> None:
    """Check every record's hash and link. Exits 1 at a break, naming the first bad seq, or on an empty file."""
    kept = None if head is None else Head.parse(trim(head))
    found = _verify_file(file, kept, archive) if file else _verify_database(url, kept, archive)
    if as_json:
        print_json(found)
    else:
        say(found.message, "green" if found.ok else "red")
    raise typer.Exit(0 if found.ok else 1)


@app.command()
def head(url: Url = None, as_json: Json = False) -> None:
    """Print SEQ:HASH. Keep it somewhere else, to prove later that nothing before it was cut or rewritten."""
    with open_database(url) as database:
        found = current_head(database)
    if as_json:
        print_json({"seq": found.seq, "chain": found.chain, "head": str(found)})
    else:
        print(found)


def _verify_database(url: str | None, kept: Head | None, archive: Path | None) -> Verification:
    with open_database(url) as database, progress_bar() as bar:
        return despite_pruning(lambda: _verify(_tracked(database, bar, "Verifying"), kept, archive, database, bar))


def _verify_file(path: Path, kept: Head | None, archive: Path | None) -> Verification:
    try:
        with (
            progress_bar() as bar,
            bar.open(path, "rt", encoding="utf-8-sig", errors="replace", description="Verifying") as file,
        ):
            return _verify(read_export(file, str(path)), kept, archive, None, bar)
    except OSError as error:
        raise InvalidInput(f"Cannot read {path} ({error.strerror}); give the path of an audit export.") from None


def _verify(
    records: Iterable[object], kept: Head | None, archive: Path | None, database: Database | None, bar: Progress
) -> Verification:
    if archive is None:
        return verify_records(records, kept)
    return verify_with_archives(records, kept, archive, database, partial(bar.track, description="Archives"))


def _tracked(database: Database, bar: Progress, description: str) -> Iterable[Record]:
    count = current_head(database).seq - last_cut(database)
    return bar.track(read_chain(database), count, description=description)
