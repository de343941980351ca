"""The two clients."""

import os
import threading
from collections.abc import Awaitable, Collection, Mapping, Sequence
from datetime import datetime
from typing import Any, Generic, Literal, Self, TypeVar
from uuid import UUID

import psycopg

from holdkeeper.client import entering
from holdkeeper.client.block_hold import BlockHold, BlockLedger
from holdkeeper.client.blocks import AsyncHoldBlock, HoldBlock
from holdkeeper.client.calls import reserve_call
from holdkeeper.client.engine import Engine
from holdkeeper.client.futures import outlast_cancellation
from holdkeeper.client.repeats import describe_call
from holdkeeper.client.settings import Unchanged
from holdkeeper.client.steps import Awaiting, Blocking, Query, Request, Steps, Task, operation
from holdkeeper.client.transaction import AsyncTransaction, Transaction
from holdkeeper.db.connection import Database
from holdkeeper.db.migrate import migrate
from holdkeeper.db.results import hold_from_view
from holdkeeper.db.threads import in_background
from holdkeeper.errors import HoldkeeperError, InvalidInput, Unavailable
from holdkeeper.model import Amount, Duration, Hold, ReconcileReport, TickReport
from holdkeeper.policy.reconcile import reconcile_page
from holdkeeper.policy.reconcilers import Reconciler, prepare
from holdkeeper.policy.selection import Selection
from holdkeeper.sweep import run_tick
from holdkeeper.sweep.grace import wait_out_grace
from holdkeeper.values import to_hold_id, to_timeout

Block = TypeVar("Block", HoldBlock, AsyncHoldBlock)


def _allows_outage(on_outage: object) -> bool:
    name = "on_outage"
    if on_outage is None:
        name = "HOLDKEEPER_ON_OUTAGE"
        on_outage = os.environ.get(name) or "refuse"
    if on_outage not in ("refuse", "allow"):
        raise InvalidInput(f"{name} must be 'refuse' or 'allow', not {on_outage!r}.")
    return on_outage == "allow"


class _Ledger(BlockLedger, Generic[Block]):
    _block: type[Block]
    _keeps_costs = True  # whether a cost that raised is sent again
    _gives_grace = True  # until a test ends a lease or sets the clock

    def __init__(
        self,
        url: str | None = None,
        *,
        timeout: Duration = 10,
        reconciler: Reconciler | None = None,
        on_outage: Literal["refuse", "allow"] | None = None,
    ) -> None:
        """Connect, when first needed, to `url`. The default is HOLDKEEPER_DATABASE_URL, or else DATABASE_URL.

        Calls retry an outage for `timeout` seconds. In a longer one, blocks are refused, or with `on_outage="allow"`
        they run unreserved. The default is HOLDKEEPER_ON_OUTAGE, or else "refuse".
        """
        self._database = Database(url, timeout=to_timeout(timeout), size=2)
        self._reconciler = reconciler
        self._allows_outage = _allows_outage(on_outage)
        self._engines: dict[int, Engine] = {}  # by process: threads do not survive a fork
        self._is_closed = False

    def _engine(self) -> Engine:
        if self._is_closed:
            raise HoldkeeperError("This ledger is closed; make a new one.")
        if engine := self._engines.get(os.getpid()):
            return engine
        return self._engines.setdefault(os.getpid(), Engine(self._database, keeps_costs=self._keeps_costs))

    def _close(self, has_failed: bool = False) -> None:
        self._is_closed = True
        try:
            if engine := self._engines.pop(os.getpid(), None):
                engine.close()
        except Unavailable:
            if not has_failed:  # each unsent cost is logged, so this need not hide the caller's own exception
                raise
        finally:
            self._database.close()

    def hold(
        self,
        tenant: str,
        amount: Amount,
        *,
        ttl: Duration | None = 60,
        reference: str | None = None,
        also: Collection[str] = (),
        metadata: Mapping[str, Any] | None = None,
    ) -> Block:
        """A block that reserves, renews while it runs, and releases at its exit unless a settle was attempted."""

        def take() -> Steps[BlockHold]:
            call = reserve_call(tenant, amount, ttl, reference, also, metadata)
            try:
                return (yield from entering.reserve(self, call))
            except HoldkeeperError as error:
                arguments = {"tenant": tenant, "amount": amount, "ttl": ttl, "also": also, "metadata": metadata}
                describe_call(error, "hold", arguments)
                raise

        return self._block(self._engine, take)

    def attach(self, id: UUID | str) -> Block:
        """A block that renews a hold taken elsewhere. It closes nothing, so a retried task can attach again."""

        def take() -> Steps[BlockHold]:
            try:
                return (yield from entering.attach(self, to_hold_id(id).hex))
            except HoldkeeperError as error:
                describe_call(error, "attach", {"id": id})
                raise

        return self._block(self._engine, take)

    @operation
    def migrate(
        self,
        *,
        grant_app: Sequence[str] = (),
        grant_daemon: Sequence[str] = (),
        grant_spender: Sequence[str] = (),
        grant_reader: Sequence[str] = (),
        revoke: Sequence[str] = (),
    ) -> Steps[None]:
        """Install or upgrade the schema. It is idempotent, and safe from several nodes at once."""
        yield Task(
            lambda: migrate(
                self._database,
                grant_app=grant_app,
                grant_daemon=grant_daemon,
                grant_spender=grant_spender,
                grant_reader=grant_reader,
                revoke=revoke,
            )
        )

    @operation
    def run_tick(self) -> Steps[TickReport]:
        """Expire up to 500 lapsed holds. If a lease has lapsed, its worker first gets 5 s to renew it."""
        database = self._database
        report: TickReport = yield Task(
            lambda: run_tick(database, wait_out_grace(database) if self._gives_grace else "infinity").report
        )
        return report

    @operation
    def pending_holds(
        self,
        *,
        older_than: Duration | datetime,
        tenant: str | None = None,
        reference_prefix: str | None = None,
        limit: int = 200,
        after: Hold | str | None = None,
    ) -> Steps[list[Hold]]:
        """List open holds, oldest first. `tenant` matches any of a hold's budgets."""
        rows = yield Query(*Selection(older_than, tenant, reference_prefix, limit, after).query())
        return [hold_from_view(row) for row in rows[:limit]]

    @operation
    def reconcile_holds(
        self,
        *,
        older_than: Duration | datetime,
        reconciler: Reconciler | Unchanged | None = Unchanged.VALUE,
        timeout: Duration = 5,
        dry_run: bool = False,
        tenant: str | None = None,
        reference_prefix: str | None = None,
        limit: int = 200,
        after: Hold | str | None = None,
    ) -> Steps[ReconcileReport]:
        """Ask the host's policy about one page of open holds, and apply its decisions. A failure keeps the hold."""
        selection = Selection(older_than, tenant, reference_prefix, limit, after)
        chosen = self._reconciler if reconciler is Unchanged.VALUE else reconciler
        seconds = to_timeout(timeout)
        policy = None if chosen is None else prepare(chosen, self._database, seconds)
        runner, stop = self._engine().runner, threading.Event()
        report: ReconcileReport = yield Task(
            lambda: reconcile_page(self._database, runner, policy, selection, dry_run=dry_run, stop=stop),
            stop.set,
        )
        return report


class Ledger(_Ledger[HoldBlock], Blocking):
    """Budgets and holds on one database. Safe to share between threads and across a fork."""

    _block = HoldBlock

    def _answer(self, request: Request) -> Any:
        return self._engine().answer(request)

    def using(self, connection: psycopg.Connection[Any]) -> Transaction:
        """The calls on budgets and holds, in the transaction of `connection`."""
        return Transaction(connection)

    def close(self) -> None:
        """Send every cost, or raise `Unavailable`. Either way, end the connections and the policy's processes."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *details: object) -> None:
        self._close(has_failed=error_type is not None)


class AsyncLedger(_Ledger[AsyncHoldBlock], Awaiting):
    """`Ledger`, awaited. Its I/O runs on threads, so it is tied to no event loop."""

    _block = AsyncHoldBlock

    def _answer(self, request: Request) -> Awaitable[Any]:
        return self._engine().answer_async(request)

    def using(self, connection: psycopg.AsyncConnection[Any]) -> AsyncTransaction:
        """The calls on budgets and holds, in the transaction of `connection`."""
        return AsyncTransaction(connection)

    async def close(self) -> None:
        """Send every cost, or raise `Unavailable`. Either way, end the connections and the policy's processes."""
        await self._close_async()

    async def _close_async(self, has_failed: bool = False) -> None:
        if cancellation := await outlast_cancellation(in_background("close", lambda: self._close(has_failed))):
            raise cancellation

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, error_type: type[BaseException] | None, *details: object) -> None:
        await self._close_async(has_failed=error_type is not None)
