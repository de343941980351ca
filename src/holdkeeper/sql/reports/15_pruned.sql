-- What reports know of pruned charges: their sums by budget and day.

-- NULL if none of its charges is pruned. Members' zones differ by up to 26 hours, so it lies in the last three days.
CREATE OR REPLACE FUNCTION holdkeeper.last_pruned_at(budget text) RETURNS timestamptz
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT max(last_at) FROM (
        SELECT last_at FROM holdkeeper.pruned_total WHERE tenant_id = budget AND charges > 0 ORDER BY day DESC LIMIT 3
    ) last_days);
END $$;

-- How many of a budget's charges are pruned.
CREATE OR REPLACE FUNCTION holdkeeper.pruned_charges(budget text) RETURNS bigint
LANGUAGE sql STABLE AS $$ SELECT coalesce(sum(charges), 0) FROM holdkeeper.pruned_total WHERE tenant_id = budget $$;

-- NULL unless `spend` would need more of some pruned charge than the sums say: its metadata, or its other budgets.
CREATE OR REPLACE FUNCTION holdkeeper.spend_refusal(
    first_day date, last_day date, grouped_by text, budget text, prefixes text[]
) RETURNS json LANGUAGE plpgsql STABLE SET plan_cache_mode = force_custom_plan AS $$
DECLARE
    by_metadata CONSTANT boolean := grouped_by ^@ 'metadata.';
    pruned_day CONSTANT date := (
        SELECT max(day) FROM holdkeeper.pruned_total WHERE day BETWEEN first_day AND last_day AND CASE
            WHEN budget IS NULL THEN by_metadata AND charges + own_charges > 0 AND own_charges > 0
                                     AND holdkeeper.has_prefix(tenant_id, prefixes)
            WHEN by_metadata OR grouped_by = 'budget' THEN tenant_id = budget AND charges > 0
            WHEN grouped_by = 'tenant' OR prefixes IS NOT NULL THEN tenant_id = budget AND charges > own_charges END);
BEGIN
    RETURN CASE WHEN pruned_day IS NOT NULL THEN holdkeeper.refusal('invalid_input', format(
        'Charges up to %s have been pruned, and only their totals by budget and day are left; start on %s, or %s.',
        to_json(pruned_day) #>> '{}', to_json(pruned_day + 1) #>> '{}',
        CASE WHEN budget IS NULL THEN 'go by tenant, budget or day' ELSE 'go by day with no prefix' END)) END;
END $$;
