-- Checkpoints: where the chain starts once it has been pruned, and what vouches for that.

-- Before any pruning, it is number 0, with the cut of an empty chain.
CREATE OR REPLACE VIEW holdkeeper.last_checkpoint AS
SELECT coalesce(number, 0) AS number, coalesce(cut_seq, 0) AS cut_seq,
       coalesce(cut_chain, repeat('0', 64)) AS cut_chain, coalesce(carried, 0) AS carried, seq
FROM (SELECT) one_row LEFT JOIN (SELECT * FROM holdkeeper.checkpoint ORDER BY number DESC LIMIT 1) latest ON true;

-- Has a row once anything has been pruned. Nothing that happened from `complete_from` on is gone.
CREATE OR REPLACE VIEW holdkeeper.horizon AS
SELECT max(before) AS complete_from FROM holdkeeper.checkpoint HAVING count(*) > 0;

-- The first 64 bits of a text's SHA-256. The digest of some rows is the sum of theirs, so it needs no order, and a step
-- can update it from the rows that it changes.
CREATE OR REPLACE FUNCTION holdkeeper.digest_of(line text) RETURNS numeric
LANGUAGE sql STABLE AS $$
    SELECT ('x' || left(encode(sha256(convert_to(line, 'UTF8')), 'hex'), 16))::bit(64)::bigint::numeric
$$;

-- The field `checkpoint` of an audit record. Its keys are sorted, for the hash.
CREATE OR REPLACE FUNCTION holdkeeper.checkpoint_record(made holdkeeper.checkpoint) RETURNS json
LANGUAGE sql STABLE AS $$
    SELECT json_strip_nulls(json_build_object(
        'archive', made.archive, 'archive_sha256', made.archive_sha256, 'before', holdkeeper.time_text(made.before),
        'carried', made.carried::text, 'cut_chain', made.cut_chain, 'cut_seq', made.cut_seq, 'number', made.number))
$$;

-- NULL if the chain vouches for the last checkpoint, and all that pruning has carried over is as it left it.
CREATE OR REPLACE FUNCTION holdkeeper.checkpoint_problem() RETURNS text
LANGUAGE plpgsql STABLE SET jit = off AS $$
BEGIN
    RETURN (SELECT CASE
        WHEN (SELECT min(seq) FROM holdkeeper.audit) <> latest.cut_seq + 1
            THEN format('The chain should start at seq %s, as the table holdkeeper.checkpoint has it.', cut_seq + 1)
        WHEN (SELECT extra -> 'checkpoint' FROM holdkeeper.audit WHERE seq = latest.seq) IS DISTINCT FROM (
            SELECT holdkeeper.checkpoint_record(checkpoint)::jsonb FROM holdkeeper.checkpoint
            WHERE number = latest.number)
            THEN format('Checkpoint %s is not as its audit record states it.', number)
        WHEN holdkeeper.carried_digest() <> carried
            THEN format('The records and sums that pruning has carried over do not match checkpoint %s.', number) END
        FROM holdkeeper.last_checkpoint latest);
END $$;
