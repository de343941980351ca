"""A real synchronous streaming standby."""

import tempfile
from urllib.parse import urlsplit

from holdkeeper.local import LocalPostgres
from holdkeeper.local.account import hand_over
from support.databases import sql, with_ports
from support.waiting import wait_until


class Standby(LocalPostgres):
    """A copy of `primary`, whose commits wait for it from `with` to the end of the block.

    So give it a primary of the test's own. `crash` and `freeze` work on it as on any server.
    """

    def __init__(self, primary):
        super().__init__(settings=primary.settings)
        self.primary = primary

    def __enter__(self):
        super().__enter__()
        try:
            self._wait_for_standbys("*")
            state = "SELECT FROM pg_stat_replication WHERE sync_state = 'sync' AND state = 'streaming'"
            wait_until(lambda: sql(self.primary.url, state), what="the standby to be synchronous")
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_):
        self.close()
        if self.primary.pid:
            self._wait_for_standbys("")

    def two_host_url(self, url=None):
        """`url` (by default the primary's), leading to whichever of the two servers takes writes."""
        both = with_ports(url or self.primary.url, self.primary.port, self.port)
        return f"{both}?target_session_attrs=read-write"

    def promote(self):
        """Return once the standby takes writes. Crash or stop the primary first."""
        assert sql(self.url, "SELECT pg_promote()") == [(True,)]

    def _wait_for_standbys(self, names):
        sql(self.primary.url, f"ALTER SYSTEM SET synchronous_standby_names = '{names}'")
        sql(self.primary.url, "SELECT pg_reload_conf()")
        setting = "SHOW synchronous_standby_names"
        wait_until(lambda: sql(self.primary.url, setting) == [(names,)], what="the primary to reload")

    def _initialise(self, data):
        source = urlsplit(self.primary.url)
        self._folder.password = source.password
        connection = f"host={source.hostname} port={source.port} user={source.username}"
        with tempfile.TemporaryFile("w+") as passwords:
            passwords.write(f"*:*:*:*:{source.password}\n")
            passwords.seek(0)
            with_password = f"--dbname={connection} passfile={hand_over(passwords.fileno())}"
            arguments = [with_password, "--checkpoint=fast", "--no-sync"]
            copy = self._launch("pg_basebackup", data, arguments, [passwords.fileno()])
        if copy.wait():
            (data / "standby.signal").touch()
            # Replaces the primary's, so that after a promotion commits wait for no standby.
            (data / "postgresql.auto.conf").write_text(
                f"primary_conninfo = '{connection} password={source.password}'\n"
            )
        return copy
