-- Each grant, against its moves. What was granted is used, expired, taken back or remaining, and what remains is live
-- or kept for a hold. Grant 0 has a budget's surplus, as a negative `used`.

WITH moved AS (
    SELECT tenant_id, grant_number AS number,
           sum(amount) FILTER (WHERE kind IN ('granted', 'renewed')) AS amount,
           sum(amount) FILTER (WHERE kind = 'used') AS used, sum(amount) FILTER (WHERE kind = 'expired') AS expired,
           sum(amount) FILTER (WHERE kind = 'taken_back') AS taken_back,
           min(at) FILTER (WHERE kind IN ('granted', 'renewed')) AS granted_at, bool_or(kind = 'renewed') AS is_renewal,
           min(expires_at) FILTER (WHERE kind IN ('granted', 'renewed')) AS first_expiry,
           min(at) FILTER (WHERE kind = 'ended') AS ended_at
    FROM holdkeeper.credit_move WHERE grant_number IS NOT NULL GROUP BY 1, 2
), drawn AS (
    SELECT tenant_id, grant_number AS number, sum(amount) AS drawn
    FROM (SELECT tenant_id, grant_number,
                 lead(used_before, 1, used) OVER (PARTITION BY tenant_id ORDER BY used_before) - used_before AS amount
          FROM holdkeeper.credit_draw LEFT JOIN holdkeeper.credit_account USING (tenant_id)) draws
    GROUP BY 1, 2
), kept AS (
    SELECT tenant_id, grant_number AS number, sum(amount) AS kept FROM holdkeeper.kept_credit GROUP BY 1, 2
), priorities AS (
    SELECT tenant COLLATE "C" AS tenant_id, (credit ->> 'grant')::integer AS number,
           (credit ->> 'priority')::integer AS recorded_priority
    FROM holdkeeper.records WHERE kind IN ('credit_granted', 'credit_renewed') AND credit IS NOT NULL
), compared AS (
    SELECT tenant_id, number, stored, moved, drawn, kept, recorded_priority
    FROM holdkeeper.credit_grant stored FULL JOIN moved USING (tenant_id, number)
    FULL JOIN drawn USING (tenant_id, number) FULL JOIN kept USING (tenant_id, number)
    LEFT JOIN priorities USING (tenant_id, number)
)
SELECT tenant_id, format('has grant %s with %s %s, but its %s add up to %s',
                         number, trim_scale(coalesce(own, 0)), figure, source, trim_scale(coalesce(derived, 0)))
FROM compared, LATERAL (VALUES
    ('granted', (stored).amount, 'moves', (moved).amount),
    ('granted', (stored).amount, 'parts',
     (stored).used + (stored).expired + (stored).taken_back + (stored).live + coalesce(kept, 0)),
    ('used', (stored).used, 'moves', (moved).used),
    ('used', (stored).used, 'draws', CASE WHEN number = 0 THEN (stored).used ELSE drawn END),
    ('expired', (stored).expired, 'moves', (moved).expired),
    ('taken back', (stored).taken_back, 'moves', (moved).taken_back)
) figures(figure, own, source, derived)
WHERE coalesce(own, 0) <> coalesce(derived, 0)
UNION ALL
SELECT tenant_id, format('has grant %s overdrawn', number) FROM compared
WHERE (stored).live < 0 OR CASE WHEN number = 0 THEN (stored).used > 0 ELSE (stored).used < 0 END
UNION ALL
SELECT tenant_id, format('has grant %s on other terms than its audit records give it', number)
FROM (SELECT *, (stored).expires_at FROM compared WHERE number > 0) granted
LEFT JOIN (SELECT DISTINCT tenant_id, expires_at, true AS ends_a_period FROM holdkeeper.credit_move
           WHERE kind = 'renewed') periods USING (tenant_id, expires_at)
WHERE ((stored).granted_at, (stored).is_renewal, (stored).priority)
      IS DISTINCT FROM ((moved).granted_at, (moved).is_renewal, coalesce(recorded_priority, 50))
   OR CASE WHEN (moved).is_renewal AND (moved).ended_at IS NULL  -- a rollover moves its expiry to a later renewal
           THEN ends_a_period IS NULL OR expires_at < (moved).first_expiry
           ELSE expires_at IS DISTINCT FROM coalesce((moved).ended_at, (moved).first_expiry) END
UNION ALL
SELECT tenant_id, format('has grant %s under a reference that it was not made with', number)
FROM holdkeeper.credit_grant stored WHERE number > 0 AND NOT is_renewal AND NOT EXISTS (
    SELECT FROM holdkeeper.receipt
    WHERE (reference, tenant_id, op, at) = (stored.reference, stored.tenant_id, 'grant', stored.granted_at))
UNION ALL
SELECT tenant_id, format('keeps %s of credit for hold %s, but its moves add up to %s, and the hold reserves %s',
                         trim_scale(own), hold_id, trim_scale(derived), trim_scale(coalesce(reserved, 0)))
FROM (SELECT tenant_id, hold_id, sum(own) AS own, sum(derived) AS derived
      FROM (SELECT tenant_id, hold_id, amount AS own, 0 AS derived FROM holdkeeper.kept_credit
            UNION ALL
            SELECT tenant_id, hold_id, 0, CASE WHEN kind = 'kept' THEN amount ELSE -amount END
            FROM holdkeeper.credit_move WHERE hold_id IS NOT NULL) both_sides
      GROUP BY 1, 2) by_hold
LEFT JOIN holdkeeper.holds USING (hold_id) WHERE own <> derived OR own > coalesce(reserved, 0)
