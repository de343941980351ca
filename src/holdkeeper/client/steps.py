"""How one implementation serves both clients.

Each call is a generator that yields requests and is sent their answers. It does no I/O itself: the object that it is
called on performs the requests, by blocking or by awaiting, on the ledger's connections or on the caller's.
"""

import functools
import inspect
from collections.abc import Awaitable, Callable, Coroutine, Generator
from dataclasses import dataclass
from types import MethodType
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeAlias, TypeVar, overload

from holdkeeper.client.outage import Silence
from holdkeeper.client.repeats import describe_call, needs_description
from holdkeeper.client.tickets import Call
from holdkeeper.db.session import Params
from holdkeeper.errors import HoldkeeperError

P = ParamSpec("P")
T = TypeVar("T")


@dataclass(slots=True)
class Change:
    """A call that changes money or settings. Its answer is one result."""

    call: Call
    unconfirmed: int = 0  # attempts at it that went unanswered; the engine adds its own
    # Its caller's own repeat would get another reference, so sending it on for them could charge twice.
    has_minted_reference: bool = False
    outage: Silence | None = None  # the one for which the engine did not send it
    # An awaited reserve that fails is then taken back, as a cancelled one is, in case it did apply.
    withdraws_on_failure: bool = False


@dataclass(slots=True)
class Query:
    """A statement that only reads. Its answer is a list of rows as dictionaries."""

    sql: str
    params: Params


@dataclass(slots=True)
class Task:
    """Work that blocks for a while. Its answer is what it returns; `abandon` tells it that nobody waits any more."""

    work: Callable[[], Any]
    abandon: Callable[[], None] = lambda: None


Request: TypeAlias = Change | Query | Task
Steps: TypeAlias = Generator[Request, Any, T]


class Blocking:
    def _answer(self, request: Request) -> Any:
        raise NotImplementedError


class Awaiting:
    def _answer(self, request: Request) -> Awaitable[Any]:
        raise NotImplementedError


def run(steps: Steps[T], answer: Callable[[Request], Any]) -> T:
    """The twin of `run_async`. Driving that one instead would slow each blocking call."""
    try:
        request = next(steps)
        while True:
            try:
                reply = answer(request)
            except Exception as error:
                request = steps.throw(error)
            else:
                request = steps.send(reply)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]


async def run_async(steps: Steps[T], answer: Callable[[Request], Awaitable[Any]]) -> T:
    try:
        request = next(steps)
        while True:
            try:
                reply = await answer(request)
            except Exception as error:
                request = steps.throw(error)
            else:
                request = steps.send(reply)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]


class operation(Generic[P, T]):
    """Makes a generator method an ordinary method of a `Blocking` object, and a coroutine of an `Awaiting` one."""

    def __init__(self, method: Callable[Concatenate[Any, P], Steps[T]]) -> None:
        self._method = method
        functools.update_wrapper(self, method)  # type: ignore[arg-type]

        @functools.wraps(method)
        def blocking(owner: Blocking, /, *args: P.args, **kwargs: P.kwargs) -> T:
            try:
                return run(method(owner, *args, **kwargs), owner._answer)
            except HoldkeeperError as error:
                self._describe(error, owner, *args, **kwargs)
                raise

        @functools.wraps(method)
        async def awaiting(owner: Awaiting, /, *args: P.args, **kwargs: P.kwargs) -> T:
            try:
                return await run_async(method(owner, *args, **kwargs), owner._answer)
            except HoldkeeperError as error:
                self._describe(error, owner, *args, **kwargs)
                raise

        self._blocking = blocking
        self._awaiting = awaiting

    def steps(self, owner: object, /, *args: P.args, **kwargs: P.kwargs) -> Steps[T]:
        """The call itself, for another call to `yield from`."""
        try:
            return (yield from self._method(owner, *args, **kwargs))
        except HoldkeeperError as error:
            self._describe(error, owner, *args, **kwargs)
            raise

    def _describe(self, error: HoldkeeperError, owner: object, /, *args: P.args, **kwargs: P.kwargs) -> None:
        if needs_description(error):
            _, *arguments = inspect.signature(self._method).bind(owner, *args, **kwargs).arguments.items()
            describe_call(error, self._method.__name__, dict(arguments))

    @overload
    def __get__(self, owner: None, owner_type: type) -> Self: ...
    @overload
    def __get__(self, owner: Blocking, owner_type: type) -> Callable[P, T]: ...
    @overload
    def __get__(self, owner: Awaiting, owner_type: type) -> Callable[P, Coroutine[Any, Any, T]]: ...
    def __get__(self, owner: object, owner_type: type) -> object:
        if owner is None:
            return self
        return MethodType(self._awaiting if isinstance(owner, Awaiting) else self._blocking, owner)
