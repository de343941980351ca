"""Read the database's URL. No message here repeats it, since it may hold a password."""

import os
import re
from itertools import cycle
from typing import Self
from urllib.parse import unquote

import psycopg
from psycopg.conninfo import conninfo_to_dict

from holdkeeper.errors import InvalidInput

# SQLAlchemy's URLs name a driver, as in postgresql+asyncpg://.
_DRIVER_SUFFIX = re.compile(r"^(postgres(?:ql)?)\+\w+(?=://)")
# An unescaped @ or / ends the password early. The rest spills into the host or the database, which errors print.
_SPILLED_PASSWORD = re.compile(r"://[^@/]*[@/][^?]*@")


class SourcedUrl(str):
    """A URL that knows where it was given, so that an error can say what to correct."""

    source = "the url argument"

    def given_in(self, source: str) -> Self:
        self.source = source
        return self


def url_variable() -> str:
    """The variable that names the database. Ours comes first, since a host's DATABASE_URL may name another."""
    return "HOLDKEEPER_DATABASE_URL" if os.environ.get("HOLDKEEPER_DATABASE_URL", "").strip() else "DATABASE_URL"


def choose_url(url: str | None) -> SourcedUrl:
    """`url`, or the environment's when it is None."""
    if url is None:
        if not os.environ.get(variable := url_variable(), "").strip():
            raise InvalidInput(
                "No database is named; set DATABASE_URL or HOLDKEEPER_DATABASE_URL, "
                "or run `holdkeeper dev` to get a local one."
            )
        return SourcedUrl(os.environ[variable]).given_in(variable)
    if not isinstance(url, str):
        raise InvalidInput(f"The url argument must be text, not {type(url).__name__}.")
    return url if isinstance(url, SourcedUrl) else SourcedUrl(url)


def connection_options(url: str | None) -> dict[str, str]:
    """Return libpq's options for `url`, or for the environment's when it is None."""
    given = _parse(choose_url(url))
    defaults = {"fallback_application_name": "holdkeeper"}
    if "," in given.get("host", ""):
        defaults["target_session_attrs"] = "read-write"  # follow a failover
    return defaults | given | {"client_encoding": "UTF8"}


def _parse(url: SourcedUrl) -> dict[str, str]:
    text = _DRIVER_SUFFIX.sub(r"\1", url.strip())
    if not text:
        raise InvalidInput(f"No database is named, since {url.source} is empty; give it a URL, or leave it out.")
    if "\0" in text or _SPILLED_PASSWORD.search(text):
        raise _malformed(url)
    try:
        given = {name: str(value) for name, value in conninfo_to_dict(text).items()}
        for host in given.get("host", "").split(","):
            if not host.startswith(("/", "@")):
                host.encode("idna")  # the name look-up would raise this error too, and the driver would not catch it
    except (psycopg.ProgrammingError, UnicodeError) as error:
        unknown = re.match(r'invalid (?:URI query parameter:|connection option) "([\w.-]+)"', str(error))
        raise (_unknown_parameter(url, unknown[1]) if unknown else _malformed(url)) from None

    ports = [port for port in given.get("port", "").split(",") if port]
    has_spilled = "@" in given.get("host", "")[1:] or "://" in given.get("dbname", "")
    if not given or has_spilled or not all(port.isdecimal() and 0 < int(port) < 65536 for port in ports):
        raise _malformed(url)
    return given


def _malformed(url: SourcedUrl) -> InvalidInput:
    return InvalidInput(
        f"The database URL is malformed; write {url.source} as postgresql://user:password@host:5432/database, "
        "and percent-encode any @, / or % in the password."
    )


def _unknown_parameter(url: SourcedUrl, name: str) -> InvalidInput:
    # After `password=` or before an @, what looks like a parameter may be a piece of a password that was not escaped.
    if re.search(rf"(?s)password\s*=.*{re.escape(name)}|{re.escape(name)}\s*=.*@", unquote(url)):
        return InvalidInput(
            "The database URL has an unknown parameter, which is not shown as it may be part of the password; "
            f"remove it from {url.source}, or escape the password."
        )
    return InvalidInput(f"The database URL has the unknown parameter {name!r}; remove it from {url.source}.")


def trying_first(options: dict[str, str], host: str, port: str) -> dict[str, str]:
    """The same options, with this server ahead of any others."""
    hosts, ports = options.get("host", "").split(","), options.get("port", "").split(",")
    if len(hosts) == 1 or "hostaddr" in options:
        return options
    servers = sorted(zip(hosts, cycle(ports)), key=lambda server: (server[0], server[1] or port) != (host, port))
    return options | {"host": ",".join(name for name, _ in servers), "port": ",".join(number for _, number in servers)}
