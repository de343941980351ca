-- Each hold, against its audit records. The reference of one that is gone or open again could be charged a second time.

SELECT recorded.tenant, CASE WHEN hold.hold_id IS NULL THEN format('has lost hold %s', hold_id) ELSE format(
    'has hold %s %s at a cost of %s, but its audit records leave it %s at %s',
    hold_id, hold.state, trim_scale(net_cost), recorded.state, trim_scale(cost)) END
FROM (SELECT hold_id, tenant, coalesce(max(nullif(state, 'held')), 'held') AS state, coalesce(sum(charge), 0) AS cost
      FROM holdkeeper.records WHERE hold_id IS NOT NULL GROUP BY hold_id, tenant) recorded
LEFT JOIN holdkeeper.holds hold USING (hold_id)
WHERE (hold.state, net_cost) IS DISTINCT FROM (recorded.state, cost)
