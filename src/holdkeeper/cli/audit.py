"""`audit export | verify | head`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from holdkeeper.audit.chain import current_head, read_chain
from holdkeeper.audit.export import read_export, write_export
from holdkeeper.audit.record import Head
from holdkeeper.audit.verify import Verification
from holdkeeper.audit.verify import verify as verify_records
from holdkeeper.cli.options import Json, Url, command_group, open_database
from holdkeeper.cli.output import print_json, progress_bar, say
from holdkeeper.errors import InvalidInput
from holdkeeper.values import trim

app = command_group("Export and verify the hash chain.")


@app.command()
def export(url: Url = None, as_json: Annotated[bool, typer.Option("--json", hidden=True)] = True) -> None:
    """Write the whole chain to stdout, one JSON record on each line."""
    with open_database(url) as database, progress_bar(hidden=sys.stdout.isatty()) as bar:
        total = current_head(database).seq
        write_export(bar.track(read_chain(database), total, description="Exporting"), sys.stdout)


@app.command()
def verify(
    file: Annotated[Path | None, typer.Option(metavar="EXPORT", help="Verify this file; needs no database.")] = None,
    head: Annotated[str | None, typer.Option(metavar="SEQ:HASH", help="A head that was kept elsewhere.")] = None,
    url: Url = None,
    as_json: Json = False,
) -> None:
    """Check every record's hash and link. Exits 1 at a break, naming the first bad seq, or on an empty file."""
    kept = None if head is None else Head.parse(trim(head))
    found = _verify_file(file, kept) if file else _verify_database(url, kept)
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


def _verify_database(url: str | None, kept: Head | None) -> Verification:
    with open_database(url) as database, progress_bar() as bar:
        total = current_head(database).seq
        return verify_records(bar.track(read_chain(database), total, description="Verifying"), kept)


def _verify_file(path: Path, kept: Head | None) -> Verification:
    try:
        with (
            progress_bar() as bar,
            bar.open(path, "rt", encoding="utf-8-sig", errors="replace", description="Verifying") as file,
        ):
            return verify_records(read_export(file, str(path)), kept)
    except OSError as error:
        raise InvalidInput(f"Cannot read {path} ({error.strerror}); give the path of an audit export.") from None
