"""Grants and adjustments. Each has an amount of its own, which is its subject."""

from decimal import Decimal

from chaos.auditor.evidence import is_within_reach

_KINDS = {"grant": ("ai.credit_granted", "ai.cap_raised"), "adjust": ("ai.spend_adjusted",)}


def check_budget_calls(case):
    possible = case.possible(*_KINDS)
    if len(case.records) > bool(possible):
        case.violate("3", f"{len(case.records)} records for {len(possible)} attempts at one call: {case.records}")
    if not case.records and any(call.is_done for call in possible):
        case.violate("on disk", f"{possible[0].op} was acknowledged, and has no record")
    if not possible:
        if case.charges:
            case.violate("3", f"nobody asked for {case.charges}")
        return

    call = possible[0]
    is_charge = call.op == "adjust"
    for record in case.records:
        budgets = [record["tenant_id"], *record.get("also", ())]
        has_its_budgets = is_within_reach(budgets, call) and (is_charge or len(budgets) == 1)
        charge = Decimal(record.get("charge_usd", 0))
        if record["kind"] not in _KINDS[call.op] or not has_its_budgets or charge != is_charge * call.figure:
            case.violate("3", f"{call} is recorded as {record}")
    if len(case.charges) != is_charge * len(case.records):
        case.violate("5", f"{len(case.charges)} charges for {len(case.records)} records of {call.op}")
