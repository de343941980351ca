"""Take back a reserve whose caller has gone, since nobody would learn of its hold or close it."""

import threading
from concurrent.futures import Future
from dataclasses import dataclass, field

from holdkeeper.client.outbox import Outbox
from holdkeeper.client.tickets import Call, Ticket
from holdkeeper.db.threads import PolledSet
from holdkeeper.errors import Unavailable


@dataclass(eq=False)
class _Withdrawal:
    reserve: Ticket
    done: Future[None] = field(default_factory=Future)
    has_begun: bool = False


class Withdrawals:
    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox
        self._lock = threading.Lock()
        self._by_reference: dict[tuple[str, str], list[Future[None]]] = {}
        self._waiting = PolledSet("withdrawal", 0.01, self._advance)
        self._none_waiting = threading.Condition()

    def start(self, reserve: Ticket) -> Future[None]:
        """The future is done once the reserve has left nothing behind, and no attempt at it can still apply."""
        withdrawal = _Withdrawal(reserve)
        withdrawal.done.set_running_or_notify_cancel()  # so that no waiter's cancellation reaches it
        with self._lock:
            self._by_reference.setdefault(reference_of(reserve.call), []).append(withdrawal.done)
        self._waiting.add(withdrawal)
        return withdrawal.done

    def in_the_way_of(self, reserve: Call) -> list[Future[None]]:
        """The withdrawals that must be done before this reserve can take a fresh hold."""
        return list(self._by_reference.get(reference_of(reserve), ())) if self._by_reference else []

    def hand_over(self, timeout: float) -> None:
        """Wait until the outbox has every withdrawal's last call."""
        with self._none_waiting:
            self._none_waiting.wait_for(lambda: not self._waiting.members, timeout)

    def _advance(self, withdrawal: _Withdrawal, now: float) -> None:
        reserve = withdrawal.reserve
        if not reserve.is_done and now < reserve.deadline:
            return
        call = {name: reserve.call.get(name) for name in ("hold_id", "tenant", "reference", "actor")}
        call["op"] = "withdraw"
        if now < min(reserve.may_apply_until, reserve.deadline):
            # An attempt that the network holds back could still take the hold, so this call is not the last.
            if not withdrawal.has_begun:
                withdrawal.has_begun = True
                self._outbox.keep(call)
            return
        if _may_have_applied(reserve):
            self._outbox.keep(call, on_done=lambda: self._finish(withdrawal))
        else:
            self._finish(withdrawal)
        self._waiting.discard(withdrawal)
        with self._none_waiting:
            self._none_waiting.notify_all()

    def _finish(self, withdrawal: _Withdrawal) -> None:
        reference = reference_of(withdrawal.reserve.call)
        with self._lock:
            self._by_reference[reference].remove(withdrawal.done)
            if not self._by_reference[reference]:
                del self._by_reference[reference]
        withdrawal.done.set_result(None)


def reference_of(reserve: Call) -> tuple[str, str]:
    return reserve["tenant"], reserve["reference"]


def _may_have_applied(reserve: Ticket) -> bool:
    """False if it was dropped from the queue with no attempt left unanswered."""
    return bool(reserve.result or reserve.unconfirmed or not reserve.is_done or isinstance(reserve.error, Unavailable))
