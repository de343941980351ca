-- Pruning on a gateway's database takes only the chain, and carries nothing over. The holds are the gateway's.

CREATE OR REPLACE FUNCTION holdkeeper.lock_for_pruning(step holdkeeper.prune_step) RETURNS holdkeeper.prune_step
LANGUAGE sql AS $$ SELECT step $$;

CREATE OR REPLACE FUNCTION holdkeeper.narrowed(step holdkeeper.prune_step) RETURNS holdkeeper.prune_step
LANGUAGE sql STABLE AS $$ SELECT step $$;

CREATE OR REPLACE FUNCTION holdkeeper.rows_to_prune(step holdkeeper.prune_step)
RETURNS TABLE (table_name text, row_ids tid[]) LANGUAGE sql STABLE AS $$ SELECT NULL, NULL::tid[] WHERE false $$;

CREATE OR REPLACE FUNCTION holdkeeper.carry_over(step holdkeeper.prune_step) RETURNS numeric
LANGUAGE sql AS $$ SELECT 0 $$;

CREATE OR REPLACE FUNCTION holdkeeper.carried_digest() RETURNS numeric
LANGUAGE sql STABLE AS $$ SELECT 0 $$;
