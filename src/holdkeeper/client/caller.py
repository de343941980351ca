"""What the calls on budgets and the calls on holds have in common."""

from uuid import UUID

from holdkeeper.client.steps import Change, Steps
from holdkeeper.client.tickets import SETTINGS
from holdkeeper.db.results import REFUSALS, Result, accepted
from holdkeeper.errors import HoldkeeperError
from holdkeeper.values import new_id, to_optional_text, to_text


class Caller:
    _actor: str | None = None  # who the audit records name; the database's default is "application"

    def _change(self, change: Change) -> Steps[Result]:
        call = change.call
        if self._actor:
            call["actor"] = self._actor
        try:
            return accepted((yield change))
        except REFUSALS:
            raise
        except HoldkeeperError as error:
            if call["op"] not in SETTINGS:
                error.reference = None if call["op"] == "resize" else call.get("reference")
                error.hold_id = None if "tenant" in call else UUID(call["hold_id"])
            raise


def receipt(reference: str | None, note: str | None) -> dict[str, str | None]:
    return {
        "reference": new_id() if reference is None else to_text(reference, "reference"),
        "note": to_optional_text(note, "note"),
    }
