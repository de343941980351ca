"""What the outbox keeps for one hold, adjustment or withdrawal."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from decimal import Decimal
from typing import TypeAlias

from holdkeeper.client.late_holds import found_id, is_anothers_release, on_found_hold
from holdkeeper.client.repeats import as_python, unreserved_as_python
from holdkeeper.client.tickets import Call
from holdkeeper.db.results import Result

COSTS = frozenset({"progress", "settle", "adjust"})

Subject: TypeAlias = tuple[str, ...]


def subject_of(call: Call) -> Subject:
    if "hold_id" not in call:
        return call["op"], call.get("tenant", ""), call["reference"]
    return ("withdraw" if call["op"] == "withdraw" else "hold"), call["hold_id"]


@dataclass(slots=True)
class Entry:
    """Its calls are sent one at a time, in order."""

    subject: Subject
    calls: list[Call] = field(default_factory=list)
    late_reserve: Call | None = None  # for an unreserved block, whose calls have no hold until this has found one
    on_done: Callable[[], None] | None = None
    size: int = 0  # in bytes, of what its caller chose
    found_id: str | None = None  # the late reserve's answer

    @property
    def next_call(self) -> Call:
        return self.late_reserve if self.late_reserve and not self.found_id else self.calls[0]

    def as_sent(self, call: Call) -> Call:
        return on_found_hold(call, self.found_id) if self.found_id else call

    @property
    def has_cost(self) -> bool:
        return any(call["op"] in COSTS for call in self.calls)

    def contradicts(self, call: Call) -> bool:
        return call["op"] in ("settle", "adjust") and any(
            kept["op"] == call["op"] and Decimal(kept["amount"]) != Decimal(call["amount"]) for kept in self.calls
        )

    def add(self, calls: list[Call], late_reserve: Call | None) -> None:
        if late_reserve and not self.late_reserve:
            self.late_reserve = late_reserve
            self.size += _size(late_reserve)
        for call in calls:
            self.calls = _merged(self.calls, call)
            if any(kept is call for kept in self.calls):
                self.size += _size(call)

    def on_taken(self, call: Call, result: Result) -> None:
        if call is self.late_reserve:
            self.found_id = found_id(result)
        self.calls = [kept for kept in self.calls if kept is not call]
        if self.found_id and self.calls and is_anothers_release(self.calls[0], self.found_id):
            self.calls = []

    def take_refused(self, call: Call) -> "Entry":
        """Remove the call, and those that depend on it."""
        refused = self.calls if call is self.late_reserve else [call]
        self.calls = [kept for kept in self.calls if kept not in refused]
        return Entry(self.subject, refused, self.late_reserve)

    def as_python(self) -> list[str]:
        """The lines that repeat it."""
        if self.late_reserve:
            return [unreserved_as_python(self.late_reserve, self.calls)]
        return [as_python(call) for call in self.calls]


def _size(call: Call) -> int:
    """As Python stores it, which for metadata can be many times the length of its JSON."""
    values = [call[name] for name in ("tenant", "reference", "also", "metadata", "note") if call.get(name)]
    for value in values:  # which grows as containers are met
        if isinstance(value, dict):
            values += [*value, *value.values()]
        elif isinstance(value, list):
            values += value
    return sum(map(sys.getsizeof, values))


def _merged(kept: list[Call], call: Call) -> list[Call]:
    """The fewest calls that record the same cost: for a hold, its settle, or else its highest total and its release."""
    by_op = {earlier["op"]: earlier for earlier in kept}
    if "settle" in by_op:
        return kept
    if call["op"] == "progress":
        if "progress" in by_op and Decimal(by_op["progress"]["amount"]) >= Decimal(call["amount"]):
            return kept
        return [call, *(earlier for earlier in kept if earlier["op"] != "progress")]
    if call["op"] == "release":
        return kept if "release" in by_op else [*kept, call]
    return [call]
