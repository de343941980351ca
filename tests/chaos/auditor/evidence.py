"""Gathers all that is known about each subject. PostgreSQL does the sorting, so memory stays flat."""

import json
from decimal import Decimal
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

from chaos.auditor import settings
from chaos.auditor.actors import check_prefixes
from chaos.auditor.credit import DERIVED
from chaos.plan import is_prepaid, links_of

_OUTCOMES = ("ok", "replayed", "unknown", "rolled_back", "conflict", "hold_closed", "blocked", "unknown_tenant")
_OUTCOMES += ("refused_outside", "unreserved", "unknown_hold")
# A call that has had no answer is carried out within this time, or never.
_UNANSWERED_SECONDS = 30
_BY_SUBJECT = f"""
    WITH hold AS NOT MATERIALIZED (  -- a model call's, or one that was withdrawn, has its subject only in its metadata
        SELECT *, coalesce(metadata ->> 'reference', idempotency_key) AS subject FROM every_hold)
    SELECT subject COLLATE "C", 'calls' AS source, 0::bigint AS place, call AS body FROM journalled
    UNION ALL
    SELECT subject, 'rows', 0, json_build_object(
        'id', id, 'reference', idempotency_key, 'state', state, 'amount', estimated_usd::text, 'charged', charged::text,
        'budgets', tenant_id || also, 'lease_end', extract(epoch FROM expires_at),
        'pruned_at', pruned_at, 'pruned_before', pruned_before)::text
    FROM hold
    UNION ALL
    SELECT coalesce(subject, extra ->> 'hold_id', CASE extra ->> 'kind'
               WHEN 'ai.credit_debited' THEN '-' || (extra ->> 'amount_usd')
               WHEN 'ai.allowance_set' THEN extra #>> '{{credit,amount_usd}}'
               WHEN 'ai.credit_ended' THEN (
                   SELECT trim_scale(amount)::text FROM every_credit_grant
                   WHERE (tenant_id, number) = (extra ->> 'tenant_id', (extra #>> '{{credit,grant}}')::integer))
               ELSE extra ->> 'amount_usd' END),
           'records', seq,
           (extra || jsonb_build_object('at', ts_ns / 1e9, 'is_pruned', audit.pruned_at IS NOT NULL))::text
    FROM every_audit audit LEFT JOIN hold ON id = (extra ->> 'hold_id')::uuid
    WHERE extra ?| '{{hold_id,amount_usd,credit}}' AND extra ->> 'kind' NOT IN {DERIVED}
    UNION ALL
    SELECT coalesce(subject, hold_id::text, trim_scale(amount)::text), 'charges', 0, json_build_object(
        'hold_id', hold_id, 'amount', amount::text, 'budgets', charge.tenant_id || charge.also)::text
    FROM every_charge charge LEFT JOIN hold ON id = hold_id
    UNION ALL
    SELECT reference, 'jobs', 0, json_build_object('state', state, 'cost', cost::text)::text FROM job
    ORDER BY 1, 3
"""


class Call(NamedTuple):
    asked_at: float
    op: str
    way: str
    arguments: dict
    told_at: float | None = None
    outcome: str = "unknown"  # also when its process died first
    answer: dict | None = None

    @property
    def is_done(self):
        return self.outcome in ("ok", "replayed")

    @property
    def ended_by(self):
        is_unanswered = self.outcome in ("unknown", "unreserved")
        return (self.told_at or self.asked_at) + _UNANSWERED_SECONDS if is_unanswered else self.told_at

    @property
    def actor(self):
        if self.way == "http":
            return f"key:{self.arguments['key']}"
        return "operator" if self.op == "sync" else "application"

    @property
    def may_have_happened(self):
        # The client repeats a reserve whose reply was lost, and by then its own hold may have expired.
        found_its_own_closed = self.outcome == "hold_closed" and self.op in ("reserve", "hold")
        return found_its_own_closed or self.outcome in ("ok", "replayed", "unknown", "unreserved", "error")

    @property
    def figure(self):
        """The amount that it stated, if any."""
        for name in ("amount", "total", "actual"):
            if self.arguments.get(name) is not None:
                return Decimal(self.arguments[name])
        return None


class Case:
    def __init__(self, subject, findings):
        self.subject, self.findings = subject, findings
        self.calls, self.rows, self.records, self.charges, self.jobs = [], [], [], [], []

    @property
    def is_about_a_hold(self):
        return not self.subject.lstrip("-").replace(".", "").isdigit()

    @property
    def unreserved(self):
        """The call that entered its block, if that ran unreserved."""
        return next((call for call in self.calls if call.outcome == "unreserved"), None)

    @property
    def has_late_hold(self):
        """Whether its hold was made after the work, for nothing, since the block's own reserve never landed."""
        return bool(self.unreserved and self.rows) and Decimal(self.rows[0]["amount"]) == 0

    def violate(self, promise, text):
        self.findings.violate(promise, f"{self.subject}: {text}")

    def possible(self, *ops):
        return [call for call in self.calls if call.op in ops and call.may_have_happened]


def is_within_reach(budgets, call):
    """Whether they are those that the call named, and others that links can lead to."""
    named = {call.arguments["tenant"], *call.arguments.get("also", ())}
    return named <= set(budgets) <= _reach(named)


def _reach(names):
    return set(names).union(*(_reach(links_of(name)) for name in names))


def load_journals(connection, folder, timelines, findings):
    """Returns the ids of the blocks that ran unreserved, and the prunes."""
    unreserved, prunes = set(), []
    connection.execute("SET LOCAL work_mem = '64MB'; SET LOCAL cursor_tuple_fraction = 1; SET LOCAL jit = off")
    connection.execute("CREATE TEMPORARY TABLE journalled (subject text, call text) ON COMMIT DROP")
    with connection.cursor().copy("COPY journalled FROM STDIN") as copy:
        for path in folder.glob("*.journal"):
            for subject, call in _read(path):
                findings.count(call)
                _check_answer(subject, call, findings)
                if call.way == "http":
                    check_prefixes(findings, subject, call)
                elif call.outcome == "unreserved":
                    unreserved.add(call.answer["id"])
                if call.op in settings.OPS:
                    if call.may_have_happened:
                        timelines.add_call(call)
                elif call.op == "prune":
                    prunes.append(call)
                elif call.op != "balance":
                    copy.write_row((subject, json.dumps(call)))
    return unreserved, prunes


def cases(connection, findings):
    connection.execute("SET LOCAL enable_nestloop = off")  # archived rows have no index
    with connection.cursor("evidence") as cursor:
        cursor.itersize = 5000
        for subject, pieces in groupby(cursor.execute(_BY_SUBJECT), itemgetter(0)):
            case = Case(subject, findings)
            for _, source, _, body in pieces:
                getattr(case, source).append(json.loads(body))
            case.calls = [Call(*fields) for fields in case.calls]
            yield case


def _read(path):
    waiting = {}
    with path.open() as journal:
        for line in journal:
            if not line.endswith("\n"):  # killed in mid-write
                break
            kind, number, at, *fields = json.loads(line)
            if kind == "ask":
                waiting[number] = fields[0], (at, *fields[1:])
            else:
                subject, asked = waiting.pop(number)
                yield subject, Call(*asked, at, *fields)
    for subject, asked in waiting.values():
        yield subject, Call(*asked)


def _check_answer(subject, call, findings):
    if call.outcome == "over_budget":
        cap, spent, held, requested = (Decimal(call.answer[name]) for name in ("cap", "spent", "held", "requested"))
        admits_nothing = cap == 0 and not is_prepaid(call.answer["tenant"])
        if requested <= cap - spent - held and not admits_nothing:
            findings.violate("answers", f"{subject}: refused although there was room: {call}")
    elif call.outcome not in _OUTCOMES and (call.op, call.outcome) != ("set_budget", "invalid_input"):
        findings.violate("answers", f"{subject}: {call}")
