"""Grants, adjustments and changes of cap. Each has an amount of its own, which is its subject."""

from decimal import Decimal

from chaos.auditor.evidence import budgets_reached

_KINDS = {"grant": "ai.credit_granted", "adjust": "ai.spend_adjusted", "set_budget": "ai.budget_set"}


def check_budget_calls(case):
    possible = case.possible(*_KINDS)
    # A new set_budget call is no replay: it sets the cap again if another has changed it since.
    most = len(possible) if possible and possible[0].op == "set_budget" else min(len(possible), 1)
    if len(case.records) > most:
        case.violate("3", f"{len(case.records)} records for {most} calls: {case.records}")
    if not case.records and any(call.is_done for call in possible):
        case.violate("on disk", f"{possible[0].op} was acknowledged, and has no record")
    if not possible:
        if case.charges:
            case.violate("3", f"nobody asked for {case.charges}")
        return

    call = possible[0]
    is_charge, tenant = call.op == "adjust", call.arguments["tenant"]
    expected = _KINDS[call.op], budgets_reached(tenant) if is_charge else {tenant}, call.figure if is_charge else 0
    for record in case.records:
        budgets = {record["tenant_id"], *record.get("also", ())}
        if (record["kind"], budgets, Decimal(record.get("charge_usd", 0))) != expected:
            case.violate("3", f"{call} is recorded as {record}")
    if len(case.charges) != is_charge * len(case.records):
        case.violate("5", f"{len(case.charges)} charges for {len(case.records)} records of {call.op}")
