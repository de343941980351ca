-- Each budget's held amount and spend of all time, against what its holds, charges and audit records add up to.

WITH of_records AS (
    SELECT tenant, also, sum(held_change) AS held, sum(charge) AS charge,
           sum(charge) FILTER (WHERE kind = 'spend_adjusted') AS adjusted
    FROM holdkeeper.records GROUP BY tenant, also
), of_holds AS (
    SELECT tenant, also, sum(reserved) AS held, sum(net_cost) AS cost FROM holdkeeper.holds GROUP BY tenant, also
), of_charges AS (
    SELECT tenant_id, also, sum(amount) AS charge FROM holdkeeper.charge GROUP BY tenant_id, also
), part(name, figure, source, amount) AS (
    SELECT tenant_id, 'held', 'own', held FROM holdkeeper.budget
    UNION ALL SELECT tenant_id, 'spent', 'own', spent_usd FROM holdkeeper.daily_total
    UNION ALL SELECT name, figure, 'holds', amount
        FROM of_holds, unnest(tenant || also) name, LATERAL (VALUES ('held', held), ('spent', cost)) v(figure, amount)
    UNION ALL SELECT name, 'spent', 'charges', charge FROM of_charges, unnest(tenant_id || also) name
    UNION ALL SELECT name, figure, source, amount
        FROM of_records, unnest(tenant || also) name, LATERAL (VALUES
            ('held', 'audit records', held), ('spent', 'audit records', charge), ('spent', 'holds', adjusted)
        ) v(figure, source, amount)
    UNION ALL SELECT tenant_id, 'spent', source, spent
        FROM (SELECT tenant_id, sum(spent) AS spent FROM holdkeeper.pruned_total GROUP BY 1) pruned,
             unnest('{holds, charges, audit records}'::text[]) source
), total AS (
    SELECT name, figure, jsonb_object_agg(source, amount::text) AS sums
    FROM (SELECT name, figure, source, sum(amount) AS amount FROM part GROUP BY 1, 2, 3) by_source GROUP BY 1, 2
)
SELECT name, format('has %s %s, but its %s add up to %s', figure, trim_scale(own), source, trim_scale(derived))
FROM total JOIN (VALUES
    ('held', 'holds'), ('held', 'audit records'),
    ('spent', 'holds'), ('spent', 'charges'), ('spent', 'audit records')
) compared(figure, source) USING (figure),
LATERAL (SELECT coalesce(sums ->> 'own', '0')::numeric AS own, coalesce(sums ->> source, '0')::numeric AS derived) v
WHERE own <> derived
