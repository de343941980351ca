"""A real PgBouncer in transaction mode."""

import os
import signal
from contextlib import ExitStack, suppress
from urllib.parse import unquote, urlsplit

import psycopg

from holdkeeper.local.account import hand_over, process_options
from holdkeeper.local.folder import HOST, ServerFolder
from holdkeeper.local.guard import Guarded
from support.databases import sql, with_ports
from support.programs import require_program
from support.waiting import wait_until

CONFIGURATION = """
[databases]
* = host={server.hostname} port={server.port}
[pgbouncer]
listen_addr = {host}
listen_port = {port}
unix_socket_dir =
auth_type = scram-sha-256
auth_file = {folder}/users.txt
admin_users = {user}
pool_mode = transaction
default_pool_size = {pool_size}
max_client_conn = 500
server_login_retry = 1
"""


class PgBouncer:
    """Pools the user of `url`. Connect to `.url`, or `.admin_url` for SHOW commands; use it in a `with`."""

    def __init__(self, url, pool_size=5):
        program = require_program("pgbouncer")
        server = urlsplit(url)
        user, password = unquote(server.username), unquote(server.password)
        with ExitStack() as undo:
            folder = ServerFolder(None)
            undo.callback(folder.close)
            self.port = folder.port
            self.url = with_ports(url, self.port)
            self.admin_url = urlsplit(self.url)._replace(path="/pgbouncer").geturl()
            descriptor = os.open(folder.path, os.O_RDONLY)
            undo.callback(os.close, descriptor)
            name = hand_over(descriptor, folder.path)
            files = {
                "users.txt": f'"{user}" "{password}"\n',
                "pgbouncer.ini": CONFIGURATION.format(
                    server=server, host=HOST, port=self.port, folder=name, user=user, pool_size=pool_size
                ),
            }
            for file_name, text in files.items():
                with (folder.path / file_name).open("w") as file:
                    file.write(text)
                    hand_over(file.fileno())
            self._process = Guarded(
                [program, f"{name}/pgbouncer.ini"],
                options=process_options(),
                output=undo.enter_context(folder.log.open("wb")),
                stop_signal=signal.SIGKILL,  # Its gentler signals wait for clients, or differ by version.
                pass_fds=[descriptor],
            )
            undo.callback(self._process.stop)
            wait_until(lambda: self._ready(folder.log), what="PgBouncer to start")
            self.close = undo.pop_all().close

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _ready(self, log):
        assert self._process.running, log.read_text()
        with suppress(psycopg.OperationalError):
            return "process up" in log.read_text() and sql(self.url, "SELECT 1")
