-- Each budget's settings and caps, against its audit records.

WITH latest AS (
    SELECT DISTINCT ON (tenant) tenant, settings AS recorded FROM holdkeeper.records
    WHERE kind IN ('budget_set', 'budget_deleted') ORDER BY tenant, place DESC
), compared AS (
    SELECT coalesce(tenant_id, tenant) AS name, budget,
           -- The records of version 1 give a prepaid budget's credit as its cap.
           recorded - CASE WHEN recorded -> 'prepaid' = 'true' THEN 'cap_usd' ELSE '' END AS recorded
    FROM (SELECT tenant_id, budget FROM holdkeeper.budget) stored FULL JOIN latest ON tenant_id = tenant
), grants AS (
    SELECT tenant, at, amount FROM holdkeeper.records WHERE kind = 'cap_raised'
), caps AS (
    SELECT name, cap.period, coalesce(cap.cap, 'Infinity') AS own,
           coalesce(recorded -> 'caps' ->> cap.period, recorded ->> 'cap_usd', 'Infinity')::numeric AS set_to,
           coalesce(sum(amount), 0) AS granted
    FROM compared CROSS JOIN holdkeeper.caps_of(budget) cap LEFT JOIN grants
      ON tenant = name AND holdkeeper.local_day(budget, at) BETWEEN cap.first_day AND cap.end_day - 1
    WHERE (budget).current_from < (budget).current_until AND NOT (budget).prepaid GROUP BY 1, 2, 3, 4
)
SELECT name, 'has other settings than its audit records give it'
FROM compared, LATERAL (SELECT (budget).*) has, holdkeeper.with_settings(budget, has.settings) due
WHERE recorded IS DISTINCT FROM
      CASE WHEN has.defined THEN holdkeeper.settings_record(has.settings, has.follows, has.own)::jsonb END
   OR (has.defined, has.prepaid, has.timezone, has.also, has.mode)
   <> (due.defined, due.prepaid, due.timezone, due.also, due.mode)
   OR has.defined AND holdkeeper.has_current_settings(budget) AND has.settings <> (holdkeeper.resolved(budget)).settings
UNION ALL
SELECT name, 'has other caps than its settings give it' FROM compared
WHERE (budget).defined AND (budget).current_from < (budget).current_until
  AND ARRAY(SELECT period FROM holdkeeper.caps_of(budget) ORDER BY 1)
   <> ARRAY(SELECT jsonb_object_keys((budget).settings -> 'caps') ORDER BY 1)
UNION ALL
SELECT name, format('has cap %s, but its audit records add up to %s', trim_scale(own), trim_scale(derived))
FROM caps, LATERAL (SELECT CASE WHEN set_to = 0 THEN 0 ELSE greatest(set_to + granted, 0) END) v(derived)
WHERE own <> derived
UNION ALL
SELECT tenant, format('has %s grant of %s at %s', CASE WHEN sum(copies) > 0 THEN 'an unrecorded' ELSE 'lost a' END,
                      trim_scale(amount), holdkeeper.time_text(at))
FROM (SELECT tenant_id AS tenant, at, amount, 1 AS copies FROM holdkeeper.granted
      UNION ALL SELECT *, -1 FROM grants) both_sides
GROUP BY tenant, at, amount HAVING sum(copies) <> 0
