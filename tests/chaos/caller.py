"""Makes a call in one of the ways that a host can, and journals it.

Everything here is a coroutine. Under a sync `Ledger` each caller has a thread and a loop of its own, and just blocks.
"""

import asyncio
import inspect
import itertools
import time
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from datetime import datetime, timedelta
from decimal import Decimal
from functools import partial
from types import SimpleNamespace
from uuid import UUID

import psycopg
from psycopg.rows import namedtuple_row
from support.limits import sync_through

import holdkeeper

REFUSALS = {
    holdkeeper.OverBudget: "over_budget",
    holdkeeper.HoldClosed: "hold_closed",
    holdkeeper.Conflict: "conflict",
    holdkeeper.UnknownHold: "unknown_hold",
    holdkeeper.InvalidInput: "invalid_input",
}
DONE = ("ok", "replayed")
TIMEOUT_SECONDS = 2  # shorter than some outages, so that calls also end with an unknown outcome
MOST_SENDING_SECONDS = 120
SQL_WAYS = {"sql": "SELECT * FROM holdkeeper.", "procedure": "CALL holdkeeper.commit_"}
SQL_API = {
    "reserve": "%(tenant)s, %(amount)s::numeric, %(ttl)s, %(reference)s, %(also)s::text[]",
    "heartbeat": "%(id)s",
    "progress": "%(id)s, %(total)s::numeric",
    "resize": "%(id)s, %(amount)s::numeric",
    "settle": "%(id)s, %(actual)s::numeric",
    "release": "%(id)s",
}


async def resolved(value):
    return await value if inspect.isawaitable(value) else value


def _hold_answer(id, hold):
    lease_end = hold.expires_at and hold.expires_at.timestamp()
    return {"id": id, "state": hold.state, "amount": hold.amount, "charged": hold.charged, "lease_end": lease_end}


def _as_row(result):
    """A procedure's JSON, with the types of a function's columns."""
    types = {"hold_id": UUID, "amount": Decimal, "charged": Decimal, "expires_at": datetime.fromisoformat}
    typed = {name: result.get(name) and convert(result[name]) for name, convert in types.items()}
    return SimpleNamespace(**{"balance": None} | result | typed)


def _figures(source):
    return {name: getattr(source, name) for name in ("cap", "spent", "held", "available")}


async def _attempt(work, is_retried=True):
    """The outcome and the answer of a call in Python."""
    try:
        result = await resolved(work())
    except holdkeeper.HoldkeeperError as error:
        return _failure(error, is_retried)
    return _success(result)


def _failure(error, is_retried=True):
    match error:
        case holdkeeper.OverBudget():
            named = {name: getattr(error, name) for name in ("tenant", "requested", "period", "resets_at")}
            return "blocked" if isinstance(error, holdkeeper.Blocked) else "over_budget", _figures(error) | named
        case holdkeeper.UnknownTenant():
            return "unknown_tenant", {"tenant": error.tenant}
        case holdkeeper.Unavailable():
            return "unknown", None
    if type(error) in REFUSALS:
        return REFUSALS[type(error)], None
    # On the host's own connection, an outage may come as any database error.
    return ("error", repr(error)) if is_retried else ("unknown", None)


def _success(result):
    match result:
        case holdkeeper.Hold():
            return DONE[result.replayed], _hold_answer(result.id, result)
        case holdkeeper.Balance():
            return DONE[result.replayed], _figures(result) | {"period": result.period}
        case bool():
            return "ok", {"existed": result}
        case holdkeeper.HoldBlock() | holdkeeper.AsyncHoldBlock():
            return "ok" if result.reserved else "unreserved", {"id": result.id}
    return "ok", None


class Caller:
    def __init__(self, name, url, ledger, journal, random):
        self.ledger, self.random = ledger, random
        self.unfinished = []  # of (when to settle it, its reference, its id)
        self._name, self._url, self._journal = name, url, journal
        self._numbers = itertools.count()
        self.is_async = isinstance(ledger, holdkeeper.AsyncLedger)
        self._connection = None
        self._being_sent = []  # of (a call's number, when it returned, its hold, the writes that were going on then)

    def reference(self, prefix):
        return f"{prefix}{self._name}.{next(self._numbers)}"

    def amount(self, low, high, places=4):
        return Decimal(self.random.randint(int(low * 10**places), int(high * 10**places))).scaleb(-places)

    async def call(self, subject, op, way="plain", **arguments):
        """Return the answer if the call was done. A call with an unknown outcome is usually repeated."""
        while True:
            if way == "plain" or (way in SQL_WAYS and op not in SQL_API):
                outcome, answer = await self._journalled(subject, op, "plain", self.ledger, arguments)
            elif way in SQL_WAYS:
                number = self._journal.ask(subject, op, way, arguments)
                outcome, answer = await self._through_sql(way, op, arguments)
                self._journal.told(number, outcome, answer)
            else:
                [(outcome, answer)] = await self.transaction([(subject, op, arguments)])
            if outcome != "unknown" or self.random.random() < 0.3:
                return answer if outcome in DONE else None
            await asyncio.sleep(0.2)

    async def sync(self, budgets, defaults, lacks):
        """As `budget sync --apply --prune` does it. `lacks` tells the auditor what may be pruned."""
        plan = {"budgets": budgets, "defaults": defaults, "prune": True, "actor": "operator"}
        number = self._journal.ask("sync", "sync", "plain", {"budgets": budgets, "defaults": defaults, "lacks": lacks})
        try:
            answer = await asyncio.to_thread(sync_through, self.ledger._database, **plan)
        except holdkeeper.Unavailable:
            answer = {"status": "unknown"}
        self._journal.told(number, answer["status"], answer.get("message") and {"message": answer["message"]})

    async def in_block(self, subject, handle, op, **arguments):
        if op == "resize" and not handle.reserved:  # it asks nothing of the database
            await resolved(handle.resize(**arguments))
        elif op != "note" and self.ledger._allows_outage:
            work = partial(getattr(handle, op), **arguments)
            await self._left_to_ledger(subject, handle, op, "block", arguments, work)
        else:
            await self._journalled(subject, op, "block", handle, arguments)

    @asynccontextmanager
    async def block(self, subject, op, **arguments):
        """Gives the handle of `hold` or `attach`, or None if it was not entered."""
        stack, block = AsyncExitStack(), getattr(self.ledger, op)(**arguments)
        enter = stack.enter_async_context if self.is_async else stack.enter_context
        number = self._journal.ask(subject, op, "block", arguments)
        outcome, answer = await _attempt(lambda: enter(block))
        self._journal.told(number, outcome, answer)
        is_entered = outcome in (*DONE, "unreserved")
        yield block if is_entered else None
        if is_entered and self.ledger._allows_outage:
            await self._left_to_ledger(subject, block, f"leave_{op}", "block", {}, stack.aclose)
        elif is_entered:
            number = self._journal.ask(subject, f"leave_{op}", "block", {})
            self._journal.told(number, *await _attempt(stack.aclose))

    async def start(self, subject, op, deadline, **arguments):
        """The handle of `hold` or `attach`, entered without a `with`, or None."""
        with suppress(holdkeeper.HoldkeeperError):
            return await self.start_or_raise(subject, op, deadline, **arguments)
        return None

    async def start_or_raise(self, subject, op, deadline, **arguments):
        block, number = getattr(self.ledger, op)(**arguments), self._journal.ask(subject, op, "start", arguments)
        try:
            await resolved(block.start(deadline=deadline))
        except holdkeeper.HoldkeeperError as error:
            self._journal.told(number, *_failure(error))
            raise
        self._journal.told(number, *_success(block))
        if op == "hold" and deadline < MOST_SENDING_SECONDS:
            self._journal.ask(subject, "release", "deadline", {})  # it may come at any time, and has no answer
        return block

    async def end(self, subject, op, handle, actual):
        op, arguments = (f"leave_{op}", {}) if actual is None else ("settle", {"actual": actual})
        await self._left_to_ledger(subject, handle, op, "end", arguments, lambda: handle.end(actual))

    def witness(self, subject, op, **facts):
        """Journals something that has happened outside the ledger."""
        self._journal.told(self._journal.ask(subject, op, "witness", facts), "ok")

    def confirm_what_is_sent(self):
        """A call that was left to the ledger counts as told once that has nothing left to send for its hold."""
        while self._being_sent:
            number, returned_at, id, writes = self._being_sent[0]
            if not all(write.done() for write in writes) or ("hold", id.hex) in self.ledger._engine().outbox._entries:
                assert time.monotonic() < returned_at + MOST_SENDING_SECONDS, "The ledger is not sending what it keeps."
                return
            self._journal.told(number, "ok")
            del self._being_sent[0]

    async def _left_to_ledger(self, subject, handle, op, way, arguments, work):
        """For a call that can return before the database has it: `end`, and all of a block's if outages are allowed."""
        number = self._journal.ask(subject, op, way, arguments)
        outcome, answer = await _attempt(work)
        if outcome not in DONE:
            assert handle.reserved and way != "end", f"{op} of {subject} raised: {outcome}, {answer}"
            self._journal.told(number, outcome, answer)
        elif op == "resize":  # in an outage it is dropped
            self._journal.told(number, "unknown")
        else:
            writes = list(self.ledger._engine()._background_writes)
            self._being_sent.append((number, time.monotonic(), handle.id, writes))

    async def transaction(self, calls, pause=0):
        """Make calls through `using`, with a pause after each. They count as told once the transaction has ended."""
        numbers = [self._journal.ask(subject, op, "using", arguments) for subject, op, arguments in calls]
        isolation = self.random.choice(["READ COMMITTED"] * 4 + ["REPEATABLE READ", "SERIALIZABLE"])
        if any(op.startswith("delete_") for _, op, _ in calls):
            isolation = "READ COMMITTED"  # at any other, a deletion is refused
        ending = self.random.choice(["COMMIT"] * 5 + ["ROLLBACK"])
        results = []
        try:
            await self._execute(f"BEGIN ISOLATION LEVEL {isolation}")
            for _, op, arguments in calls:
                method = getattr(self.ledger.using(self._connection), op)
                results.append(await _attempt(lambda: method(**arguments), is_retried=False))  # noqa: B023
                if results[-1][0] == "unknown":
                    raise psycopg.OperationalError
                await asyncio.sleep(pause)
            await self._execute(ending)
            if ending == "ROLLBACK":
                results = [("rolled_back", None)] * len(calls)
        except (psycopg.errors.SerializationFailure, psycopg.errors.DeadlockDetected):
            results = [("rolled_back", None)] * len(calls)
            await self.run_sql("ROLLBACK")
        except psycopg.OperationalError:
            results = [("unknown", None)] * len(calls)
            await self.disconnect()
        for number, result in zip(numbers, results, strict=True):
            self._journal.told(number, *result)
        return results

    async def run_sql(self, query, parameters=None):
        """Return a cursor, or None in an outage."""
        with suppress(psycopg.OperationalError):
            return await self._execute(query, parameters)
        await self.disconnect()
        return None

    async def disconnect(self):
        if self._connection:
            await resolved(self._connection.close())
        self._connection = None

    async def _execute(self, query, parameters=None):
        if self._connection is None:
            kind = psycopg.AsyncConnection if self.is_async else psycopg.Connection
            self._connection = await resolved(kind.connect(self._url, autocommit=True, row_factory=namedtuple_row))
        return await resolved(self._connection.execute(query, parameters, prepare=False))

    async def _journalled(self, subject, op, way, target, arguments):
        number = self._journal.ask(subject, op, way, arguments)
        outcome, answer = await _attempt(lambda: getattr(target, op)(**arguments))
        self._journal.told(number, outcome, answer)
        return outcome, answer

    async def _through_sql(self, way, op, arguments):
        ttl = arguments.get("ttl") and timedelta(seconds=arguments["ttl"])
        cursor = await self.run_sql(f"{SQL_WAYS[way]}{op}({SQL_API[op]})", arguments | {"ttl": ttl})
        if cursor is None:
            return "unknown", None
        row = await resolved(cursor.fetchone())
        if way == "procedure":
            row = _as_row(row.result)
        return row.status, _hold_answer(row.hold_id, row) if row.status in DONE else row.balance
