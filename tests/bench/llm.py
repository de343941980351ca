"""A stream through OpenAI's SDK on a metered client, against the same on the SDK's own client."""

import multiprocessing
import statistics
import time
from contextlib import contextmanager

from support import migrated, provider_formats
from support.provider import Provider, Reply, frame
from support.sdks import REQUESTS

from holdkeeper import Ledger, llm
from holdkeeper.local import LocalPostgres

LENGTHS = (1000, 10_000, 100_000)
_FIRST_TOKENS_IN_A_TURN = 50


def streams(rounds):
    """For each measure: its median seconds unmetered, and metered."""
    import openai

    with LocalPostgres() as server, Ledger(migrated(server.create_database())) as ledger, _provider() as base_url:
        ledger.set_budget("acme", cap=10**6)
        clients = [
            openai.OpenAI(base_url=base_url, api_key="mock", http_client=http_client)
            for http_client in (
                openai.DefaultHttpxClient(trust_env=False),
                llm.metered_client(ledger, "acme", trust_env=False),
            )
        ]

        def in_turns(turns, measure):
            seconds = [[measure(client) for client in clients] for _ in range(turns + 1)][1:]
            return map(statistics.median, zip(*seconds, strict=True))

        yield "The first token", *in_turns(rounds * _FIRST_TOKENS_IN_A_TURN, lambda client: _stream(client, 1)[0])
        yield "A stream of 10,000 chunks", *in_turns(rounds, lambda client: _stream(client, 10_000)[1])


def per_chunk(rounds):
    """For each length of stream: the median processor seconds that metering takes for a chunk, with no network."""
    import httpx2

    with LocalPostgres() as server, Ledger(migrated(server.create_database())) as ledger:
        ledger.set_budget("acme", cap=10**6)
        request = REQUESTS["chat"] | {"stream": True}
        _, [chunk], _ = provider_formats.chat_stream(
            {**request, "stream_options": {"include_usage": True}}, Reply(["a"])
        )

        def seconds(length):
            transport = httpx2.MockTransport(lambda _: httpx2.Response(200, content=iter([frame(chunk)] * length)))
            client = llm.metered_client(ledger, "acme", transport=transport)
            with client, client.stream("POST", "http://127.0.0.1/chat/completions", json=request) as reply:
                started = time.thread_time()
                assert sum(1 for _ in reply.iter_bytes()) == length
                return (time.thread_time() - started) / length

        turns = [list(map(seconds, LENGTHS)) for _ in range(rounds)]
        return list(zip(LENGTHS, map(statistics.median, zip(*turns, strict=True)), strict=True))


def _stream(client, length):
    """The seconds until its first text, and until its end."""
    started = time.perf_counter()
    chunks = client.chat.completions.create(**REQUESTS["chat"], stream=True, seed=length)
    next(chunk for chunk in chunks if chunk.choices[0].delta.content)
    first = time.perf_counter()
    assert sum(1 for _ in chunks) == length
    return first - started, time.perf_counter() - started


class _SizedProvider(Provider):
    def reply_to(self, request):
        """As many chunks as the request's `seed`."""
        return Reply([" word"] * request.json["seed"])


def _serve(pipe):
    with _SizedProvider() as provider:
        pipe.send(provider.openai_url)
        pipe.recv()


@contextmanager
def _provider():
    """In a process of its own, so that it does not take turns with the client's threads."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=[theirs], daemon=True)
    process.start()
    try:
        yield ours.recv()
    finally:
        process.kill()
        process.join()
