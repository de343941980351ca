-- The sealer. It runs inside the server so that no client can forge a record, or stall while it has the head locked.

CREATE OR REPLACE FUNCTION holdkeeper.refuse_edit() RETURNS trigger
LANGUAGE plpgsql AS $$
BEGIN
    RAISE EXCEPTION 'holdkeeper.audit is append-only' USING ERRCODE = 'insufficient_privilege';
END $$;

CREATE OR REPLACE TRIGGER append_only BEFORE UPDATE OR DELETE OR TRUNCATE ON holdkeeper.audit
    FOR EACH STATEMENT EXECUTE FUNCTION holdkeeper.refuse_edit();

-- Removes the oldest pending changes, and returns their records in order. `extra` is the exact text that is hashed.
-- The file's name ends with `expired_hold_id` where there is one, and otherwise with the record's seq.
CREATE OR REPLACE FUNCTION holdkeeper.take_pending(most_changes integer)
RETURNS TABLE (ts_ns bigint, extra text, path_start text, expired_hold_id uuid) LANGUAGE sql AS $$
    WITH taken AS (
        DELETE FROM holdkeeper.audit_pending pending
        WHERE id = ANY (ARRAY(SELECT id FROM holdkeeper.audit_pending ORDER BY id LIMIT most_changes))
        RETURNING id, kind, hold_id, holdkeeper.nanoseconds(at) AS ts_ns,
                  json_strip_nulls(holdkeeper.record_fields(pending))::text AS extra,
                  regexp_replace(left(coalesce(tenant_id, 'all'), 64) COLLATE "C", '[^A-Za-z0-9]', '-', 'g') AS slug
    ), staged AS (
        -- One stored expiry becomes three records. The last can exist only because the expiry committed.
        SELECT kind || stage AS kind, slug, CASE WHEN kind = 'hold_expired' THEN hold_id END AS expired_hold_id,
               CASE WHEN stage = '_completed' THEN greatest(ts_ns, holdkeeper.nanoseconds(holdkeeper.clock()))
                    ELSE ts_ns END AS ts_ns,
               CASE WHEN stage = '' THEN extra
                    ELSE replace(extra, '"kind":"ai.hold_expired', '"kind":"ai.hold_expired' || stage) END AS extra
        FROM (SELECT * FROM taken ORDER BY id) ordered,
             unnest(CASE WHEN kind = 'hold_expired' THEN '{_started,"",_completed}'::text[] ELSE '{""}' END) stage
    )
    SELECT ts_ns, extra,
           concat('memories/decisions/ai-invocations/', ts_ns / 1000000, '_', slug, '_', replace(kind, '_', '-'), '_'),
           expired_hold_id
    FROM staged
$$;

-- Moves the oldest pending changes into the chain, and returns its head.
-- `upto` is the newest change that had committed when the caller began; `more` says that some of those remain.
CREATE OR REPLACE FUNCTION holdkeeper.seal(
    INOUT upto bigint DEFAULT NULL, OUT more boolean, OUT seq bigint, OUT chain text
) LANGUAGE plpgsql SET lock_timeout = '5s' AS $$  -- or sealers whose clients have given up would pile up
DECLARE
    most_changes CONSTANT integer := 2000;
    taken record;
    last holdkeeper.audit;
    sealed holdkeeper.audit[] := '{}';
BEGIN
    upto := coalesce(upto, (SELECT max(id) FROM holdkeeper.audit_pending), 0);
    -- The row lock is a write, so this commit also flushes whatever was committed without waiting before it.
    PERFORM holdkeeper.commit_durably();
    SELECT head.seq, head.chain INTO STRICT last.seq, last.chain FROM holdkeeper.chain_head head FOR UPDATE;

    last.op := 'put';
    FOR taken IN SELECT * FROM holdkeeper.take_pending(most_changes) LOOP
        last.seq := last.seq + 1;
        last.ts_ns := taken.ts_ns;
        last.path := taken.path_start || coalesce(taken.expired_hold_id::text, last.seq::text) || '.md';
        last.extra := taken.extra::jsonb;
        last.prev_chain := last.chain;
        last.chain := encode(sha256(convert_to(concat(
            '{"extra":', taken.extra, ',"op":"', last.op, '","path":"', last.path, '","prev_chain":"', last.prev_chain,
            '","seq":', last.seq, ',"ts_ns":', last.ts_ns, '}'
        ), 'UTF8') || decode(last.prev_chain, 'hex')), 'hex');
        sealed := array_append(sealed, last);
    END LOOP;

    IF sealed <> '{}' THEN
        INSERT INTO holdkeeper.audit (seq, ts_ns, op, path, extra, prev_chain, chain)
        SELECT new.seq, new.ts_ns, new.op, new.path, new.extra, new.prev_chain, new.chain FROM unnest(sealed) new;
        UPDATE holdkeeper.chain_head SET seq = last.seq, chain = last.chain;
    END IF;
    seq := last.seq;
    chain := last.chain;
    more := cardinality(sealed) >= most_changes
        AND coalesce((SELECT min(id) FROM holdkeeper.audit_pending) <= upto, false);
END $$;
