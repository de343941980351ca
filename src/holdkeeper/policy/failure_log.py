"""Log the failures of one pass of a policy: each distinct error once, with a count of its holds."""

import logging
import re
import time
from collections.abc import Hashable
from dataclasses import dataclass
from uuid import UUID

from holdkeeper.model import Hold, Outcome

_log = logging.getLogger("holdkeeper")

_PLACE = re.compile(r'^ +File ".*', re.MULTILINE)  # in a traceback
_MOST_DISTINCT_ERRORS = 20  # further ones are told apart only by their reason
_WRITE_EVERY_SECONDS = 30  # a pass can take hours


@dataclass(slots=True)
class _Error:
    first_hold_id: UUID
    reason: str | None
    text: str  # the cause on its first line, then any traceback
    holds: int = 0
    logged_holds: int = 0


class FailureLog:
    def __init__(self, policy_name: str | None) -> None:
        self._policy_name = policy_name
        self._errors: dict[Hashable, _Error] = {}
        self._written_at = time.monotonic()

    def add(self, outcome: Outcome, detail: str | None) -> None:
        if outcome.is_failure:
            key: Hashable = outcome.reason, _signature(detail or "", outcome.hold)
            if key not in self._errors and len(self._errors) >= _MOST_DISTINCT_ERRORS:
                key = outcome.reason
            self._errors.setdefault(key, _Error(outcome.hold.id, outcome.reason, detail or "")).holds += 1
        if time.monotonic() >= self._written_at + _WRITE_EVERY_SECONDS:
            self.write()

    def write(self) -> None:
        """Log each error whose count has grown. The traceback is logged only the first time."""
        for error in self._errors.values():
            if error.holds > error.logged_holds:
                fields = {
                    "holds": error.holds,
                    "hold_id": str(error.first_hold_id),
                    "policy": self._policy_name,
                    "reason": error.reason,
                    "error": error.text.partition("\n")[0] if error.logged_holds else error.text,
                }
                _log.warning(
                    "Hold %(hold_id)s stays open (%(reason)s, policy %(policy)s, %(holds)s like it in all): %(error)s",
                    fields,
                    extra={"event": "policy_hold_failed", **fields},
                )
                error.logged_holds = error.holds
        self._written_at = time.monotonic()


def _signature(text: str, hold: Hold) -> Hashable:
    """What makes two errors the same: the traceback's places, and the words that have no digit and name no hold."""
    names = [hold.reference, hold.tenant, *hold.also]
    own_words = set(_words(f"{hold.id} {hold.id.hex} {' '.join(names)} {names!r} {[*hold.metadata.values()]!r}"))
    words = _words(_PLACE.sub("", text))
    return *_PLACE.findall(text), *(word for word in words if word.isalpha() and word not in own_words)


def _words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", text)
