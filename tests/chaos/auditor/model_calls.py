"""A call through `metered_client`: what the provider saw and the caller got, against what was charged.

Its hold is checked like any other block's.
"""

from decimal import Decimal


def check_model_call(case):
    requests, replies = ([call.arguments for call in case.possible(op)] for op in ("model_request", "model_reply"))
    was_entered = any(call.is_done or call.outcome == "unreserved" for call in case.possible("hold"))
    refusal = next((reply for reply in replies if reply["refusal"]), None)
    most_requests = 1 if was_entered and not refusal else 0
    if len(requests) > most_requests:
        case.violate("1", f"the provider got {len(requests)} requests, after {case.calls}")
    elif requests:
        _check_cost(case, requests[0], has_ended=bool(replies))
    elif was_entered and replies:
        case.violate("answers", f"it was admitted, and got {replies} without reaching the provider")
    elif refusal:
        case.findings.events[f"model call refused with {refusal['status']}"] += 1


def _check_cost(case, request, has_ended):
    """Until its settle is confirmed, a kill can leave it charged with nothing, or with an estimate that was noted."""
    least, most, settles = Decimal(request["least"]), Decimal(request["most"]), case.possible("settle")
    figures = [call.figure for call in settles]
    is_right_number = len(figures) == 1 or not (figures or has_ended)
    if not is_right_number or not all(least <= figure <= most for figure in figures):
        case.violate("3", f"the provider's answer makes {request}, but the client settled at {figures}")
    elif settles and settles[0].is_done:
        case.findings.events[f"model call charged: {request['kind']}"] += 1
        case.findings.events["model call that ran unreserved"] += bool(case.unreserved)
        if (charged := sum(Decimal(charge["amount"]) for charge in case.charges)) != figures[0]:
            case.violate("3", f"the provider's answer makes {request}, but it is charged {charged}")
