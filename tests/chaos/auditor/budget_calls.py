"""Grants, adjustments and allowances. Each has an amount of its own, which is its subject."""

from decimal import Decimal
from math import inf, isclose

from chaos.auditor.actors import check_actor
from chaos.auditor.credit import moment
from chaos.auditor.evidence import is_within_reach

_KINDS = {"grant": ("ai.credit_granted", "ai.credit_debited", "ai.cap_raised"), "adjust": ("ai.spend_adjusted",)}
_DEFAULT_PRIORITY = 50


def check_budget_calls(case):
    for record in case.records:
        ops = ["end_grant"] if record["kind"] == "ai.credit_ended" else ["set_allowance", *_KINDS]
        check_actor(case.findings, case.subject, record, case.possible(*ops))
    if case.possible("set_allowance"):
        _check_allowance(case)
        return
    records = [record for record in case.records if record["kind"] != "ai.credit_ended"]
    possible = case.possible(*_KINDS)
    if len(records) > bool(possible):
        case.violate("3", f"{len(records)} records for {len(possible)} attempts at one call: {records}")
    if not records and any(call.is_done for call in possible):
        case.violate("on disk", f"{possible[0].op} was acknowledged, and has no record")
    if not possible:
        if case.charges:
            case.violate("3", f"nobody asked for {case.charges}")
        return

    call = possible[0]
    is_charge = call.op == "adjust"
    for record in records:
        budgets = [record["tenant_id"], *record.get("also", ())]
        has_its_budgets = is_within_reach(budgets, call) and (is_charge or len(budgets) == 1)
        charge = Decimal(record.get("charge_usd", 0))
        if record["kind"] not in _KINDS[call.op] or not has_its_budgets or charge != is_charge * call.figure:
            case.violate("3", f"{call} is recorded as {record}")
        if record["kind"] == "ai.credit_granted":
            _check_credit(case, call, record)
    if len(case.charges) != is_charge * len(records):
        case.violate("5", f"{len(case.charges)} charges for {len(records)} records of {call.op}")


def _priority(call):
    return call.arguments.get("priority") or _DEFAULT_PRIORITY


def _check_credit(case, call, record):
    expires_at = moment(record.get("expires_at"))
    if not isclose(expires_at - record["at"], call.arguments.get("expires") or inf, abs_tol=1e-5):
        case.violate("6", f"{call} expires {expires_at - record['at']} s after it was granted")
    if record["credit"]["priority"] != _priority(call):
        case.violate("settings", f"{call} is recorded as {record}")
    endings, asked = sum(record["kind"] == "ai.credit_ended" for record in case.records), case.possible("end_grant")
    if endings > bool(asked):
        case.violate("4", f"it was ended {endings} times, after {len(asked)} calls for that")
    if not endings and any(call.is_done and call.told_at < expires_at for call in asked):
        case.violate("on disk", "end_grant was acknowledged before the expiry, and has no record")


def _check_allowance(case):
    """A call that is repeated after another has changed the allowance applies again."""
    possible = case.possible("set_allowance")
    asked = possible[0].arguments
    if len(case.records) > len(possible):
        case.violate("settings", f"{len(case.records)} records for {len(possible)} attempts to set an allowance")
    if not case.records and any(call.is_done for call in possible):
        case.violate("on disk", "set_allowance was acknowledged, and has no record")
    for record in case.records:
        terms = record["credit"]
        recorded = record["tenant_id"], Decimal(terms["rollover_usd"]), int(terms["priority"]), moment(terms["start"])
        if recorded != (asked["tenant"], asked["rollover"], _priority(possible[0]), moment(asked["start"])):
            case.violate("settings", f"{possible[0]} is recorded as {record}")
