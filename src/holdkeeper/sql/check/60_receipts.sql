-- The receipts of grants, adjustments and refunds, against the audit records. Without one, a repeat would apply again.
-- A refund may state no amount, and one of nothing has a receipt but no record.

WITH receipted(op, kinds, word) AS (
    VALUES ('grant', '{credit_granted, credit_debited, cap_raised}'::text[], 'grant'),
           ('adjust', '{spend_adjusted}', 'adjustment'), ('refund', '{hold_refunded}', 'refund')
), both_sides AS (
    SELECT tenant_id AS tenant, word, hold_id, at, amount, 1 AS copies FROM holdkeeper.receipt JOIN receipted USING (op)
    UNION ALL
    SELECT tenant, word, coalesce(hold_id, pruned_hold_id), at,
           CASE WHEN records.kind = 'credit_debited' THEN -amount ELSE amount END, -1
    FROM holdkeeper.records JOIN receipted ON records.kind = ANY (kinds)
)
SELECT tenant, format('has %s receipt for the %s at %s',
                      CASE WHEN sum(copies) > 0 THEN 'an unrecorded' ELSE 'lost the' END,
                      word, holdkeeper.time_text(at))
FROM both_sides GROUP BY tenant, word, hold_id, at, CASE WHEN word <> 'refund' THEN amount END
HAVING sum(copies) < 0 OR (sum(copies) > 0 AND word <> 'refund')
