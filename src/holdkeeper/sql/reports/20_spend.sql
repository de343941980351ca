-- `spend`: the charges of some days, added up by a key.

-- `grouped_by` is tenant, day, budget or metadata.KEY. `budget` keeps the charges that counted against it. `prefixes`
-- keep the tenants, or when grouping by budget the budgets, whose names begin so.
-- It is planned for each call's arguments, which leaves only the branches that the call needs. With no sequential
-- scan, it reads only its days, and only their holds.
CREATE OR REPLACE FUNCTION holdkeeper.spend_report(
    first_day date, last_day date, grouped_by text, budget text, prefixes text[]
) RETURNS TABLE (key text, spent numeric, charges bigint)
LANGUAGE plpgsql STABLE SET plan_cache_mode = force_custom_plan SET enable_seqscan = off SET jit = off AS $$
DECLARE
    days CONSTANT date[] := holdkeeper.charge_days(first_day, last_day);
    metadata_key CONSTANT text := substring(grouped_by FROM '^metadata\.(.*)');
BEGIN
    RETURN QUERY
    WITH chosen AS NOT MATERIALIZED (
        SELECT day, tenant_id, also, amount, metadata FROM holdkeeper.detailed_charge
        WHERE budget IS NULL AND day BETWEEN first_day AND last_day
        UNION ALL
        SELECT day, tenant_id, also, amount, metadata FROM holdkeeper.budget_charge
        WHERE budget_id = budget AND day = ANY (days)
    ), keyed(name, amount) AS (
        SELECT CASE grouped_by WHEN 'tenant' THEN tenant_id
                               WHEN 'day' THEN to_char(day::timestamp, 'YYYY-MM-DD')
                               ELSE metadata ->> metadata_key END, amount
        FROM chosen WHERE grouped_by <> 'budget' AND holdkeeper.has_prefix(tenant_id, prefixes)
        UNION ALL
        SELECT name, amount FROM (SELECT unnest(tenant_id || also) AS name, amount FROM chosen) under_each
        WHERE grouped_by = 'budget' AND holdkeeper.has_prefix(name, prefixes)
    )
    SELECT name COLLATE "C", trim_scale(sum(amount)), count(*) FROM keyed GROUP BY 1 ORDER BY 1;
END $$;
