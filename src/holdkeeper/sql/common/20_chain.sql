-- The sealer. It runs inside the server so that no client can forge a record, or stall while it has the head locked.

-- The record at the last checkpoint's cut exists only inside the step of pruning that is about to delete it.
CREATE OR REPLACE FUNCTION holdkeeper.refuse_edit() RETURNS trigger
LANGUAGE plpgsql AS $$
BEGIN
    IF TG_OP = 'DELETE' AND EXISTS (
        SELECT FROM holdkeeper.audit WHERE seq = (SELECT cut_seq FROM holdkeeper.last_checkpoint))
    THEN
        RETURN NULL;
    END IF;
    RAISE EXCEPTION 'holdkeeper.audit is append-only' USING ERRCODE = 'insufficient_privilege';
END $$;

CREATE OR REPLACE TRIGGER append_only BEFORE UPDATE OR DELETE OR TRUNCATE ON holdkeeper.audit
    FOR EACH STATEMENT EXECUTE FUNCTION holdkeeper.refuse_edit();

-- Removes the oldest pending changes, and returns the fields of their records, which follow the one at `last_seq`.
-- Each of `extras` is the exact text that is hashed.
CREATE OR REPLACE FUNCTION holdkeeper.take_pending(
    most_changes integer, last_seq bigint, OUT times bigint[], OUT paths text[], OUT extras text[]
) LANGUAGE plpgsql AS $$
BEGIN
    WITH taken AS (
        DELETE FROM holdkeeper.audit_pending pending
        WHERE id <= (SELECT max(id) FROM (SELECT id FROM holdkeeper.audit_pending ORDER BY id LIMIT most_changes) old)
        RETURNING id, kind, hold_id, holdkeeper.nanoseconds(at) AS ts_ns,
                  holdkeeper.record_fields(pending) AS extra,
                  regexp_replace(left(coalesce(tenant_id, 'all'), 64) COLLATE "C", '[^A-Za-z0-9]', '-', 'g') AS slug
    ), staged AS (
        -- One stored expiry becomes three records. The last can exist only because the expiry committed.
        SELECT kind || stage AS kind, slug,
               CASE WHEN kind = 'hold_expired' THEN hold_id::text
                    ELSE (last_seq + row_number() OVER ())::text END AS name_end,
               CASE WHEN stage = '_completed' THEN greatest(ts_ns, (SELECT holdkeeper.nanoseconds(holdkeeper.clock())))
                    ELSE ts_ns END AS ts_ns,
               CASE WHEN stage = '' THEN extra
                    ELSE replace(extra, '"kind":"ai.hold_expired', '"kind":"ai.hold_expired' || stage) END AS extra
        FROM (SELECT * FROM taken ORDER BY id) ordered,
             unnest(CASE WHEN kind = 'hold_expired' THEN '{_started,"",_completed}'::text[] ELSE '{""}' END) stage
    )
    SELECT array_agg(ts_ns), array_agg(extra),
           array_agg('memories/decisions/ai-invocations/' || (ts_ns / 1000000)::text || '_' || slug || '_'
                     || replace(kind, '_', '-') || '_' || name_end || '.md')
    INTO times, extras, paths FROM staged;
END $$;

-- Moves the oldest pending changes into the chain, and returns its head.
-- `upto` is the newest change that had committed when the caller began; `more` says that some of those remain.
CREATE OR REPLACE FUNCTION holdkeeper.seal(
    INOUT upto bigint DEFAULT NULL, OUT more boolean, OUT seq bigint, OUT chain text
) LANGUAGE plpgsql SET lock_timeout = '5s' AS $$  -- or sealers whose clients have given up would pile up
DECLARE
    most_changes CONSTANT integer := 2000;
    last_seq bigint;
    times bigint[];
    paths text[];
    extras text[];
    chains text[];  -- the old head's, then those of the new records
BEGIN
    upto := coalesce(upto, (SELECT max(id) FROM holdkeeper.audit_pending), 0);
    -- The row lock is a write, so this commit also flushes whatever was committed without waiting before it.
    PERFORM holdkeeper.commit_durably();
    SELECT head.seq, head.chain INTO STRICT last_seq, chain FROM holdkeeper.chain_head head FOR UPDATE;
    SELECT * INTO times, paths, extras FROM holdkeeper.take_pending(most_changes, last_seq);
    seq := last_seq + coalesce(cardinality(extras), 0);

    chains := ARRAY[chain];
    FOR n IN 1 .. seq - last_seq LOOP
        chain := encode(sha256(convert_to(
            '{"extra":' || extras[n] || ',"op":"put","path":"' || paths[n] || '","prev_chain":"' || chain || '","seq":'
            || (last_seq + n)::text || ',"ts_ns":' || times[n]::text || '}', 'UTF8') || decode(chain, 'hex')), 'hex');
        chains := array_append(chains, chain);
    END LOOP;

    IF seq > last_seq THEN
        INSERT INTO holdkeeper.audit (seq, ts_ns, op, path, extra, prev_chain, chain)
        SELECT last_seq + n, new.ts_ns, 'put', new.path, new.extra::jsonb, new.prev_chain, new.chain
        FROM unnest(times, paths, extras, trim_array(chains, 1), chains[2:]) WITH ORDINALITY
             new(ts_ns, path, extra, prev_chain, chain, n);
        UPDATE holdkeeper.chain_head SET seq = seal.seq, chain = seal.chain;
    END IF;
    more := seq - last_seq >= most_changes AND coalesce((SELECT min(id) FROM holdkeeper.audit_pending) <= upto, false);
END $$;
