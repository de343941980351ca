"""A proxy may pass on no cancel request, so each wait of the daemon's must end by itself in the server."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from psycopg.errors import LockNotAvailable
from support import sql
from support.holds import seed
from support.sweeping import open_transaction

TICK = "CALL holdkeeper.sweep('tick', 'infinity', 5)"
# For each table that is locked against writes, the statements that need it.
WAITS = {
    "holdkeeper.chain_head": ["SELECT holdkeeper.seal()", TICK],
    "holdkeeper.hold": [TICK],
    "holdkeeper.expiry_failure": [TICK],
    "holdkeeper.audit_pending, holdkeeper.expiry_failure": [TICK],
    "holdkeeper.policy": [
        "SELECT holdkeeper.cover_prefix('job:', 'policy')",
        "SELECT holdkeeper.note_policy_run('job:', 0, NULL, true)",
        "SELECT holdkeeper.drop_prefix('job:', true)",
    ],
    "holdkeeper.event, holdkeeper.webhook": [
        "SELECT holdkeeper.claim_events(1, true, 10)",
        "SELECT holdkeeper.finish_attempts('{1}', '{1}', '{NULL}')",
        "SELECT holdkeeper.retry_events()",
    ],
    "holdkeeper.daemon, holdkeeper.relay": [
        "SELECT holdkeeper.touch_daemon(gen_random_uuid(), 'host', 1, 30, NULL, 0, NULL)",
        "SELECT holdkeeper.forget_daemon(gen_random_uuid())",
        "SELECT holdkeeper.lease_relay(gen_random_uuid(), 10, 0, NULL)",
        "SELECT holdkeeper.retire_relay()",
    ],
}


@pytest.mark.parametrize("tables", WAITS)
def test_a_wait_for_a_lock_ends_by_itself(url, tables):
    seed(url)
    with ThreadPoolExecutor() as pool, open_transaction(url, f"LOCK {tables} IN EXCLUSIVE MODE"):
        for waiting in [pool.submit(sql, url, statement) for statement in WAITS[tables]]:
            assert isinstance(waiting.exception(timeout=20), LockNotAvailable)
