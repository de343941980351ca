"""Start the loops, each on its own thread, and stop them.

The main thread only waits for a signal, so it can end the process on time whatever the others are waiting for.
"""

import os
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TextIO

from holdkeeper.audit import relay
from holdkeeper.daemon import budget_gauges, endpoints, relay_loop, webhook_loop
from holdkeeper.daemon.chores import CHORES, ChoreLoop
from holdkeeper.daemon.contact import Contact
from holdkeeper.daemon.log_queue import LogQueue
from holdkeeper.daemon.logs import log, send_logs_to
from holdkeeper.daemon.metrics import Metrics
from holdkeeper.daemon.policy_loop import PolicyLoop
from holdkeeper.daemon.settings import Settings
from holdkeeper.daemon.state import State
from holdkeeper.daemon.tick_loop import TickLoop
from holdkeeper.db import schema
from holdkeeper.db.connection import Database
from holdkeeper.db.threads import in_background, start_thread
from holdkeeper.errors import InvalidInput, SchemaError

# The steps of a shutdown, which together stay under 5 s.
_FINISH_SECONDS = 1
_CANCEL_SECONDS = 0.6  # for each of two tries
_SIGN_OFF_SECONDS = 1
_WEBHOOK_SECONDS = webhook_loop.FINISH_SECONDS + 0.8  # at the same time as the steps above
_LOG_SECONDS = 0.7
_LAST_RESORT_SECONDS = 4


class Daemon:
    def __init__(self, url: str | None, settings: Settings, logs: TextIO) -> None:
        self._log_queue = LogQueue(logs)
        send_logs_to(logs, self._log_queue, settings.without_secrets)
        metrics = Metrics(lost_log_lines=lambda: self._log_queue.lost_lines)
        # A retry would hide a break in contact, after which leases need their grace.
        self._state = State(settings, Database(url, retry=False, size=2, may_grow=False), metrics)
        self._contact = Contact(self._state)
        self._tick_loop = TickLoop(self._state, self._contact)
        self._policies = [PolicyLoop(self._state, url, *policy) for policy in settings.policies.items()]
        self._chores = [ChoreLoop(self._state, url, chore) for chore in CHORES]
        self._webhook_loop = settings.webhook and webhook_loop.WebhookLoop(self._state, url, settings.webhook)
        self._delivering: Future[None] | None = None
        self._relay: relay.Relay | None = None
        self._loops: list[Future[None]] = []

    def run(self, received: Callable[[], signal.Signals | None]) -> None:
        """Return once `received` gives a signal. Raise only for a setting that turns out to be wrong."""
        self._start("contact", self._contact.run)
        self._start("sweep", self._run_ticks)
        while not received() and not any(loop.done() for loop in self._loops):
            time.sleep(0.05)

        last_resort = threading.Timer(_LAST_RESORT_SECONDS, os._exit, [0])  # in case a step overruns
        last_resort.start()
        try:
            ended_early = [loop for loop in self._loops if loop.done()]
            self._shut_down()
            for loop in ended_early:
                loop.result()
            log.info("process_shutdown", signal=getattr(received(), "name", None))
        finally:
            self._log_queue.wait_until_written(_LOG_SECONDS)
            last_resort.cancel()

    def _start(self, name: str, loop: Callable[[], None]) -> None:
        self._loops.append(in_background(name, loop))

    def _run_ticks(self) -> None:
        settings = self._state.settings
        metrics_address = endpoints.serve(settings.metrics_address, self._tick_loop.problem)
        log.info(
            "process_start",
            pid=os.getpid(),
            tick_seconds=settings.tick_seconds,
            catch_up=settings.catch_up,
            metrics_address=metrics_address,
            webhook=settings.webhook and ("signed" if settings.webhook.key else "unsigned"),
        )
        for policy in self._policies:
            policy.check()
        self._tick_loop.run(before_first_tick=self._start_other_loops, after_tick=self._after_tick)

    def _after_tick(self) -> None:
        if at := self._contact.touched_at:
            for chore in self._chores:
                chore.after_tick(at)

    def _start_other_loops(self) -> None:
        state = self._state
        kind = state.database.kind()
        if self._policies or state.settings.budget_prefixes:
            try:
                schema.check_has_ledger(kind)
            except SchemaError as error:
                raise InvalidInput(str(error)) from None
        for policy in self._policies:
            policy.record_cover()

        command = state.settings.relay_command
        if command is False:
            start_thread("relay", lambda: relay_loop.retire(state, self._contact))
        elif command is not True or kind == "gateway":
            self._relay = relayer = relay.Relay(
                state.database, state.id, relay.GATEWAY_WRITER if command is True else command
            )
            self._start("relay", lambda: relay_loop.keep_relaying(state, self._contact, relayer))
        for policy in self._policies:
            self._start("policy", policy.run)
        if kind == "ledger":
            for chore in self._chores:
                start_thread("chore", chore.run)
            if state.settings.budget_prefixes:
                state.metrics.add_budget_gauges()
                start_thread("budget gauges", lambda: budget_gauges.keep_reading(state))
            if self._webhook_loop:
                self._delivering = in_background("webhook", self._webhook_loop.run)
        elif self._webhook_loop:
            log.warning("webhook_unused", reason="A gateway's database has no events.")

    def _shut_down(self) -> None:
        state = self._state
        state.stop.set()
        stopped_at = time.monotonic()
        for policy in self._policies:
            policy.close()
        wait(self._loops, _FINISH_SECONDS)
        if self._relay:
            self._relay.kill_writer()
        # The server would go on sweeping after we exit. A cancelled sweep still seals, which may need a second cancel.
        for _ in range(2):
            if wait(self._loops, 0).not_done:
                start_thread("cancel", lambda: state.database.cancel_running(_CANCEL_SECONDS))
                wait(self._loops, _CANCEL_SECONDS)
        wait([in_background("sign-off", self._sign_off), in_background("push", state.metrics.close)], _SIGN_OFF_SECONDS)
        if self._delivering:
            wait([self._delivering], stopped_at + _WEBHOOK_SECONDS - time.monotonic())

    def _sign_off(self) -> None:
        with self._state.database as database:
            database.rows("SELECT holdkeeper.forget_daemon(%s)", [self._state.id], timeout=_SIGN_OFF_SECONDS)
