-- Each budget's totals of credit against its moves, and its allowance against its audit records.

WITH moved AS (
    SELECT tenant_id,
           sum(CASE WHEN kind IN ('granted', 'renewed') THEN amount WHEN kind IN ('debited', 'expired') THEN -amount
                    ELSE 0 END) AS cap,
           sum(CASE WHEN kind = 'used' THEN amount ELSE 0 END) AS used,
           sum(CASE kind WHEN 'debited' THEN amount WHEN 'taken_back' THEN -amount ELSE 0 END) AS to_take_back,
           max(grant_number) AS last_grant,
           (array_agg(expires_at ORDER BY id DESC) FILTER (WHERE kind = 'renewed'))[1] AS renewed_until
    FROM holdkeeper.credit_move GROUP BY tenant_id
), allowed AS (
    SELECT DISTINCT ON (tenant) tenant COLLATE "C" AS tenant_id, credit AS recorded FROM holdkeeper.records
    WHERE kind = 'allowance_set' ORDER BY tenant, place DESC
), compared AS (
    SELECT tenant_id, budget, account, moved, recorded,
           budget.prepaid AND current_from < budget.current_until AS is_summed
    FROM holdkeeper.budget FULL JOIN holdkeeper.credit_account account USING (tenant_id)
    FULL JOIN moved USING (tenant_id) LEFT JOIN allowed USING (tenant_id)
    WHERE budget.prepaid OR budget.renews_at IS NOT NULL OR account.cap IS NOT NULL OR moved.cap IS NOT NULL
)
SELECT tenant_id, format('has %s %s, but its audit records add up to %s',
                         figure, trim_scale(coalesce(own, 0)), trim_scale(coalesce(derived, 0)))
FROM compared, LATERAL (VALUES
    ('cap', CASE WHEN is_summed THEN coalesce((budget).cap, 'Infinity') ELSE (moved).cap END, (moved).cap),
    ('credit granted', (account).cap, (moved).cap),
    ('credit used', (account).used, (moved).used),
    ('credit to take back', (account).to_take_back, (moved).to_take_back),
    ('grants', (account).last_grant, (moved).last_grant)
) figures(figure, own, derived)
WHERE coalesce(own, 0) <> coalesce(derived, 0)
UNION ALL
SELECT tenant_id, format('has used %s of its grants, but has spent only %s',
                         trim_scale((account).used), trim_scale((budget).spent))
FROM compared WHERE is_summed AND (account).used > (budget).spent
UNION ALL
SELECT tenant_id, 'has another allowance than its audit records give it' FROM compared
WHERE recorded IS DISTINCT FROM holdkeeper.allowance_record(account)::jsonb
   OR (budget).renews_at
      IS DISTINCT FROM CASE WHEN recorded IS NOT NULL THEN coalesce((account).renews_at, 'infinity') END
   OR (account).renews_at <> CASE WHEN (account).renewal = 0 THEN (account).starts_at ELSE (moved).renewed_until END
UNION ALL
SELECT tenant_id, 'would miss an expiry or a renewal of its credit' FROM compared
WHERE (account).due_at IS DISTINCT FROM least((account).renews_at, (
          SELECT min(expires_at) FROM holdkeeper.credit_grant WHERE tenant_id = compared.tenant_id AND live > 0))
   OR (is_summed AND (budget).current_until > (account).due_at)
   OR (budget).has_kept_credit <> EXISTS (SELECT FROM holdkeeper.kept_credit WHERE tenant_id = compared.tenant_id)
