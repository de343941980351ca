"""The body of a metered reply, which notes its cost as it is read, and settles when it ends.

Nothing else keeps its block, so a reply that is dropped unread ends the block too.
"""

import sys
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import wait
from datetime import timedelta
from decimal import Decimal
from typing import Generic, TypeVar, cast

import httpx2

from holdkeeper.client.blocks import AsyncHoldBlock, HoldBlock
from holdkeeper.db.threads import in_background
from holdkeeper.llm.call import Call

Block = TypeVar("Block", HoldBlock, AsyncHoldBlock)

_GENERATOR_EXIT_SECONDS = 1


class _MeteredBody(Generic[Block]):
    def __init__(self, call: Call, block: Block) -> None:
        self.call = call
        self._block: Block = block
        self._has_ended = False

    def note(self) -> None:
        """This also puts off the block's deadline."""
        if not self._has_ended:
            self._block.note(self.call.cost_to_note())

    def wrap(self, answer: httpx2.Response) -> httpx2.Response:
        """The provider's answer, with this as its body."""
        self.note()
        self._answer, self._relay = answer, self.call.relay_for(answer)
        headers = httpx2.Headers(answer.headers)
        if headers.pop("content-encoding", None) or self.call.hides_usage:  # the caller gets other bytes than came
            headers.pop("content-length", None)
        return httpx2.Response(
            answer.status_code,
            headers=headers,
            stream=cast(httpx2.SyncByteStream, self),
            request=answer.request,
            extensions=answer.extensions,
            history=answer.history,
            default_encoding=answer.default_encoding,
        )

    @property
    def elapsed(self) -> timedelta:
        """Where a response looks for its own."""
        return self._answer.elapsed

    def _feed(self, data: bytes) -> bytes:
        passed = self._relay.feed(data)
        self.note()
        return passed

    def _last_cost(self, is_billed: bool) -> Decimal | None:
        """None if the block has been ended already."""
        if self._has_ended:
            return None
        self._has_ended = True
        return self.call.cost() if is_billed else Decimal(0)


class Body(_MeteredBody[HoldBlock], httpx2.SyncByteStream):
    def __iter__(self) -> Iterator[bytes]:
        try:
            for data in self._answer.iter_bytes():
                passed = self._feed(data)
                if self.call.reply.is_over:  # the caller may never come back for more
                    self.end()
                yield passed
        except Exception:
            yield self._relay.finish()
            raise
        yield self._relay.finish()

    def close(self) -> None:
        try:
            self._answer.close()
        finally:
            self._relay.finish()
            self.end()

    def end(self, *, is_billed: bool = True) -> None:
        if (cost := self._last_cost(is_billed)) is None or sys.is_finalizing():
            return
        if isinstance(sys.exception(), GeneratorExit):
            # The garbage collector closes a generator on any thread, even one that the settle would wait for.
            wait([in_background("end", lambda: self._block.end(cost))], _GENERATOR_EXIT_SECONDS)
        else:
            self._block.end(cost)


class AsyncBody(_MeteredBody[AsyncHoldBlock], httpx2.AsyncByteStream):
    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            async for data in self._answer.aiter_bytes():
                passed = self._feed(data)
                if self.call.reply.is_over:  # the caller may never come back for more
                    await self.end()
                yield passed
        except Exception:
            yield self._relay.finish()
            raise
        yield self._relay.finish()

    async def aclose(self) -> None:
        try:
            await self._answer.aclose()
        finally:
            self._relay.finish()
            await self.end()

    async def end(self, *, is_billed: bool = True) -> None:
        if (cost := self._last_cost(is_billed)) is not None:
            await self._block.end(cost)
