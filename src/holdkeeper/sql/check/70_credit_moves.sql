-- Credit's moves, against the audit records. Version 1 recorded only the grants, with their signs. The upgrade worked
-- out how they were used and taken back, so those moves have no records, and the other checks hold them to the totals.

WITH recorded AS (
    SELECT tenant, at, substr(kind, 8) AS kind, (credit ->> 'grant')::integer AS grant_number, amount,
           (credit ->> 'day')::date AS day, expires_at, (credit ->> 'kept_for')::uuid AS hold_id
    FROM holdkeeper.records WHERE kind ^@ 'credit_' AND credit IS NOT NULL
), both_sides AS (
    SELECT *, -1 AS copies FROM recorded
    UNION ALL
    SELECT tenant_id, at, kind, grant_number, amount, day, expires_at, hold_id, 1
    FROM holdkeeper.credit_move WHERE id > 0
    UNION ALL
    SELECT tenant, at, CASE WHEN amount < 0 THEN 'debited' ELSE 'granted' END, NULL, abs(amount), NULL, NULL, NULL, -1
    FROM holdkeeper.records WHERE kind = 'credit_granted' AND credit IS NULL
    UNION ALL
    SELECT tenant_id, at, kind, NULL, amount, NULL, NULL, NULL, 1
    FROM holdkeeper.credit_move WHERE id < 0 AND kind NOT IN ('used', 'taken_back')
)
SELECT tenant, format('has %s move of credit: %s %s at %s',
                      CASE WHEN sum(copies) > 0 THEN 'an unrecorded' ELSE 'lost a' END,
                      trim_scale(amount), replace(kind, '_', ' '), holdkeeper.time_text(at))
FROM both_sides GROUP BY tenant, at, kind, grant_number, amount, day, expires_at, hold_id HAVING sum(copies) <> 0
