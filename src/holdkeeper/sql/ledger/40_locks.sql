-- The lock order: budgets by name, then holds by id. A heartbeat locks its hold alone, and the sweeper takes its
-- locks without waiting, so neither can cause a deadlock.
--
-- `lock_wait_ms` is how long to wait in all: 0 for not at all, NULL for as long as it takes. Rows that stay locked
-- are left out of the result.

CREATE OR REPLACE FUNCTION holdkeeper.wait_for_budget(name text, lock_wait_ms double precision) RETURNS boolean
LANGUAGE plpgsql SET lock_timeout = 0 AS $$  -- the SET clause puts the caller's timeout back
BEGIN
    PERFORM set_config('lock_timeout', ceil(lock_wait_ms)::text, true);
    PERFORM FROM holdkeeper.budget WHERE tenant_id = name FOR NO KEY UPDATE;
    RETURN true;
EXCEPTION WHEN lock_not_available THEN
    RETURN false;
END $$;

-- `wait_for` names a budget that has been locked for long. It alone is waited for, before any other is locked,
-- so that the wait delays no other budget.
CREATE OR REPLACE FUNCTION holdkeeper.lock_budgets(names text[], lock_wait_ms integer, wait_for text)
RETURNS holdkeeper.budget[] LANGUAGE plpgsql AS $$
DECLARE
    give_up_at timestamptz;
    left_ms double precision;
    name text;
BEGIN
    IF names = '{}' THEN
        RETURN '{}';
    ELSIF lock_wait_ms IS NULL THEN
        RETURN ARRAY(SELECT budget FROM holdkeeper.budget WHERE tenant_id = ANY (names)
                     ORDER BY tenant_id FOR NO KEY UPDATE);
    ELSIF wait_for IS NOT NULL THEN
        PERFORM holdkeeper.wait_for_budget(wait_for, lock_wait_ms);
    ELSIF lock_wait_ms > 0 THEN
        give_up_at := clock_timestamp() + lock_wait_ms * interval '1 ms';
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
    IF ids = '{}' THEN
        RETURN '{}';
    ELSIF wait THEN
        RETURN ARRAY(SELECT hold FROM holdkeeper.hold hold WHERE id = ANY (ids) ORDER BY id FOR NO KEY UPDATE);
    END IF;
    RETURN ARRAY(SELECT hold FROM holdkeeper.hold hold WHERE id = ANY (ids) FOR NO KEY UPDATE SKIP LOCKED);
END $$;
