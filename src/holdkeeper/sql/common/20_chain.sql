-- The sealer. It runs inside the server so that no client can forge a link, or stall while it holds the head.

CREATE OR REPLACE FUNCTION holdkeeper.refuse_edit() RETURNS trigger
LANGUAGE plpgsql AS $$
BEGIN
    RAISE EXCEPTION 'holdkeeper.audit is append-only' USING ERRCODE = 'insufficient_privilege';
END $$;

CREATE OR REPLACE TRIGGER append_only BEFORE UPDATE OR DELETE OR TRUNCATE ON holdkeeper.audit
    FOR EACH STATEMENT EXECUTE FUNCTION holdkeeper.refuse_edit();

-- Moves the oldest pending changes into the chain, and returns its head.
-- `upto` is the newest change that had committed when the caller began; `more` says that some of those remain.
CREATE OR REPLACE FUNCTION holdkeeper.seal(
    INOUT upto bigint DEFAULT NULL, OUT more boolean, OUT seq bigint, OUT chain text
) LANGUAGE plpgsql SET lock_timeout = '5s' AS $$  -- or sealers whose clients have given up would pile up
DECLARE
    most_changes CONSTANT integer := 2000;
    sealed holdkeeper.audit[] := '{}';
    entry record;
    link holdkeeper.audit;
    path text;
    prev_chain text;
BEGIN
    upto := coalesce(upto, (SELECT max(id) FROM holdkeeper.audit_pending), 0);
    -- The row lock is a write, so this commit also flushes whatever was committed without waiting before it.
    PERFORM holdkeeper.commit_durably();
    SELECT head.seq, head.chain INTO STRICT seq, chain FROM holdkeeper.chain_head head FOR UPDATE;

    FOR entry IN
        WITH taken AS (
            DELETE FROM holdkeeper.audit_pending
            WHERE id = ANY (ARRAY(SELECT id FROM holdkeeper.audit_pending ORDER BY id LIMIT most_changes))
            RETURNING *
        ), spelled AS MATERIALIZED (
            SELECT id, kind, hold_id, (extract(epoch FROM at) * 1000000)::bigint AS ts_us,
                   regexp_replace(left(coalesce(tenant_id, 'all'), 64) COLLATE "C", '[^A-Za-z0-9]', '-', 'g') AS slug,
                   -- The text that is hashed: keys in sorted order, no spaces. "kind" goes between the halves.
                   concat(
                       '"actor":' || to_json(actor)::text || ',',
                       '"also":' || to_json(nullif(also, '{}'))::text || ',',
                       '"amount_usd":"' || holdkeeper.amount_text(amount) || '",',
                       '"budget":' || json_strip_nulls(budget)::text || ',',
                       '"charge_usd":"' || holdkeeper.amount_text(charge) || '",',
                       '"expired_hold_ids":' || to_json(expired_hold_ids)::text || ',',
                       '"expires_at":"' || holdkeeper.time_text(expires_at) || '",',
                       CASE WHEN kind <> 'hold_expired'
                            THEN '"held_change_usd":"' || holdkeeper.amount_text(held_change) || '",' END,
                       '"hold_id":"' || hold_id::text || '",'
                   ) AS before_kind,
                   concat(
                       ',"policy":' || to_json(policy)::text,
                       ',"prefix":' || to_json(prefix)::text,
                       CASE WHEN kind = 'hold_expired'
                            THEN ',"refund_amount_usd":"' || holdkeeper.amount_text(-held_change) || '"' END,
                       ',"role":' || to_json(role)::text,
                       ',"state":' || to_json(state)::text,
                       ',"tenant_id":' || to_json(tenant_id)::text,
                       ',"tick_id":' || to_json(tick_id)::text
                   ) AS after_kind
            FROM taken ORDER BY id
        )
        -- One stored expiry becomes three records. The last can exist only because the expiry committed.
        SELECT kind || stage.suffix AS kind, slug,
               CASE WHEN kind = 'hold_expired' THEN hold_id END AS expired_hold_id,
               CASE WHEN stage.suffix = '_completed'
                    THEN greatest(ts_us, (extract(epoch FROM holdkeeper.clock()) * 1000000)::bigint)
                    ELSE ts_us END AS ts_us,
               concat('{', before_kind, '"kind":"ai.', kind, stage.suffix, '"', after_kind, '}') AS extra
        FROM spelled,
             unnest(CASE WHEN kind = 'hold_expired' THEN '{_started,"",_completed}'::text[] ELSE '{""}' END)
                 AS stage(suffix)
    LOOP
        seq := seq + 1;
        prev_chain := chain;
        path := concat('memories/decisions/ai-invocations/', entry.ts_us / 1000, '_', entry.slug, '_',
                       replace(entry.kind, '_', '-'), '_', coalesce(entry.expired_hold_id::text, seq::text), '.md');
        chain := encode(sha256(convert_to(concat(
            '{"extra":', entry.extra, ',"op":"put","path":"', path, '","prev_chain":"', prev_chain,
            '","seq":', seq, ',"ts_ns":', entry.ts_us * 1000, '}'
        ), 'UTF8') || decode(prev_chain, 'hex')), 'hex');
        link.seq := seq;
        link.ts_ns := entry.ts_us * 1000;
        link.op := 'put';
        link.path := path;
        link.extra := entry.extra::jsonb;
        link.prev_chain := prev_chain;
        link.chain := chain;
        sealed := array_append(sealed, link);
    END LOOP;

    more := false;
    IF FOUND THEN
        INSERT INTO holdkeeper.audit (seq, ts_ns, op, path, extra, prev_chain, chain)
        SELECT new.seq, new.ts_ns, new.op, new.path, new.extra, new.prev_chain, new.chain FROM unnest(sealed) new;
        UPDATE holdkeeper.chain_head SET seq = seal.seq, chain = seal.chain;
        more := cardinality(sealed) >= most_changes
            AND coalesce((SELECT min(id) FROM holdkeeper.audit_pending) <= upto, false);
    END IF;
END $$;
