"""Do the books add up? Each comparison is one statement, and so one snapshot, which makes it right under traffic."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from holdkeeper.audit.chain import current_head, read_chain
from holdkeeper.audit.record import Head, Record
from holdkeeper.audit.verify import Verification, verify
from holdkeeper.db.connection import Database
from holdkeeper.values import format_amount

_MOST_SECONDS = 24 * 3600
_MOST_LISTED = 100

_MISMATCHES = f"""
    WITH record AS (
        SELECT place, substr(extra ->> 'kind', 4) AS kind, extra ->> 'tenant_id' AS tenant, extra -> 'also' AS also,
               coalesce((extra ->> 'held_change_usd')::numeric, -(extra ->> 'refund_amount_usd')::numeric) AS held,
               (extra ->> 'charge_usd')::numeric AS charge, (extra ->> 'amount_usd')::numeric AS amount,
               extra -> 'budget' AS budget
        FROM (SELECT seq AS place, extra FROM holdkeeper.audit
              UNION ALL SELECT (SELECT seq FROM holdkeeper.chain_head) + id, extra FROM holdkeeper.unsealed) every
        WHERE extra ->> 'kind' NOT IN ('ai.hold_expired_started', 'ai.hold_expired_completed')
    ), recorded AS MATERIALIZED (
        SELECT tenant, also, sum(held) AS held, sum(charge) AS charge,
               sum(charge) FILTER (WHERE kind = 'spend_adjusted') AS adjusted,
               sum(amount) FILTER (WHERE kind = 'credit_granted') AS granted,
               (array_agg(budget ORDER BY place DESC) FILTER (WHERE budget IS NOT NULL))[1] AS settings
        FROM record WHERE tenant IS NOT NULL GROUP BY tenant, also
    ), of_holds AS (
        SELECT tenant, also, sum(reserved) AS held, sum(net_cost) AS cost FROM holdkeeper.holds GROUP BY tenant, also
    ), of_charges AS (
        SELECT tenant_id, also, sum(amount) AS charge FROM holdkeeper.charge GROUP BY tenant_id, also
    ), part(name, figure, source, amount) AS (
        SELECT tenant_id, 'held', 'own', held FROM holdkeeper.budget
        UNION ALL SELECT tenant, 'spent', 'own', spent FROM holdkeeper.daily_spend
        UNION ALL SELECT tenant_id, 'cap', 'own', coalesce(cap, 'Infinity') FROM holdkeeper.budget WHERE defined
        UNION ALL SELECT tenant_id, 'spent this period', 'own', spent FROM holdkeeper.budget WHERE first_day < end_day
        UNION ALL SELECT tenant, 'spent this period', 'days', day.spent
            FROM holdkeeper.daily_spend day JOIN holdkeeper.budget ON tenant_id = tenant
            WHERE day >= first_day AND day < end_day
        UNION ALL SELECT name, figure, 'holds', amount
            FROM of_holds, unnest(tenant || also) name,
                 LATERAL (VALUES ('held', held), ('spent', cost)) v(figure, amount)
        UNION ALL SELECT name, 'spent', 'charges', charge FROM of_charges, unnest(tenant_id || also) name
        UNION ALL SELECT name, figure, source, amount
            FROM recorded, jsonb_array_elements_text(to_jsonb(tenant) || coalesce(also, '[]')) name, LATERAL (VALUES
                ('held', 'audit records', held), ('spent', 'audit records', charge), ('spent', 'holds', adjusted),
                ('cap', 'audit records', granted),
                ('cap', 'audit records', CASE WHEN NOT (settings ->> 'prepaid')::boolean
                                              THEN coalesce(settings ->> 'cap_usd', 'Infinity')::numeric END)
            ) v(figure, source, amount)
    ), total AS (
        SELECT name, figure, jsonb_object_agg(source, amount::text) AS sums
        FROM (SELECT name, figure, source, sum(amount) AS amount FROM part GROUP BY 1, 2, 3) by_source GROUP BY 1, 2
    )
    SELECT name, figure, source, own, derived
    FROM total JOIN (VALUES
        ('held', 'holds'), ('held', 'audit records'), ('spent', 'holds'), ('spent', 'charges'),
        ('spent', 'audit records'), ('spent this period', 'days'), ('cap', 'audit records')
    ) witness(figure, source) USING (figure),
    LATERAL (SELECT coalesce(sums ->> 'own', '0')::numeric AS own, coalesce(sums ->> source, '0')::numeric AS derived) v
    WHERE own <> derived ORDER BY name, figure, source LIMIT {_MOST_LISTED}
"""


@dataclass(frozen=True, slots=True)
class Check:
    ok: bool
    problems: list[str]
    chain: Verification
    budgets: int  # none on a gateway's database, whose totals are the gateway's


def check(database: Database, watch: Callable[[Iterable[Record], Head], Iterable[Record]]) -> Check:
    """`watch` may wrap the records, to show progress."""
    head = current_head(database)
    chain = verify(watch(read_chain(database), head), head)
    problems = [] if chain.ok else [chain.message]
    budgets = 0
    if database.kind() == "ledger":
        budgets = database.rows("SELECT count(*) FROM holdkeeper.budget")[0]["count"]
        if chain.ok:  # sums over a broken chain would prove nothing
            problems = _mismatches(database)
    return Check(not problems, problems, chain, budgets)


def _mismatches(database: Database) -> list[str]:
    # One attempt: `rows` would wait out an outage for as long as the query may take.
    with database.connection(_MOST_SECONDS) as connection:
        return [
            f"Budget {name!r} has {figure} {format_amount(own)}, but its {source} add up to {format_amount(derived)}."
            for name, figure, source, own, derived in connection.execute(_MISMATCHES)
        ]
