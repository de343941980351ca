-- The lock order: budgets by name, then holds by id. A heartbeat locks its hold alone, and the sweeper takes its
-- locks without waiting, so neither can close a cycle.
--
-- `patience_ms` is how long to wait in all: 0 for not at all, NULL for as long as it takes. Rows that stay locked
-- are left out of the result.

CREATE OR REPLACE FUNCTION holdkeeper.wait_for_budget(name text, patience_ms double precision) RETURNS boolean
LANGUAGE plpgsql SET lock_timeout = 0 AS $$  -- the SET clause puts the caller's timeout back
BEGIN
    PERFORM set_config('lock_timeout', ceil(patience_ms)::text, true);
    PERFORM FROM holdkeeper.budget WHERE tenant_id = name FOR NO KEY UPDATE;
    RETURN true;
EXCEPTION WHEN lock_not_available THEN
    RETURN false;
END $$;

-- `stuck` names a budget that has been locked for long. All the patience goes to it, before any other is taken,
-- so that the wait delays no other budget.
CREATE OR REPLACE FUNCTION holdkeeper.lock_budgets(names text[], patience_ms integer, stuck text)
RETURNS holdkeeper.budget[] LANGUAGE plpgsql AS $$
DECLARE
    give_up_at timestamptz;
    left_ms double precision;
    name text;
BEGIN
    IF patience_ms IS NULL THEN
        RETURN ARRAY(SELECT budget FROM holdkeeper.budget WHERE tenant_id = ANY (names)
                     ORDER BY tenant_id FOR NO KEY UPDATE);
    ELSIF stuck IS NOT NULL THEN
        PERFORM holdkeeper.wait_for_budget(stuck, patience_ms);
    ELSIF patience_ms > 0 THEN
        give_up_at := clock_timestamp() + patience_ms * interval '1 ms';
        FOR name IN SELECT DISTINCT unnest(names) COLLATE "C" ORDER BY 1 LOOP
            PERFORM FROM holdkeeper.budget WHERE tenant_id = name FOR NO KEY UPDATE SKIP LOCKED;
            CONTINUE WHEN FOUND;
            left_ms := 1000 * extract(epoch FROM give_up_at - clock_timestamp());
            EXIT WHEN left_ms <= 0;
            PERFORM holdkeeper.wait_for_budget(name, left_ms);
        END LOOP;
    END IF;
    RETURN ARRAY(SELECT budget FROM holdkeeper.budget WHERE tenant_id = ANY (names) FOR NO KEY UPDATE SKIP LOCKED);
END $$;

CREATE OR REPLACE FUNCTION holdkeeper.lock_holds(ids uuid[], wait boolean)
RETURNS holdkeeper.hold[] LANGUAGE plpgsql AS $$
BEGIN
    IF wait THEN
        RETURN ARRAY(SELECT hold FROM holdkeeper.hold hold WHERE id = ANY (ids) ORDER BY id FOR NO KEY UPDATE);
    END IF;
    RETURN ARRAY(SELECT hold FROM holdkeeper.hold hold WHERE id = ANY (ids) FOR NO KEY UPDATE SKIP LOCKED);
END $$;

-- An attempt that the network held back could undo a later call, or apply after its retry was refused. So it names the
-- time at which its caller gives up, and is not applied after that. This is the real clock, as that patience is real.
CREATE OR REPLACE FUNCTION holdkeeper.is_late(not_after double precision) RETURNS boolean
LANGUAGE sql VOLATILE AS $$ SELECT clock_timestamp() > to_timestamp(not_after) $$;

-- The answer to a call whose budget or hold is not among the locked rows. `busy` means "send it again", and its
-- message names the budget to wait for.
CREATE OR REPLACE FUNCTION holdkeeper.without_budget(name text) RETURNS holdkeeper.result
LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN EXISTS (SELECT FROM holdkeeper.budget WHERE tenant_id = name)
                THEN holdkeeper.refusal('busy', name) ELSE holdkeeper.unknown_tenant(name) END
$$;

CREATE OR REPLACE FUNCTION holdkeeper.without_hold(hold_id uuid) RETURNS holdkeeper.result
LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN EXISTS (SELECT FROM holdkeeper.hold WHERE id = hold_id)
                THEN holdkeeper.refusal('busy', NULL)
                ELSE holdkeeper.refusal('unknown_hold', format('There is no hold %s.', hold_id)) END
$$;
