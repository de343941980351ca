"""Holds the journals against the tables, the archives and the chain. It imports nothing from holdkeeper."""

from chaos.auditor.archives import Archives, check_pruning_of_hold
from chaos.auditor.budget_calls import check_budget_calls
from chaos.auditor.chain import Replay
from chaos.auditor.deliveries import check_deliveries
from chaos.auditor.events import Events
from chaos.auditor.evidence import cases, load_journals
from chaos.auditor.findings import PROMISES, Findings
from chaos.auditor.followers import Followers
from chaos.auditor.holds import check_hold
from chaos.auditor.model_calls import check_model_call
from chaos.auditor.reports import check_spend
from chaos.auditor.settings import Timelines
from chaos.auditor.unreserved import check_unreserved
from chaos.auditor.withdrawn import each_hold
from chaos.plan import ARCHIVES, MODEL_CALL_PREFIX

__all__ = ["PROMISES", "Findings", "audit"]


def audit(connection, folder, spend, outages, caught_up_at):
    """`connection` is in a snapshot in which everything is sealed, taken after the journals ended."""
    findings = Findings()
    timelines = Timelines(findings)
    followers, events = Followers(timelines, findings), Events(connection, timelines, findings)
    unreserved, prunes = load_journals(connection, folder, timelines, findings)
    archives = Archives(connection, folder / ARCHIVES, prunes, findings)
    check_spend(connection, spend, findings)
    check_deliveries(connection, folder, caught_up_at, findings)
    budgets = Replay(timelines, followers, events, findings, unreserved).check_chain(connection, caught_up_at)
    archives.check_erasures(budgets)
    timelines.check_that_requests_took_effect()
    events.load()
    for case in cases(connection, findings):
        for call in case.calls:
            events.see_call(call)
            if call.outcome == "unknown_tenant" and (name := (call.answer or call.arguments).get("tenant")):
                timelines.check_is_unknown(name, call)
        if case.unreserved:
            check_unreserved(case)
        if case.subject.startswith(MODEL_CALL_PREFIX):
            check_model_call(case)
        if case.is_about_a_hold:
            for hold in each_hold(case):
                check_hold(hold, outages)
                check_pruning_of_hold(hold)
                followers.check_hold(hold)
        else:
            check_budget_calls(case)
    events.check()
    return findings
