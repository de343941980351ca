-- No period but a lifetime is as long as what pruning keeps, and that one is summed by days. So nothing reads a
-- budget's totals by quarter of an hour up to its last pruned charge. They are sums of charges, so none is archived.

-- Deletes some of those, for the budgets from the name `start` on. Returns where to go on, or NULL at the end.
CREATE OR REPLACE FUNCTION holdkeeper.drop_old_quarters(start text) RETURNS text
LANGUAGE plpgsql SET plan_cache_mode = force_custom_plan SET enable_seqscan = off SET jit = off AS $$
DECLARE
    most_budgets CONSTANT integer := 500;
    most_rows CONSTANT integer := 10000;
    names CONSTANT text[] := ARRAY(
        SELECT tenant_id FROM holdkeeper.budget WHERE tenant_id >= start ORDER BY tenant_id LIMIT most_budgets + 1);
    old tid[];
    reached text;
BEGIN
    SELECT array_agg(row_id), max(name COLLATE "C") INTO old, reached FROM (
        SELECT row_id, name FROM unnest(names) name, holdkeeper.last_pruned_at(name) last_at, LATERAL (
            SELECT ctid AS row_id FROM holdkeeper.quarter_total WHERE tenant_id = name AND starts_at <= last_at
            FOR UPDATE SKIP LOCKED) unlocked
        LIMIT most_rows) found;
    DELETE FROM holdkeeper.quarter_total WHERE ctid = ANY (old);
    RETURN CASE WHEN cardinality(old) = most_rows THEN reached ELSE names[most_budgets + 1] END;
END $$;
