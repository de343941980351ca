"""What tests, the fault simulator and the benchmarks share."""

from support.commands import Daemon, environment, holdkeeper, holdkeeper_json
from support.databases import GATEWAY_SQL, migrated, sql
from support.faults import crash, freeze, frozen, thaw
from support.pgbouncer import PgBouncer
from support.programs import require_program
from support.proxy import Proxy
from support.standby import Standby
from support.waiting import wait_until

__all__ = [
    "GATEWAY_SQL",
    "Daemon",
    "PgBouncer",
    "Proxy",
    "Standby",
    "crash",
    "environment",
    "freeze",
    "frozen",
    "holdkeeper",
    "holdkeeper_json",
    "migrated",
    "require_program",
    "sql",
    "thaw",
    "wait_until",
]
