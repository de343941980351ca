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
    ), pruned AS NOT MATERIALIZED (  -- see spend_refusal() for what these cannot answer
        SELECT *, grouped_by = 'budget' OR (grouped_by = 'day' AND budget IS NOT NULL) AS with_members
        FROM holdkeeper.pruned_total total
        WHERE day BETWEEN first_day AND last_day
          AND CASE WHEN budget IS NULL THEN total.charges + own_charges > 0 ELSE tenant_id = budget END
    ), keyed(name, amount, count) AS (
        SELECT CASE grouped_by WHEN 'tenant' THEN tenant_id
                               WHEN 'day' THEN to_char(day::timestamp, 'YYYY-MM-DD')
                               ELSE metadata ->> metadata_key END, amount, 1
        FROM chosen WHERE grouped_by <> 'budget' AND holdkeeper.has_prefix(tenant_id, prefixes)
        UNION ALL
        SELECT name, amount, 1 FROM (SELECT unnest(tenant_id || also) AS name, amount FROM chosen) under_each
        WHERE grouped_by = 'budget' AND holdkeeper.has_prefix(name, prefixes)
        UNION ALL
        SELECT CASE grouped_by WHEN 'day' THEN to_char(day::timestamp, 'YYYY-MM-DD') ELSE nullif(tenant_id, '') END,
               CASE WHEN with_members THEN charged ELSE own_charged END,
               CASE WHEN with_members THEN pruned.charges ELSE own_charges END
        FROM pruned WHERE metadata_key IS NULL AND holdkeeper.has_prefix(tenant_id, prefixes)
    )
    SELECT name COLLATE "C", trim_scale(sum(amount)), sum(count)::bigint FROM keyed WHERE count > 0
    GROUP BY 1 ORDER BY 1;
END $$;

-- The amounts of `spend` by day for one budget, but from its totals. Those go by the budget's zone, so it reads only
-- the charges that have another date in their tenant's zone, and moves them. Days that add up to 0 are left out.
CREATE OR REPLACE FUNCTION holdkeeper.daily_spend_report(name text, first_day date, last_day date)
RETURNS TABLE (day date, spent numeric)
LANGUAGE plpgsql STABLE SET plan_cache_mode = force_custom_plan SET enable_seqscan = off SET jit = off AS $$
#variable_conflict use_column
DECLARE
    budget CONSTANT holdkeeper.budget := (SELECT stored FROM holdkeeper.budget stored WHERE tenant_id = name);
    days CONSTANT date[] := holdkeeper.charge_days(first_day - 2, last_day + 2);  -- zones differ by up to 26 hours
    -- Its totals go with its pruned charges, so up to this day it adds up their sums and the charges that are left.
    pruned_day CONSTANT date := least(
        coalesce(holdkeeper.utc_day(holdkeeper.last_pruned_at(name)) + 2, '-infinity'), last_day);
BEGIN
    IF first_day <= pruned_day THEN
        RETURN QUERY SELECT key::date, spent FROM holdkeeper.spend_report(first_day, pruned_day, 'day', name, NULL)
                     WHERE spent <> 0;
        first_day := pruned_day + 1;
    END IF;
    RETURN QUERY
    WITH redated AS (
        SELECT chosen.day, at, amount FROM unnest(days) chosen(day), LATERAL (
            SELECT at, amount FROM holdkeeper.budget_charge
            WHERE budget_id = name AND day = chosen.day AND at < holdkeeper.day_start(budget, chosen.day)
            UNION ALL
            SELECT at, amount FROM holdkeeper.budget_charge
            WHERE budget_id = name AND day = chosen.day AND at >= holdkeeper.day_start(budget, chosen.day + 1)
            OFFSET 0) of_day  -- so that it is planned for one day at a time
    ), parts(day, amount) AS (
        SELECT holdkeeper.local_day(budget, starts_at), spent - backdated FROM holdkeeper.quarter_total
        WHERE tenant_id = name AND starts_at >= holdkeeper.day_start(budget, first_day)
          AND starts_at < holdkeeper.day_start(budget, last_day + 1)
        UNION ALL SELECT holdkeeper.local_day(budget, budget.quarter), budget.quarter_spent
        UNION ALL SELECT holdkeeper.local_day(budget, at), -amount FROM redated
        UNION ALL SELECT day, amount FROM redated
    )
    SELECT day, trim_scale(sum(amount)) FROM parts WHERE day BETWEEN first_day AND last_day
    GROUP BY day HAVING sum(amount) <> 0 ORDER BY day;
END $$;

-- How many charges a budget has in these days. It stops counting at `most`.
CREATE OR REPLACE FUNCTION holdkeeper.count_charges(name text, first_day date, last_day date, most integer)
RETURNS bigint LANGUAGE plpgsql STABLE
SET plan_cache_mode = force_custom_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    days CONSTANT date[] := holdkeeper.charge_days(first_day, last_day);
BEGIN
    RETURN (SELECT count(*) FROM (
        SELECT FROM holdkeeper.budget_charge WHERE budget_id = name AND day = ANY (days) LIMIT most) counted);
END $$;
