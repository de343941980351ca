"""The body of a metered reply, which notes its cost as it is read, and settles when it ends.

Nothing else refers to its block, so a reply that is dropped unread ends the block too. So does one that is kept and not
read: the block's deadline is extended only by a read, and for as long as a read waits for the provider.
"""

import os
import sys
import weakref
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, closing, suppress
from datetime import timedelta
from decimal import Decimal
from functools import cache
from typing import Any, Generic, TypeVar, cast

import httpx2

from holdkeeper.client.blocks import AsyncHoldBlock, HoldBlock
from holdkeeper.db.threads import PolledSet
from holdkeeper.llm.call import Call
from holdkeeper.llm.reply import Forwarder

Block = TypeVar("Block", HoldBlock, AsyncHoldBlock)


class _MeteredBody(Generic[Block]):
    _forwarder: Forwarder

    def __init__(self, call: Call, block: Block) -> None:
        self.call: Call = call
        self._block: Block = block
        self._has_ended: bool = False
        self._waits_for_provider: bool = True
        _open_bodies().add(weakref.ref(self))

    def note(self) -> None:
        if not self._has_ended:
            self._block.note(self.call.cost_to_note())

    def keep_alive(self) -> bool:
        """Extend the block's deadline while a read waits for the provider. False once the block has ended."""
        if self._waits_for_provider and not self._has_ended:
            self._block.note(0)  # which adds no cost
        return not self._has_ended

    def wrap(self, answer: httpx2.Response) -> httpx2.Response:
        """The provider's answer, with this as its body."""
        self.note()
        self._waits_for_provider = False
        self._answer, self._forwarder = answer, self.call.forwarder_for(answer)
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
        """httpx2 reads a response's `elapsed` from its stream."""
        return self._answer.elapsed

    def _feed(self, data: bytes) -> bytes:
        passed = self._forwarder.feed(data)
        self.note()
        self._waits_for_provider = False
        return passed

    def _rest(self) -> bytes:
        self._waits_for_provider = False
        return self._forwarder.finish()

    @property
    def _must_read_before_closing(self) -> bool:
        """An answer that is no stream has been written and billed whole, and its usage is at its end."""
        is_interrupted = not isinstance(sys.exception(), Exception | None)
        return not (self.call.is_stream or self._answer.is_stream_consumed or is_interrupted)

    def _last_cost(self, is_billed: bool) -> Decimal | None:
        """None if the block has been ended already."""
        if self._has_ended:
            return None
        self._has_ended = True
        self.call.remember()
        return self.call.cost() if is_billed else Decimal(0)


@cache
def _open_bodies() -> PolledSet[weakref.ref[_MeteredBody[Any]]]:
    def visit(member: weakref.ref[_MeteredBody[Any]], now: float) -> None:
        if not ((body := member()) and body.keep_alive()):
            bodies.take(member)

    bodies = PolledSet("llm", 0.25, visit)
    return bodies


os.register_at_fork(after_in_child=_open_bodies.cache_clear)  # a child has none of its parent's threads


class Body(_MeteredBody[HoldBlock], httpx2.SyncByteStream):
    def __iter__(self) -> Iterator[bytes]:
        self._waits_for_provider = True
        try:
            for data in self._answer.iter_bytes():
                passed = self._feed(data)
                if self.call.reply.is_over:  # the caller may never come back for more
                    self.end()
                yield passed
                self._waits_for_provider = True
        except Exception:
            yield self._rest()
            raise
        yield self._rest()

    def close(self) -> None:
        try:
            with closing(self._answer), suppress(httpx2.RequestError):
                if self._must_read_before_closing:
                    for _ in self:
                        pass
        finally:
            self._rest()
            self.end()

    def end(self, *, is_billed: bool = True) -> None:
        if (cost := self._last_cost(is_billed)) is not None and not sys.is_finalizing():
            self._block.end(cost)


class AsyncBody(_MeteredBody[AsyncHoldBlock], httpx2.AsyncByteStream):
    async def __aiter__(self) -> AsyncIterator[bytes]:
        self._waits_for_provider = True
        try:
            async for data in self._answer.aiter_bytes():
                passed = self._feed(data)
                if self.call.reply.is_over:  # the caller may never come back for more
                    await self.end()
                yield passed
                self._waits_for_provider = True
        except Exception:
            yield self._rest()
            raise
        yield self._rest()

    async def aclose(self) -> None:
        try:
            async with aclosing(self._answer):
                with suppress(httpx2.RequestError):
                    if self._must_read_before_closing:
                        async for _ in self:
                            pass
        finally:
            self._rest()
            await self.end()

    async def end(self, *, is_billed: bool = True) -> None:
        if (cost := self._last_cost(is_billed)) is not None:
            await self._block.end(cost)
