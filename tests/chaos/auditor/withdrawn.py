"""Holds that a server took back, because their HTTP caller hung up or got a 503. They give up their references."""

from chaos.auditor.evidence import Case


def each_hold(case):
    """A case for each withdrawn hold, and last what is left: that of the hold that has the reference, if any."""
    # A hold that was given no reference has its id for one.
    withdrawn = [row for row in case.rows if row["reference"] not in (case.subject, row["id"].replace("-", ""))]
    unanswered = [call for call in case.possible("reserve") if call.way == "http" and call.outcome == "unknown"]
    if len(withdrawn) > len(unanswered):
        case.violate("4", f"{len(withdrawn)} holds were withdrawn, after {len(unanswered)} reserves with no answer")
    for row in withdrawn:
        apart = _take_out(case, row["id"])
        case.findings.events["withdrawn reserve"] += 1
        for call in apart.possible("reserve", "heartbeat", "progress", "resize", "settle"):
            if call.is_done:
                case.violate("4", f"hold {row['id']} was withdrawn, though a caller had it: {call}")
        apart.calls += unanswered + [call._replace(op="release", arguments=_key_of(call)) for call in unanswered]
        yield apart
    if withdrawn:  # a repeat may have met one of those after its expiry, and before its withdrawal
        case.calls = [call._replace(outcome="unknown") if _found_closed(call) else call for call in case.calls]
    yield case


def _take_out(case, id):
    apart = Case(case.subject, case.findings)
    for source, is_its in {
        "rows": lambda row: row["id"] == id,
        "records": lambda record: record["hold_id"] == id,
        "charges": lambda charge: charge["hold_id"] == id,
        "calls": lambda call: id in (call.arguments.get("id"), (call.answer or {}).get("id")),
    }.items():
        pieces = getattr(case, source)
        setattr(apart, source, [piece for piece in pieces if is_its(piece)])
        setattr(case, source, [piece for piece in pieces if not is_its(piece)])
    return apart


def _key_of(call):
    return {"key": call.arguments["key"]}


def _found_closed(call):
    return (call.op, call.outcome) == ("reserve", "hold_closed")
