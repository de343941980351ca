"""Makes a story's calls through the HTTP API, with a key, on either of the servers."""

import asyncio
import json
import time
from contextlib import suppress
from datetime import datetime
from decimal import Decimal
from urllib.parse import quote, urlencode

from support.lean_http import Connection, request_head

from chaos.caller import DONE, TIMEOUT_SECONDS, Caller
from chaos.plan import KEYS

HANG_UP_ODDS, HANG_UP_ODDS_OF_RESERVES = 0.03, 0.2
# A name in braces is the argument that goes in the path.
ROUTES = {
    "reserve": ("POST", "holds"),
    **{op: ("POST", f"holds/{{id}}/{op}") for op in ("heartbeat", "progress", "resize", "settle", "release", "refund")},
    "get": ("GET", "holds/{id}"),
    "find": ("GET", "holds"),
    "balance": ("GET", "budgets/{tenant}"),
    "adjust": ("POST", "adjustments"),
    "grant": ("POST", "grants"),
    "end_grant": ("POST", "grants/end"),
    "set_allowance": ("PUT", "budgets/{tenant}/allowance"),
    "set_budget": ("PATCH", "budgets/{tenant}"),
    "delete_budget": ("DELETE", "budgets/{tenant}"),
    "set_default": ("PATCH", "defaults/{prefix}"),
    "delete_default": ("DELETE", "defaults/{prefix}"),
}
_MANAGERS = [name for name, (can, _) in KEYS.items() if can == "manage"]
_KEYS_BY_OP = dict.fromkeys(["reserve", "heartbeat", "progress", "resize", "settle", "release", "get"], tuple(KEYS))
_FIGURES = ("cap", "spent", "held", "available")


class HttpCaller(Caller):
    def __init__(self, name, ports, secrets, journal, random):
        super().__init__(name, None, None, journal, random)
        self._ports, self._secrets = random.sample(ports, len(ports)), secrets  # it calls the first
        self._connections = {}
        self._last_reply_seconds = 0.01

    async def call(self, subject, op, way="plain", **arguments):
        """As `Caller.call`, but a repeat goes to the other server. Some race with the attempt that was given up."""
        key = self.random.choice(_KEYS_BY_OP.get(op, _MANAGERS))
        request = _request(op, arguments, self._secrets[key])
        while True:
            connection = await self._connection_to_either()
            hangs_up = self.random.random() < (HANG_UP_ODDS_OF_RESERVES if op == "reserve" else HANG_UP_ODDS)
            seconds = self.random.uniform(0, self._last_reply_seconds) if hangs_up else TIMEOUT_SECONDS
            number = self._journal.ask(subject, op, "http", arguments | {"key": key})
            outcome, answer = await self._attempt(connection, request, seconds)
            self._journal.told(number, outcome, answer)
            if outcome == "unknown":
                self._ports.reverse()
            if outcome != "unknown" or self.random.random() < 0.3:
                return answer if outcome in DONE else None
            await asyncio.sleep(self.random.choice([0, 0.2]) if hangs_up else 0.2)

    async def _connection_to_either(self):
        while True:
            port = self._ports[0]
            if (connection := self._connections.get(port)) and connection.is_open:
                return connection
            with suppress(OSError):
                self._connections[port] = await Connection.open(port)
                continue
            self._ports.reverse()
            await asyncio.sleep(0.1)

    async def _attempt(self, connection, request, seconds):
        sent_at = time.monotonic()
        try:
            async with asyncio.timeout(seconds):
                reply = await connection.send(*request)
        except TimeoutError:
            connection.close()
            return "unknown", {"cause": "hang-up"}
        if reply is None:
            return "unknown", {"cause": "connection lost"}
        self._last_reply_seconds = time.monotonic() - sent_at
        return _outcome(reply[0], json.loads(reply[1]))


def _request(op, arguments, secret):
    (method, path), fields = ROUTES[op], dict(arguments)
    if name := path.partition("{")[2].partition("}")[0]:
        path = path.format_map({name: quote(fields.pop(name), safe="")})
    if op == "reserve":
        fields["metadata"] = {"reference": fields["reference"]}  # a hold that is withdrawn gives up the real one
    if method == "GET":
        return request_head(method, f"/v1/{path}?{urlencode(fields)}", secret), b""
    return request_head(method, f"/v1/{path}", secret), json.dumps(fields, default=_as_text).encode()


def _as_text(value):
    return value.isoformat() if isinstance(value, datetime) else str(value)


def _outcome(status, reply):
    """In the form that a call in Python has."""
    if status in (408, 503):  # this process may have been stopped in mid-request
        return "unknown", {"cause": reply["code"]}
    if status == 402 and "tenant" not in reply:
        return "refused_outside", None
    if status != 200:
        return reply["code"], reply
    match reply:
        case {"items": [hold]} | ({"state": _} as hold):
            lease_end = hold["expires_at"] and datetime.fromisoformat(hold["expires_at"]).timestamp()
            answer = {name: hold[name] for name in ("id", "state", "amount", "charged", "also")}
            return DONE[hold["replayed"]], answer | {"lease_end": lease_end}
        case {"available": _}:
            figures = {name: reply[name] and Decimal(reply[name]) for name in _FIGURES}
            return DONE[reply["replayed"]], figures | {"period": reply["period"]}
        case {"deleted": existed}:
            return "ok", {"existed": existed}
    return "ok", None
