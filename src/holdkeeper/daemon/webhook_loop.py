"""The loop that delivers events. It has its own connection and a thread for each request, so it delays nothing else."""

import math
import time
from collections import defaultdict
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus

from holdkeeper.daemon.logs import log
from holdkeeper.daemon.state import State, error_fields
from holdkeeper.db.connection import Database
from holdkeeper.db.threads import in_background
from holdkeeper.errors import HoldkeeperError
from holdkeeper.events import store
from holdkeeper.events.post import REQUEST_SECONDS, post
from holdkeeper.events.webhook import Webhook

# Up to _AT_ONCE requests are sent at a time, not counting those older than _SLOW_SECONDS, and _MOST_OPEN in all.
# Retries start only while fewer than half of _MOST_OPEN are open, so that they cannot hold up new events.
_AT_ONCE = 8
_SLOW_SECONDS = 0.25
_MOST_OPEN = 100
_LONGEST_QUIET_SECONDS = 60  # for which a 429 holds back all events

_POLL_SECONDS = 0.5
_MEASURE_EVERY_SECONDS = 2
_DATABASE_SECONDS = 5
_CLAIM_SECONDS = REQUEST_SECONDS + 2 * _DATABASE_SECONDS  # the request, and two attempts to record its result
FINISH_SECONDS = 2  # at shutdown, for the requests that are open


@dataclass(frozen=True, slots=True)
class _Attempt:
    claim: store.Claim
    started: float


class WebhookLoop:
    def __init__(self, state: State, url: str | None, webhook: Webhook) -> None:
        self._state = state
        self._webhook = webhook
        self._database = Database(url, timeout=_DATABASE_SECONDS, retry=False, size=1)
        self._attempts: dict[Future[store.Outcome], _Attempt] = {}  # each stays until its result is in the database
        self._claim_at = self._measure_at = self._quiet_until = -math.inf
        self._may_have_more = False  # the last claim got all that it asked for

    def run(self) -> None:
        stop = self._state.stop
        with suppress(HoldkeeperError):  # if this fails, events are retried when they are due
            store.retry_now(self._database)
        last_error = None
        while not stop.is_set():
            try:
                self._record_ended()
                self._measure()
                self._start_due()
                last_error = None
            except Exception as error:
                if str(error) != last_error and not stop.is_set():
                    log.warning("webhook_loop_failed", **error_fields(error))
                last_error = str(error)
                stop.wait(1)
            else:
                self._wait_for_work()
        wait(self._attempts, FINISH_SECONDS)
        with suppress(HoldkeeperError), self._database:  # the claims then run out by themselves
            self._record_ended(with_open=True)

    def _recent(self) -> list[Future[store.Outcome]]:
        slow_before = time.monotonic() - _SLOW_SECONDS
        return [sending for sending, attempt in self._attempts.items() if attempt.started > slow_before]

    def _room(self) -> int:
        if time.monotonic() < self._quiet_until:
            return 0
        return min(_AT_ONCE - len(self._recent()), _MOST_OPEN - len(self._attempts))

    def _start_due(self) -> None:
        now, room = time.monotonic(), self._room()
        is_time = now >= self._claim_at or (self._may_have_more and room > 0)
        if not is_time or self._state.stop.is_set():
            return
        with_retries = len(self._attempts) < _MOST_OPEN // 2
        claims = store.claim(self._database, room, with_retries=with_retries, seconds=_CLAIM_SECONDS)
        self._may_have_more, self._claim_at = len(claims) == room, now + _POLL_SECONDS
        for claim in claims:
            if claim.is_given_up:
                log.error("event_given_up", event_id=claim.event.id, attempts=claim.attempt)
            else:
                # The deadline counts from before the claim. So a daemon that was paused until its claim ran out
                # does not send an event that another daemon has claimed since.
                sending = in_background("webhook", partial(self._send, claim, now + REQUEST_SECONDS))
                self._attempts[sending] = _Attempt(claim, time.monotonic())

    def _send(self, claim: store.Claim, deadline: float) -> store.Outcome:
        try:
            answer = post(self._webhook, claim.event, deadline)
        except Exception as error:  # its message may quote the URL
            return store.Outcome(claim, f"The request could not be made ({type(error).__name__}).")
        if answer.status == HTTPStatus.TOO_MANY_REQUESTS:
            seconds = min(answer.retry_after, _LONGEST_QUIET_SECONDS)
            self._quiet_until = max(self._quiet_until, time.monotonic() + seconds)
        return store.Outcome(claim, None if answer.is_delivered else answer.summary, answer.retry_after)

    def _wait_for_work(self) -> None:
        if self._may_have_more and self._room():
            return
        if self._attempts:  # wait for all the recent ones, so that one commit records them
            wait(self._recent() or self._attempts, _SLOW_SECONDS / 4)
        else:
            self._state.stop.wait(self._claim_at - time.monotonic())

    def _record_ended(self, *, with_open: bool = False) -> None:
        stopped = "The daemon stopped before the receiver answered."
        ended = {
            sending: sending.result() if sending.done() else store.Outcome(attempt.claim, stopped)
            for sending, attempt in self._attempts.items()
            if with_open or sending.done()
        }
        if not ended:
            return
        store.finish(self._database, list(ended.values()))
        ids_by_error = defaultdict(list)
        for sending, outcome in ended.items():
            del self._attempts[sending]
            ids_by_error[outcome.error].append(outcome.claim.event.id)
        for error, ids in ids_by_error.items():
            self._state.metrics.count_webhook_attempts(len(ids), "failed" if error else "delivered")
            if error:
                log.warning("event_delivery_failed", event_ids=ids, error=error)
            else:
                log.info("events_delivered", event_ids=ids)

    def _measure(self) -> None:
        if time.monotonic() >= self._measure_at:
            self._state.metrics.undelivered_seconds = store.delivery(self._database).oldest_pending_seconds
            self._measure_at = time.monotonic() + _MEASURE_EVERY_SECONDS
