-- What counts against each budget's caps, by quarter of an hour and in its current period, against its charges.
-- Give-backs undo a hold's latest charges first. So what is left of its charges up to any one of them is `lowest`, the
-- lowest cost that the hold has had since, and what is left of that one charge is the rise in `lowest`.
-- What lies before a budget's last pruned charge counts against no cap but one for its lifetime.

WITH stepped AS (
    SELECT *, sum(amount) OVER in_order AS cost, row_number() OVER in_order AS step
    FROM holdkeeper.charge WHERE hold_id IN (SELECT hold_id FROM holdkeeper.charge WHERE amount < 0)
    WINDOW in_order AS (
        PARTITION BY hold_id ORDER BY hold_version NULLS FIRST, at, amount DESC ROWS UNBOUNDED PRECEDING)
), lowered AS (
    SELECT *, min(cost) OVER (PARTITION BY hold_id ORDER BY step DESC) AS lowest FROM stepped
), counted AS (
    SELECT name AS tenant_id, starts_at, sum(amount) AS amount, sum(recorded) AS recorded
    FROM (SELECT holdkeeper.quarter_of(at) AS starts_at, tenant_id, also, sum(amount) AS amount, sum(amount) AS recorded
          FROM holdkeeper.charge GROUP BY 1, 2, 3
          UNION ALL  -- less what has been given back of them
          SELECT holdkeeper.quarter_of(at), tenant_id, also,
                 lowest - lag(lowest, 1, 0) OVER (PARTITION BY hold_id ORDER BY step) - amount, 0
          FROM lowered) charges, unnest(tenant_id || also) name
    GROUP BY name, starts_at
), stored AS (
    SELECT tenant_id, starts_at, sum(spent) AS spent, sum(backdated) AS backdated
    FROM (SELECT tenant_id, starts_at, spent, backdated FROM holdkeeper.quarter_total
          UNION ALL SELECT tenant_id, quarter, quarter_spent, 0 FROM holdkeeper.budget) both_places
    GROUP BY 1, 2
), pruned AS (
    SELECT tenant_id, sum(spent) AS pruned_spent, max(last_at) AS pruned_until FROM holdkeeper.pruned_total GROUP BY 1
), quarters AS NOT MATERIALIZED (
    SELECT * FROM stored FULL JOIN counted USING (tenant_id, starts_at) LEFT JOIN pruned USING (tenant_id)
    WHERE (starts_at <= pruned_until) IS NOT TRUE
), compared(name, own, period, derived) AS (
    SELECT tenant_id, coalesce(spent, 0), 'in the 15 minutes from ' || holdkeeper.time_text(starts_at),
           coalesce(amount, 0)
    FROM quarters
    UNION ALL
    SELECT tenant_id, coalesce(spent - backdated, 0),
           'as recorded in the 15 minutes from ' || holdkeeper.time_text(starts_at), coalesce(recorded, 0)
    FROM quarters WHERE coalesce(spent, 0) = coalesce(amount, 0)  -- or else it is listed already
    UNION ALL
    SELECT budget.tenant_id, cap.spent, CASE WHEN other_caps IS NULL THEN 'this period' ELSE 'this ' || cap.period END,
           coalesce(sum(amount), 0) + CASE WHEN cap.period = 'lifetime' THEN coalesce(min(pruned_spent), 0) ELSE 0 END
    FROM holdkeeper.budget LEFT JOIN pruned USING (tenant_id) CROSS JOIN holdkeeper.caps_of(budget) cap
    LEFT JOIN counted
      ON counted.tenant_id = budget.tenant_id
     AND holdkeeper.local_day(budget, starts_at) BETWEEN cap.first_day AND cap.end_day - 1
    WHERE current_from < current_until AND (holdkeeper.day_start(budget, cap.first_day) <= pruned_until) IS NOT TRUE
    GROUP BY budget.tenant_id, cap.period, cap.spent
)
SELECT name, format('has spent %s %s, but its charges add up to %s', trim_scale(own), period, trim_scale(derived))
FROM compared WHERE own <> derived
