"""A client that stops reading while the server sends it a reply too large for the network's buffers.

It sends a batch as a worker does. A signal could not be timed to stop a worker at just that moment.
"""

import json
import socket
from contextlib import closing, contextmanager

import psycopg
from support import sql, wait_until

CALLS = 2000  # with 4 kB of metadata in each answer


@contextmanager
def in_mid_reply(url, hold_id):
    """Its calls lock the hold and its budget, and change nothing."""
    batch = json.dumps([{"op": "progress", "hold_id": str(hold_id), "amount": "0"}] * CALLS)
    with closing(psycopg.connect(url, autocommit=True)) as connection:
        with socket.fromfd(connection.fileno(), socket.AF_INET, socket.SOCK_STREAM) as end:
            end.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
        pgconn = connection.pgconn
        pgconn.nonblocking = 0
        pgconn.send_query_params(b"CALL holdkeeper.submit('money', $1, 'bulky', NULL, NULL)", [batch.encode()])
        is_stuck = "SELECT FROM pg_stat_activity WHERE pid = %s AND wait_event = 'ClientWrite'"
        wait_until(lambda: sql(url, is_stuck, pgconn.backend_pid), what="the server to wait for its client")
        yield


def check_is_free(url, tenant):
    """Raises if the budget is locked."""
    assert sql(url, "SELECT FROM holdkeeper.budget WHERE tenant_id = %s FOR UPDATE NOWAIT", tenant)
