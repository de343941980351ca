"""Starts and stops the private server."""

import os
import re
import secrets
import shutil
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self
from urllib.parse import quote, unquote, urlsplit

import psycopg
from psycopg import sql

from holdkeeper.errors import HoldkeeperError
from holdkeeper.local.account import hand_over, process_options
from holdkeeper.local.binaries import find_binaries
from holdkeeper.local.folder import HOST, ServerFolder
from holdkeeper.local.guard import Guarded

SUPERUSER = "postgres"
DATABASE = "holdkeeper"
_START_SECONDS = 120


class LocalPostgres:
    """A PostgreSQL server on loopback, behind a random password, that ends with this process.

    It is kept in `folder`, with the same URL on each start; with no folder it is a throwaway.
    `settings` are PostgreSQL's own, such as `{"max_connections": "200"}`.
    """

    def __init__(self, folder: Path | None = None, *, settings: Mapping[str, str] | None = None) -> None:
        self.settings = dict(settings or {})
        self._path = folder
        self._claimed: ServerFolder | None = None
        self._process: Guarded | None = None

    def __enter__(self) -> Self:
        try:
            self.start()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def url(self) -> str:
        """The superuser's URL of a database that is ready for use."""
        return self.url_for(DATABASE)

    @property
    def port(self) -> int:
        return self._folder.port

    @property
    def pid(self) -> int | None:
        """The postmaster's process id, while it runs."""
        return self._process.pid if self._process else None

    @property
    def log(self) -> Path:
        return self._folder.log

    def url_for(self, database: str, user: str = SUPERUSER, password: str | None = None) -> str:
        password = self._folder.password if password is None else password
        user, password, database = (quote(part, safe="") for part in (user, password, database))
        return f"postgresql://{user}:{password}@{HOST}:{self.port}/{database}"

    def start(self) -> None:
        """Return once the server takes connections. After a stop or a crash, it keeps its port and data."""
        if self.pid:
            return
        self.stop()
        if self._claimed is None:
            self._binaries = find_binaries()
            self._claimed = ServerFolder(self._path)
        if not self._folder.data.exists():
            self._create_cluster()
        settings = self.settings | {
            "listen_addresses": HOST,
            "port": self.port,
            "unix_socket_directories": "",
        }
        self._launch("postgres", self._folder.data, [f"--{name}={value}" for name, value in settings.items()])
        self._wait_until_ready()
        with self._administer() as connection:
            if not connection.execute("SELECT FROM pg_database WHERE datname = %s", [DATABASE]).rowcount:
                connection.execute(sql.SQL("CREATE DATABASE {}").format(sql.Identifier(DATABASE)))

    def stop(self) -> None:
        """Shut the server down. Its files stay until `close()`."""
        if self._process:
            self._process.stop()
            self._process = None

    def close(self) -> None:
        """Stop the server, then release its folder or delete a throwaway."""
        self.stop()
        if self._claimed:
            self._claimed.close()
            self._claimed = None

    def create_database(self, template: str | None = None) -> str:
        """Return the URL of a new database: empty, or a copy of the idle one whose URL is `template`."""
        name = f"db_{secrets.token_hex(8)}"
        source = _identifier(template or "template0")
        with self._administer() as connection:
            connection.execute(sql.SQL("CREATE DATABASE {} TEMPLATE {}").format(sql.Identifier(name), source))
        return self.url_for(name)

    def drop_database(self, url: str) -> None:
        """Drop one of this server's databases, ending any connections to it."""
        with self._administer() as connection:
            connection.execute(sql.SQL("DROP DATABASE IF EXISTS {} WITH (FORCE)").format(_identifier(url)))

    @property
    def _folder(self) -> ServerFolder:
        if self._claimed is None:
            raise HoldkeeperError("The private PostgreSQL is not started; use `with` or call start().")
        return self._claimed

    @contextmanager
    def _administer(self) -> Iterator[psycopg.Connection]:
        url = self.url_for("postgres")
        try:
            # Spelled out, because PGSSLMODE and PGOPTIONS may be set for some other server.
            with psycopg.connect(url, autocommit=True, sslmode="disable", options="") as connection:
                yield connection
        except psycopg.Error as error:
            raise HoldkeeperError(f"The private PostgreSQL refused: {' '.join(str(error).split())}") from error

    def _create_cluster(self) -> None:
        # Under another name until it is whole, so that an interrupted first start can be repeated.
        draft = self._folder.data.with_suffix(".new")
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(mode=0o700)
        if not self._initialise(draft).wait():
            raise self._failure()
        draft.rename(self._folder.data)

    def _initialise(self, data: Path) -> Guarded:
        arguments = [f"--username={SUPERUSER}", "--auth=scram-sha-256", "--encoding=UTF8", "--locale=C"]
        if self._folder.throwaway:
            arguments.append("--no-sync")
        with tempfile.TemporaryFile("w+") as password:
            password.write(self._folder.password)
            password.seek(0)
            arguments.append(f"--pwfile={hand_over(password.fileno())}")
            return self._launch("initdb", data, arguments, [password.fileno()])

    def _launch(self, program: str, data: Path, arguments: Sequence[str], files: Sequence[int] = ()) -> Guarded:
        self.log.touch(mode=0o600)
        descriptor = os.open(data, os.O_RDONLY | os.O_NOFOLLOW)
        try:
            with self.log.open("ab") as log:
                self._log_start = log.tell()
                self._process = Guarded(
                    [str(self._binaries / program), "-D", hand_over(descriptor, data), *arguments],
                    options=process_options(),
                    output=log,
                    pass_fds=[descriptor, *files],
                    lock=self._folder.lock,
                    throwaway=self._folder.throwaway,
                )
        finally:
            os.close(descriptor)
        return self._process

    def _wait_until_ready(self) -> None:
        # Asks the server's own status file, since something else may be listening on the port.
        deadline = time.monotonic() + _START_SECONDS
        while self._process and self._process.running and time.monotonic() < deadline:
            with suppress(FileNotFoundError, IndexError):
                lines = (self._folder.data / "postmaster.pid").read_bytes().splitlines()
                if lines[7].strip() == b"ready" and int(lines[0]) == self.pid:
                    return
            time.sleep(0.02)
        self.stop()
        raise self._failure()

    def _failure(self) -> HoldkeeperError:
        log = self.log.read_bytes()[self._log_start :].decode(errors="replace")
        if "Address already in use" in log:
            return HoldkeeperError(
                f"Port {self.port}, which the database in {self._folder.path} listens on, is taken; "
                "stop the program that has it."
            )
        reason = re.search(r"(?:FATAL|PANIC|[Ee]rror): +(.*)", log)
        cure = "correct that and try again" if self._folder.throwaway else f"see {self.log}"
        return HoldkeeperError(f"PostgreSQL did not start ({reason[1] if reason else 'no answer'}); {cure}.")


def _identifier(url: str) -> sql.Identifier:
    return sql.Identifier(unquote(urlsplit(url).path.removeprefix("/")))
