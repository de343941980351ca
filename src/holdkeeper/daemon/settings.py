"""The daemon's settings, checked before it starts."""

import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from holdkeeper.errors import InvalidInput
from holdkeeper.events.webhook import Webhook, take_from_environment
from holdkeeper.values import parse_duration, without_passwords

DEFAULT_METRICS_ADDRESS = ("127.0.0.1", 9464)


def tick_seconds(given: str | None = None) -> float:
    name = "CYBEROS_AI_EXPIRY_TICK_SECONDS" if given is None else "--tick-seconds"
    text = (os.environ.get(name) or "30") if given is None else given
    return min(max(parse_duration(text, name), 5), 300)


def metrics_address() -> tuple[str, int] | bool:
    text = os.environ.get("HOLDKEEPER_METRICS_ADDR", "").strip()
    if text.lower() in ("", "off"):
        return not text
    host, colon, port = text.rpartition(":")
    if not colon or not port.isdecimal() or int(port) > 65535:
        raise InvalidInput(f"HOLDKEEPER_METRICS_ADDR is {text!r}; give HOST:PORT, such as 127.0.0.1:9464, or off.")
    return host.strip("[]") or DEFAULT_METRICS_ADDRESS[0], int(port)


def _relay_command() -> Sequence[str] | bool:
    text = os.environ.get("HOLDKEEPER_AUDIT_RELAY", "").strip()
    if text.lower() in ("", "off"):
        return not text
    try:
        return shlex.split(text)
    except ValueError as error:
        raise InvalidInput(f"HOLDKEEPER_AUDIT_RELAY is not a command ({error}); correct its quotes.") from None


@dataclass(frozen=True, slots=True)
class Settings:
    tick_seconds: float = field(default_factory=tick_seconds)
    catch_up: bool = True
    policies: Mapping[str, str] = field(default_factory=dict)  # reconcilers by prefix
    older_than: float = 300
    policy_timeout: float = 5
    budget_prefixes: Sequence[str] = ()  # of the budgets that have gauges
    # For these two, True is the default and False is off.
    metrics_address: tuple[str, int] | bool = field(default_factory=metrics_address)
    relay_command: Sequence[str] | bool = field(default_factory=_relay_command)
    webhook: Webhook | None = field(default_factory=take_from_environment)

    def without_secrets(self, text: str) -> str:
        """For text that others wrote, such as a policy's traceback."""
        return without_passwords(self.webhook.hide_in(text) if self.webhook else text)
