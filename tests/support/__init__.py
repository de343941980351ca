"""What tests, the fault simulator and the benchmarks share."""

from support.databases import GATEWAY_SQL, migrated, sql
from support.faults import crash, freeze, frozen, thaw
from support.pgbouncer import PgBouncer
from support.programs import require_program
from support.proxy import Proxy
from support.standby import Standby
from support.waiting import wait_until

__all__ = [
    "GATEWAY_SQL",
    "PgBouncer",
    "Proxy",
    "Standby",
    "crash",
    "freeze",
    "frozen",
    "migrated",
    "require_program",
    "sql",
    "thaw",
    "wait_until",
]
