"""Read the database's URL. No message here repeats it, since it may hold a password."""

import os
import re
from itertools import cycle

import psycopg
from psycopg.conninfo import conninfo_to_dict

from holdkeeper.errors import InvalidInput

_MALFORMED = (
    "The database URL is malformed; write DATABASE_URL as postgresql://user:password@host:5432/database, "
    "and percent-encode any @, / or % in the password."
)
# An unescaped @ or / ends the password early. The rest spills into the host or the database, which errors print.
_SPILLED_PASSWORD = re.compile(r"://[^@/]*[@/][^?]*@")


def connection_options(url: str | None) -> dict[str, str]:
    """Return libpq's options for `url`, or for DATABASE_URL when it is None."""
    if url is None:
        url = os.environ.get("DATABASE_URL", "")
    if not isinstance(url, str) or "\0" in url or _SPILLED_PASSWORD.search(url):
        raise InvalidInput(_MALFORMED)
    if not url.strip():
        raise InvalidInput("No database is named; set DATABASE_URL, or run `holdkeeper dev` to get a local one.")
    try:
        given = {name: str(value) for name, value in conninfo_to_dict(url.strip()).items()}
        for host in given.get("host", "").split(","):
            if not host.startswith(("/", "@")):
                host.encode("idna")  # as the look-up will, which raises no error of the driver's
    except (psycopg.ProgrammingError, UnicodeError):
        raise InvalidInput(_MALFORMED) from None

    ports = [port for port in given.get("port", "").split(",") if port]
    has_spilled = "@" in given.get("host", "")[1:] or "://" in given.get("dbname", "")
    if not given or has_spilled or not all(port.isdecimal() and 0 < int(port) < 65536 for port in ports):
        raise InvalidInput(_MALFORMED)

    defaults = {"fallback_application_name": "holdkeeper"}
    if "," in given.get("host", ""):
        defaults["target_session_attrs"] = "read-write"  # follow a failover
    return defaults | given | {"client_encoding": "UTF8"}


def trying_first(options: dict[str, str], host: str, port: str) -> dict[str, str]:
    """The same options, with this server ahead of any others."""
    hosts, ports = options.get("host", "").split(","), options.get("port", "").split(",")
    if len(hosts) == 1 or "hostaddr" in options:
        return options
    servers = sorted(zip(hosts, cycle(ports)), key=lambda server: (server[0], server[1] or port) != (host, port))
    return options | {"host": ",".join(name for name, _ in servers), "port": ",".join(number for _, number in servers)}
