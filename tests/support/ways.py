"""The three ways to make a single call, each giving just its status."""

from contextlib import contextmanager
from datetime import timedelta

import psycopg

from holdkeeper import Conflict, HoldClosed, Ledger, OverBudget

WAYS = ["python", "function", "procedure"]
_STATUSES = {OverBudget: "over_budget", HoldClosed: "hold_closed", Conflict: "conflict"}


class InPython:
    def __init__(self, ledger):
        self.ledger = ledger

    def reserve(self, tenant, amount, reference, also=()):
        return self._status(lambda: self.ledger.reserve(tenant, amount, ttl=600, reference=reference, also=also))

    def settle(self, hold_id, actual):
        return self._status(lambda: self.ledger.settle(hold_id, actual))

    def _status(self, call):
        try:
            return "replayed" if call().replayed else "ok"
        except tuple(_STATUSES) as refusal:
            return _STATUSES[type(refusal)]


class InSql:
    def __init__(self, connection, way):
        self.connection, self._way = connection, way

    def reserve(self, tenant, amount, reference, also=()):
        return self._status("reserve(%s, %s, %s, %s, %s)", tenant, amount, timedelta(minutes=10), reference, list(also))

    def settle(self, hold_id, actual):
        return self._status("settle(%s, %s)", hold_id, actual)

    def _status(self, call, *arguments):
        if self._way == "procedure":
            [(result,)] = self.connection.execute(f"CALL holdkeeper.commit_{call}", arguments)
            return result["status"]
        [(status,)] = self.connection.execute(f"SELECT status FROM holdkeeper.{call}", arguments)
        self.connection.commit()
        return status


@contextmanager
def calling(url, way):
    """Besides WAYS there is "transaction": a function, and then a COMMIT."""
    if way == "python":
        with Ledger(url, timeout=60) as ledger:
            yield InPython(ledger)
    else:
        connection = psycopg.connect(url, autocommit=way != "transaction", prepare_threshold=None)
        try:
            yield InSql(connection, way)
        finally:
            connection.close()
