"""A hold's times. Journals have the database's time; no caller's own clock is near it."""

from datetime import datetime

from chaos.auditor.findings import CLOCK_SLACK_SECONDS
from chaos.plan import DAY_SECONDS

_RENEWALS = ("reserve", "hold", "attach", "heartbeat", "progress")
_GRACE_SECONDS = 5
_LATE_HOLD_TTL = 60
# A daemon takes contact with gaps of up to this long for unbroken.
_LONGEST_GAP_SECONDS = 2


def check_leases(case, history, outages):
    if not (reserves := case.possible("reserve", "hold")):
        return
    ttl, stored_end = _LATE_HOLD_TTL if case.has_late_hold else reserves[0].arguments["ttl"], case.rows[0]["lease_end"]
    first_asked_at = min(call.asked_at for call in reserves)
    if any(record["at"] < first_asked_at - CLOCK_SLACK_SECONDS for record in case.records):
        case.violate("6", "a record is older than the call that took the hold")
    if ttl is None or stored_end is None:
        if ttl != stored_end or history.state == "expired":
            case.violate("4", f"with ttl {ttl} it is {history.state}, and its lease ends at {stored_end}")
        return

    renewals = [call for call in case.possible(*_RENEWALS) if call.is_done and call.answer]
    promised_end = max((_lease_end(case, call, ttl) for call in renewals), default=0)
    if stored_end < promised_end - CLOCK_SLACK_SECONDS:
        case.violate("on disk", f"its lease ends {promised_end - stored_end:.3f} s before an acknowledged one")
    for _, record in history.of_kind("expired"):
        case.findings.events["expiry"] += record["at"] - first_asked_at < DAY_SECONDS / 2  # so, by a daemon
        lapsed_at = datetime.fromisoformat(record["expires_at"]).timestamp()
        if record["at"] < max(lapsed_at, promised_end) - CLOCK_SLACK_SECONDS:
            case.violate("6", f"it expired {max(lapsed_at, promised_end) - record['at']:.3f} s before its lease ended")
        for died, still_dead in outages:
            if still_dead - died > _LONGEST_GAP_SECONDS and died < lapsed_at < still_dead:
                case.findings.events["expiry of a lease that lapsed in an outage"] += 1
                if record["at"] < still_dead + _GRACE_SECONDS:
                    case.violate("4", "its lease lapsed in an outage, and it expired with no time to renew")


def _lease_end(case, call, ttl):
    """The earliest that the lease can end, given this answer."""
    if call.op in ("hold", "attach"):
        return call.asked_at + ttl
    if call.answer["state"] != "held":
        return 0
    renewed_at = call.answer["lease_end"] - ttl
    if not call.asked_at - CLOCK_SLACK_SECONDS <= renewed_at <= call.told_at + CLOCK_SLACK_SECONDS:
        case.violate("6", f"{call.op} renewed from {renewed_at - call.asked_at:+.3f} s after it was asked for")
    return call.answer["lease_end"]
