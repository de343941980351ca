-- One step of pruning. Its client first reads the step's rows and archives them. One transaction then deletes them and
-- writes a checkpoint, provided that they are still exactly what was read. So the books add up between any two steps.
-- Each kind of database has its own lock_for_pruning(), narrowed(), rows_to_prune() and carry_over().

DROP TYPE IF EXISTS holdkeeper.prune_step CASCADE;
CREATE TYPE holdkeeper.prune_step AS (
    number             bigint,       -- of its checkpoint
    before             timestamptz,
    after_seq          bigint,       -- it takes the records after this one,
    cut_seq            bigint,       -- up to this one, with the holds and adjustments that end among them
    holds              uuid[],       -- and these holds, which have no record in the chain
    spared_holds       uuid[],       -- but none of these
    events             bigint[],
    receipts           jsonb,        -- each as [reference, tenant, op]
    budgets            text[],       -- to erase, unless a record after `seen_seq` names them
    seen_seq           bigint,
    -- narrowed() fills in the rest.
    adjustments        bigint[],     -- the seq of each one's record
    adjustment_charges tid[]
);

CREATE OR REPLACE FUNCTION holdkeeper.read_step(step jsonb) RETURNS holdkeeper.prune_step
LANGUAGE sql STABLE AS $$
    SELECT jsonb_populate_record(
        NULL::holdkeeper.prune_step,
        '{"holds": [], "spared_holds": [], "events": [], "receipts": [], "budgets": []}' || step)
$$;

-- The last record that can go: it is older than `before`, none up to it is recent, and the relay does not owe them.
-- A record from the future is not recent, or a clock that was once years ahead would stop pruning for years.
CREATE OR REPLACE FUNCTION holdkeeper.choose_cut(before timestamptz, OUT old_seq bigint, OUT cut_seq bigint)
LANGUAGE plpgsql STABLE SET enable_seqscan = off SET enable_sort = off SET jit = off AS $$
DECLARE
    last_cut CONSTANT bigint := (SELECT latest.cut_seq FROM holdkeeper.last_checkpoint latest);
    before_ns CONSTANT bigint := holdkeeper.nanoseconds(before);
    now_ns CONSTANT bigint := holdkeeper.nanoseconds(holdkeeper.clock());
    first_recent CONSTANT bigint := coalesce(
        (SELECT min(seq) FROM holdkeeper.audit WHERE seq > last_cut AND ts_ns BETWEEN before_ns AND now_ns),
        (SELECT seq + 1 FROM holdkeeper.chain_head));
BEGIN
    SELECT coalesce(max(seq), last_cut) INTO old_seq FROM holdkeeper.audit
    WHERE seq > last_cut AND seq < first_recent AND ts_ns < before_ns;
    cut_seq := greatest(last_cut, least(
        old_seq, (SELECT position FROM holdkeeper.relay WHERE holdkeeper.owes_records(relay))));
END $$;

-- On a gateway's database the relay is on by default, so it owes them even if no daemon has run yet.
CREATE OR REPLACE FUNCTION holdkeeper.owes_records(relay holdkeeper.relay) RETURNS boolean
LANGUAGE sql STABLE AS $$
    SELECT relay.leased_until IS NOT NULL
        OR relay.advanced_at IS NULL AND (SELECT kind = 'gateway' FROM holdkeeper.installation)
$$;

-- The SQL for an archive's line from the row `gone` of this table. Amounts become strings, which no reader rounds.
CREATE OR REPLACE FUNCTION holdkeeper.line_sql(table_name text) RETURNS text
LANGUAGE sql STABLE AS $$
    SELECT format('%L || (SELECT row_to_json(fields) FROM (SELECT %s) fields)::text || %L',
                  format('{"table":"%s","row":', table_name),
                  string_agg(format(CASE WHEN atttypid = 'numeric'::regtype THEN 'trim_scale(gone.%1$I)::text AS %1$I'
                                         ELSE 'gone.%I' END, attname), ', ' ORDER BY attnum), '}')
    FROM pg_attribute WHERE attrelid = ('holdkeeper.' || table_name)::regclass AND attnum > 0 AND NOT attisdropped
$$;

-- The lines of a step's archive: its records in order, then its other rows.
CREATE OR REPLACE FUNCTION holdkeeper.archive_lines(asked jsonb) RETURNS SETOF text
LANGUAGE plpgsql STABLE
SET timezone = 'UTC' SET extra_float_digits = 1 SET enable_seqscan = off SET jit = off AS $$
DECLARE
    step CONSTANT holdkeeper.prune_step := holdkeeper.narrowed(holdkeeper.read_step(asked));
    part record;
BEGIN
    RETURN QUERY EXECUTE format(
        'SELECT %s FROM holdkeeper.audit gone WHERE seq > $1 AND seq <= $2 ORDER BY seq', holdkeeper.line_sql('audit'))
    USING step.after_seq, step.cut_seq;
    FOR part IN SELECT * FROM holdkeeper.rows_to_prune(step) WHERE row_ids <> '{}' LOOP
        RETURN QUERY EXECUTE format(
            'SELECT %s FROM holdkeeper.%I gone WHERE ctid = ANY ($1)', holdkeeper.line_sql(part.table_name),
            part.table_name) USING part.row_ids;
    END LOOP;
END $$;

-- How many rows the step would take from each table. An erased budget counts as one, with all its rows.
CREATE OR REPLACE FUNCTION holdkeeper.count_step(step holdkeeper.prune_step) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF step.budgets <> '{}' THEN
        RETURN jsonb_build_object('budget', cardinality(step.budgets));
    END IF;
    RETURN jsonb_build_object('audit', step.cut_seq - step.after_seq) || (
        SELECT coalesce(jsonb_object_agg(table_name, cardinality(row_ids)), '{}') FROM holdkeeper.rows_to_prune(step));
END $$;

-- Deletes the rows that meet a condition on `step` ($1) or `row_ids` ($2), and returns the digest of their lines.
CREATE OR REPLACE FUNCTION holdkeeper.delete_rows(
    table_name text, condition text, step holdkeeper.prune_step, row_ids tid[], OUT digest numeric
) LANGUAGE plpgsql SET timezone = 'UTC' SET extra_float_digits = 1 SET enable_seqscan = off SET jit = off AS $$
BEGIN
    EXECUTE format(
        'WITH deleted AS (DELETE FROM holdkeeper.%I gone WHERE %s RETURNING holdkeeper.digest_of(%s) AS digest)
         SELECT coalesce(sum(digest), 0) FROM deleted', table_name, condition, holdkeeper.line_sql(table_name))
    INTO digest USING step, row_ids;
END $$;

-- Completes a checkpoint, and seals its record at once, so that no reader finds a cut without it.
CREATE OR REPLACE FUNCTION holdkeeper.record_checkpoint(made holdkeeper.checkpoint) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    earlier_head CONSTANT bigint := (SELECT seq FROM holdkeeper.chain_head);
    pending_id bigint;
BEGIN
    INSERT INTO holdkeeper.audit_pending (at, kind, actor, role, checkpoint)
    VALUES (holdkeeper.clock(), 'checkpoint', 'operator', session_user, holdkeeper.checkpoint_record(made))
    RETURNING id INTO pending_id;
    WHILE (holdkeeper.seal(pending_id)).more LOOP END LOOP;
    UPDATE holdkeeper.checkpoint SET carried = made.carried, seq = (
        SELECT seq FROM holdkeeper.audit WHERE seq > earlier_head AND extra ? 'checkpoint' ORDER BY seq LIMIT 1)
    WHERE number = made.number;
END $$;

-- `lines_digest` is that of the lines that the client read. The answer's `status` is one of these:
--   ok         with the `counts` of what went
--   changed    the rows are not those that were read; read them again, as the `step` that it gives
--   busy       send it again; its `message` is for giving up
--   overtaken  another run of pruning has made this checkpoint, or has abandoned this archive
--   refused    with a `message`
CREATE OR REPLACE FUNCTION holdkeeper.prune(asked jsonb, lines_digest numeric, archive text, archive_sha256 text)
RETURNS jsonb LANGUAGE plpgsql
SET lock_timeout = '500ms'  -- well under deadlock_timeout, so that it is never a call that gives way
SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    step holdkeeper.prune_step := holdkeeper.read_step(asked);
    latest holdkeeper.last_checkpoint;
    made holdkeeper.checkpoint;
    digest numeric := 0;
    answer jsonb;
BEGIN
    LOCK TABLE holdkeeper.installation IN ACCESS SHARE MODE;  -- waits for a migration
    LOCK TABLE holdkeeper.checkpoint IN EXCLUSIVE MODE;       -- and for another step, but for no reader
    SELECT * INTO latest FROM holdkeeper.last_checkpoint;
    SELECT * INTO made FROM holdkeeper.checkpoint WHERE number = step.number;
    IF (made.cut_seq, made.before, made.archive) IS NOT DISTINCT FROM (step.cut_seq, step.before, archive) THEN
        PERFORM holdkeeper.seal();  -- this is a repeat, and that commit waits for the first one to be on disk
        RETURN jsonb_build_object('status', 'ok', 'counts', made.counts);
    ELSIF (latest.number + 1, latest.cut_seq) <> (step.number, step.after_seq) OR archive IS NOT NULL AND NOT EXISTS (
        SELECT FROM holdkeeper.pending_archive WHERE name = archive AND NOT is_abandoned)
    THEN
        RETURN '{"status": "overtaken"}';
    END IF;

    step := holdkeeper.lock_for_pruning(step);
    asked := asked || jsonb_build_object('spared_holds', step.spared_holds, 'budgets', step.budgets);
    answer := jsonb_build_object('status', 'refused', 'message', CASE
        WHEN step.before > holdkeeper.clock() - interval '840 hours'
            THEN 'The last 35 days must be kept, and the database''s clock has gone back; prune again.'
        ELSE (SELECT min(problem) FROM holdkeeper.foreign_keys()) END);
    IF answer ->> 'message' IS NOT NULL THEN
        RETURN answer;
    END IF;

    step := holdkeeper.narrowed(step);
    INSERT INTO holdkeeper.checkpoint (number, cut_seq, cut_chain, before, archive, archive_sha256, counts)
    VALUES (step.number, step.cut_seq,
            coalesce((SELECT chain FROM holdkeeper.audit WHERE seq = step.cut_seq), latest.cut_chain), step.before,
            archive, archive_sha256, holdkeeper.count_step(step))
    RETURNING * INTO made;
    DELETE FROM holdkeeper.pending_archive WHERE name = archive;
    made.carried := latest.carried + holdkeeper.carry_over(step);
    SELECT coalesce(sum(holdkeeper.delete_rows(table_name, 'ctid = ANY ($2)', step, row_ids)), 0) INTO digest
    FROM holdkeeper.rows_to_prune(step) WHERE row_ids <> '{}';
    IF step.cut_seq > step.after_seq THEN
        digest := digest + holdkeeper.delete_rows(
            'audit', 'seq > ($1).after_seq AND seq <= ($1).cut_seq', step, NULL);
    END IF;
    IF digest IS DISTINCT FROM lines_digest THEN
        answer := jsonb_build_object('status', 'changed', 'step', asked);
        RAISE SQLSTATE 'HK005';
    END IF;

    -- A relay that comes into use later starts at the cut.
    UPDATE holdkeeper.relay SET position = greatest(position, step.cut_seq)
    WHERE NOT holdkeeper.owes_records(relay) OR position >= step.cut_seq;
    IF NOT FOUND THEN
        answer := answer || '{"message": "The relay has come into use, and owes these records; prune again."}';
        RAISE SQLSTATE 'HK005';
    END IF;
    PERFORM holdkeeper.record_checkpoint(made);
    RETURN jsonb_build_object('status', 'ok', 'counts', made.counts);
EXCEPTION
    WHEN SQLSTATE 'HK005' THEN RETURN answer;
    WHEN lock_not_available THEN
        RETURN '{"status": "busy", "message": "Another transaction keeps rows or tables locked; prune again later."}';
END $$;

-- A killed client may have left one under way.
CREATE OR REPLACE FUNCTION holdkeeper.wait_for_step() RETURNS void
LANGUAGE sql SET lock_timeout = '60s' AS $$ LOCK TABLE holdkeeper.checkpoint IN EXCLUSIVE MODE $$;

-- Returns those of these archives whose steps have not committed, and makes sure that they never will.
CREATE OR REPLACE FUNCTION holdkeeper.abandon_archives(names text[]) RETURNS text[]
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM holdkeeper.commit_durably(), holdkeeper.wait_for_step();
    UPDATE holdkeeper.pending_archive SET is_abandoned = true WHERE name = ANY (names);
    RETURN ARRAY(SELECT name FROM holdkeeper.pending_archive WHERE name = ANY (names));
END $$;
