-- Each charge and each day's total, against the audit records. A day follows the zone that its budget had then.

WITH zone_span AS (
    SELECT tenant AS name, zone, place AS since, lead(place) OVER (PARTITION BY tenant ORDER BY place) AS until
    FROM (SELECT tenant, place, settings ->> 'timezone' AS zone,
                 lag(settings ->> 'timezone') OVER (PARTITION BY tenant ORDER BY place) AS earlier_zone
          FROM holdkeeper.records WHERE kind = 'budget_set') settings
    WHERE zone IS DISTINCT FROM earlier_zone
), recorded AS (
    -- Once for each of a charge's budgets.
    SELECT charged.*, (at AT TIME ZONE coalesce(zone, 'UTC'))::date AS day
    FROM (SELECT name, place, at, tenant, also, hold_id, charge
          FROM holdkeeper.records, unnest(tenant || also) name WHERE charge <> 0) charged
    LEFT JOIN zone_span span ON span.name = charged.name AND place > since AND (until IS NULL OR place < until)
)
SELECT name, format('has spent %s on %s, but its audit records add up to %s',
                    trim_scale(coalesce(spent, 0)), day, trim_scale(coalesce(derived, 0)))
FROM (SELECT name, day, sum(charge) AS derived
      FROM (SELECT name, day, charge FROM recorded
            UNION ALL SELECT tenant_id, day, spent FROM holdkeeper.pruned_total) kept_and_pruned
      GROUP BY name, day) by_day
FULL JOIN holdkeeper.daily_spend stored(name, day, spent) USING (name, day)
WHERE coalesce(spent, 0) <> coalesce(derived, 0)
UNION ALL
SELECT tenant, format('has %s charge of %s at %s, dated %s',
                      CASE WHEN sum(copies) > 0 THEN 'an unrecorded' ELSE 'lost a' END,
                      trim_scale(amount), holdkeeper.time_text(at), day)
FROM (SELECT tenant_id AS tenant, also, hold_id, at, day, amount, 1 AS copies FROM holdkeeper.charge
      UNION ALL
      SELECT tenant, also, hold_id, at, day, charge, -1 FROM recorded WHERE name = tenant) both_sides
GROUP BY tenant, also, hold_id, at, day, amount HAVING sum(copies) <> 0
