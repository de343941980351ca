"""What the commands have in common: options, and the way to the database."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import date
from typing import Annotated

import typer

from holdkeeper.client.ledger import Ledger
from holdkeeper.db.connection import Database
from holdkeeper.db.url import SourcedUrl
from holdkeeper.errors import HoldkeeperError, InvalidInput
from holdkeeper.values import parse_duration, to_timeout, trim

_USUAL_SECONDS = 10


def _url_option(context: typer.Context, value: str | None) -> str | None:
    """The option may also come before the command's name."""
    url = context.find_root().params.get("database_url") if value is None else value
    return None if url is None else SourcedUrl(url).given_in("--database-url")


Url = Annotated[
    str | None,
    typer.Option(
        "--database-url",
        metavar="URL",
        help="Instead of HOLDKEEPER_DATABASE_URL or DATABASE_URL.",
        callback=_url_option,
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Reference = Annotated[str | None, typer.Option(help="Names this call, so that repeating it moves no money.")]
Note = Annotated[str | None, typer.Option(help="Why. It is stored, but not in the audit chain.")]

# Lets an argument such as -5 through.
SIGNED_ARGUMENTS = {"ignore_unknown_options": True}


def command_group(help: str, *, no_args_is_help: bool = True) -> typer.Typer:
    # Pretty exceptions would print local variables, such as the URL.
    return typer.Typer(
        help=help,
        no_args_is_help=no_args_is_help,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )


def day(text: str, name: str) -> date:
    try:
        return date.fromisoformat(trim(text))
    except ValueError:
        raise InvalidInput(f"{name} is {text!r}, which is not a day; write it as 2026-05-15.") from None


def policy_seconds(text: str) -> float:
    return to_timeout(parse_duration(text, "--policy-timeout"), "--policy-timeout")


@contextmanager
def needing_extra(extra: str, subject: str) -> Iterator[None]:
    """Round the imports that only an extra provides."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise HoldkeeperError(
            f"{subject} needs {error.name}; install holdkeeper with its extra `{extra}`, "
            f"such as by `pip install '.[{extra}]'` in a clone."
        ) from None


def open_database(url: str | None, *, timeout: float = _USUAL_SECONDS) -> Database:
    """Someone is waiting at a terminal, so a database that cannot be reached is reported at once."""
    database = Database(url, timeout=timeout)
    with database.connection(_USUAL_SECONDS, "nothing"):
        return database


class OperatorLedger(Ledger):
    """A ledger whose changes the audit chain records as an operator's."""

    _actor = "operator"
    _keeps_costs = False  # a command that has told its operator of a failure must not go on to apply the call

    def __init__(self, url: str | None) -> None:
        super().__init__(url, on_outage="refuse")
        self._database = self.database = open_database(url)
