"""Holds the journals against the tables and the chain. It imports nothing from holdkeeper."""

from chaos.auditor.budget_calls import check_budget_calls
from chaos.auditor.chain import check_chain
from chaos.auditor.evidence import cases
from chaos.auditor.findings import PROMISES, Findings
from chaos.auditor.holds import check_hold

__all__ = ["PROMISES", "Findings", "audit"]


def audit(connection, folder, outages):
    """`connection` is in a snapshot in which everything is sealed, taken after the journals ended."""
    findings = Findings()
    check_chain(connection, findings)
    for case in cases(connection, folder, findings):
        if case.is_about_a_hold:
            check_hold(case, outages)
        else:
            check_budget_calls(case)
    return findings
