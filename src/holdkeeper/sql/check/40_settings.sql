-- Each budget's settings, against its last audit record of them.

SELECT tenant, 'has other settings than its audit records give it'
FROM (SELECT DISTINCT ON (tenant) tenant, settings FROM holdkeeper.records WHERE kind = 'budget_set'
      ORDER BY tenant, place DESC) latest
JOIN holdkeeper.budget ON tenant_id = tenant
WHERE settings - 'cap_usd' <> jsonb_build_object(
    'also', also, 'period', period, 'prepaid', prepaid, 'timezone', timezone)
