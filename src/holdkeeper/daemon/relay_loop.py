"""The loop that hands sealed records to the external writer."""

from contextlib import suppress

from holdkeeper.audit import relay
from holdkeeper.daemon.contact import Contact
from holdkeeper.daemon.logs import log
from holdkeeper.daemon.state import State, backoff_seconds, error_fields
from holdkeeper.errors import HoldkeeperError

_POLL_SECONDS = 0.5
_LONGEST_BACKOFF_SECONDS = 8  # shorter than the lease on the right to relay, so that this daemon keeps it


def keep_relaying(state: State, contact: Contact, relayer: relay.Relay) -> None:
    failures = 0
    while not state.stop.is_set():
        try:
            has_more = contact.is_up.is_set() and relayer.relay_page(state.stop) > 0
            failures = 0
            state.stop.wait(0 if has_more else _POLL_SECONDS)
        except Exception as error:
            failures += 1
            if not state.stop.is_set():
                log.error("audit_relay_failed", **error_fields(error), consecutive_failures=failures)
            state.stop.wait(min(backoff_seconds(failures), _LONGEST_BACKOFF_SECONDS))


def retire(state: State, contact: Contact) -> None:
    """Record that the relay is off. That takes retries while another daemon, even a dead one, has its lease."""
    while not state.stop.is_set():
        with suppress(HoldkeeperError):  # the ticks report an outage
            if contact.is_up.is_set() and relay.retire(state.database):
                return
        state.stop.wait(1)
