"""An event, and the message that a webhook gets for it."""

import html
import json
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any
from uuid import UUID, uuid4

from holdkeeper.values import format_time, printable

_CAP_NAMES = {"day": "daily cap", "week": "weekly cap", "month": "monthly cap", "lifetime": "lifetime cap"}


@dataclass(frozen=True, slots=True)
class Event:
    id: UUID
    at: datetime
    type: str
    data: dict[str, Any]

    def body(self) -> bytes:
        """The same for every attempt. Slack reads `<!channel>` in `text` as a mention, unless it is escaped."""
        text = html.escape(printable(self.sentence()), quote=False)
        message = {"type": self.type, "timestamp": format_time(self.at), "text": text, "data": self.data}
        return json.dumps(message, separators=(",", ":")).encode()

    def sentence(self) -> str:
        data = self.data
        name = f"{data.get('tenant')} ({data['label']})" if data.get("label") else data.get("tenant")
        try:
            return f"Budget {name} {_what_happened(self.type, data)}."
        except KeyError:  # a later release's event, during an upgrade
            return f"Budget {name} has the event {self.type}."


def _what_happened(type: str, data: dict[str, Any]) -> str:
    match type:
        case "budget.warning":
            return f"has reached {data['percent']}% of {_limit(data)}, with {data['spent']} spent"
        case "budget.refused" if data.get("mode") == "blocked":
            return f"is blocked, and refused a request for {data['requested']}"
        case "budget.refused":
            verb = "is only observing, but would have refused" if data.get("observed") else "refused"
            return f"{verb} a request for {data['requested']}, with {data['available']} available of {_limit(data)}"
        case "credit.low":
            return f"has {data['credit']} of credit left, which is below {data['warn_below']}"
    raise KeyError(type)


def _limit(data: dict[str, Any]) -> str:
    name = "prepaid credit" if data.get("prepaid") else _CAP_NAMES[data["period"]]
    return f"its {name} of {data['cap']}"


def sample() -> Event:
    figures = {"period": "lifetime", "cap": "100", "spent": "80", "held": "0", "available": "20", "percent": "80"}
    about = {"tenant": "example", "label": "a test of holdkeeper's webhook", "mode": "enforce", "test": True}
    return Event(uuid4(), datetime.now(UTC), "budget.warning", about | figures)
