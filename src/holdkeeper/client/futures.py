"""Await work that runs on a thread, and that goes on if the waiting task is cancelled."""

import asyncio
from concurrent.futures import Future


async def all_done(futures: list[Future[None]], timeout: float) -> bool:
    waiting = [asyncio.wrap_future(future) for future in futures]
    try:
        return not (await asyncio.wait(waiting, timeout=timeout))[1]
    finally:
        for future in waiting:
            future.cancel()  # or a late result would try to wake a loop that has closed


async def outlast_cancellation(work: Future[None]) -> asyncio.CancelledError | None:
    """Wait until `work` is done, and return the cancellation that came meanwhile, if any."""
    done = asyncio.wrap_future(work)
    cancellation = None
    while not done.done():
        try:
            await asyncio.wait([done])
        except asyncio.CancelledError as error:
            cancellation = error
    if cancellation and done.exception():
        cancellation.__cause__ = done.exception()
    elif not cancellation:
        done.result()
    return cancellation
