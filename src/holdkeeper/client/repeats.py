"""Tell a caller how to repeat a call that failed."""

from typing import Any
from uuid import UUID

from holdkeeper.client.tickets import Call
from holdkeeper.db.results import REFUSALS
from holdkeeper.errors import HoldkeeperError

MARKER = "To repeat it:"

# For each call that the ledger makes on a caller's behalf: its Python arguments, and the fields that carry them.
_ARGUMENTS = {
    "progress": {"id": "hold_id", "total": "amount"},
    "settle": {"id": "hold_id", "actual": "amount"},
    "release": {"id": "hold_id", "reason": "note"},
    "adjust": {name: name for name in ("tenant", "amount", "reference", "note", "also", "metadata")},
}


def needs_description(error: HoldkeeperError) -> bool:
    return error.operation is None and not isinstance(error, REFUSALS)


def describe_call(error: HoldkeeperError, name: str, arguments: dict[str, Any]) -> None:
    """Put on the error what is needed to repeat the call, such as a reference that was minted for it."""
    if needs_description(error):
        error.operation = name
        error.arguments = arguments | ({"reference": error.reference} if error.reference else {})


def arguments_of(call: Call) -> dict[str, Any]:
    arguments = {name: call[field] for name, field in _ARGUMENTS[call["op"]].items() if call.get(field) is not None}
    if "id" in arguments:
        arguments["id"] = str(UUID(arguments["id"]))
    return arguments


def as_python(call: Call) -> str:
    """One line that can be run as it is. `repr` keeps users' text from breaking out of it."""
    return _python(call["op"], arguments_of(call))


def unreserved_as_python(late_reserve: Call, calls: list[Call]) -> str:
    """The same, for a late reserve and the calls that follow it."""
    amounts = {call["op"]: call.get("amount") for call in calls}
    arguments = {"tenant": late_reserve["tenant"], "total": amounts.get("settle") or amounts.get("progress") or "0"}
    arguments |= {name: late_reserve[name] for name in ("reference", "also", "metadata") if name in late_reserve}
    arguments |= {"id": str(UUID(late_reserve["hold_id"])), "settle": "settle" in amounts}
    return _python("record_unreserved", arguments)


def _python(operation: str, arguments: dict[str, Any]) -> str:
    listed = ", ".join(f"{name}={value!r}" for name, value in arguments.items())
    return f"ledger.{operation}({without_marker(listed)})"


def without_marker(text: object) -> str:
    """Operators run what follows the marker in a log, so users' text must not have it. Python reads the same string."""
    return str(text).replace(MARKER, MARKER.replace(":", r"\x3a"))
