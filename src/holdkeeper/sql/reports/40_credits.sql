-- `credits`: what became of credit in some days, by category. A move is dated in its budget's zone.

-- A negative grant counts as taken back, and a cost as used, on the day on which a grant pays for it. So debt is in
-- none of the figures, and closing = opening + granted - used - expired - taken_back.
CREATE OR REPLACE FUNCTION holdkeeper.credits_report(first_day date, last_day date, tenant text, prefixes text[])
RETURNS TABLE (
    category text, opening numeric, granted numeric, used numeric, expired numeric, taken_back numeric, closing numeric
) LANGUAGE plpgsql STABLE SET plan_cache_mode = force_custom_plan SET jit = off AS $$
#variable_conflict use_column
DECLARE
    now CONSTANT timestamptz := holdkeeper.clock();
BEGIN
    RETURN QUERY
    WITH moves AS (
        SELECT tenant_id, grant_number, day, kind, amount FROM holdkeeper.credit_move
        WHERE (tenant IS NULL OR tenant_id = tenant) AND holdkeeper.has_prefix(tenant_id, prefixes)
        UNION ALL
        SELECT account.tenant_id, grant_number, day, kind, amount
        FROM holdkeeper.credit_account account JOIN holdkeeper.budget USING (tenant_id),
             holdkeeper.due_moves(budget, now) due
        WHERE (tenant IS NULL OR account.tenant_id = tenant) AND holdkeeper.has_prefix(account.tenant_id, prefixes)
          -- The others have nothing due, and asking is slow.
          AND (due_at <= now OR spent <> account.used OR budget.current_until = '-infinity')
    ), by_grant AS (
        SELECT tenant_id, grant_number, day >= first_day AS is_within, kind, sum(amount) AS amount
        FROM moves WHERE day <= last_day GROUP BY 1, 2, 3, 4
    ), by_category AS (
        SELECT category, is_within, kind, amount FROM by_grant, holdkeeper.grant_names(tenant_id, grant_number)
        UNION ALL
        SELECT category, day >= first_day, kind, amount FROM holdkeeper.erased_credit
        WHERE day <= last_day AND tenant IS NULL AND holdkeeper.has_prefix('', prefixes)
    )
    SELECT category COLLATE "C",
           trim_scale(coalesce(sum(change) FILTER (WHERE NOT is_within), 0)),
           trim_scale(coalesce(sum(amount) FILTER (WHERE is_within AND kind IN ('granted', 'renewed')), 0)),
           trim_scale(coalesce(sum(amount) FILTER (WHERE is_within AND kind = 'used'), 0)),
           trim_scale(coalesce(sum(amount) FILTER (WHERE is_within AND kind = 'expired'), 0)),
           trim_scale(coalesce(sum(amount) FILTER (WHERE is_within AND kind = 'taken_back'), 0)),
           trim_scale(sum(change))
    FROM by_category,
         LATERAL (SELECT CASE WHEN kind IN ('granted', 'renewed') THEN amount ELSE -amount END) signed(change)
    WHERE kind IN ('granted', 'renewed', 'used', 'expired', 'taken_back')
    GROUP BY 1 HAVING bool_or(is_within) OR sum(change) <> 0 ORDER BY 1;
END $$;
