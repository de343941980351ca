-- Version 1's functions that are gone, or have other arguments.
DROP ROUTINE IF EXISTS holdkeeper.wait_for_budgets, holdkeeper.sweep, holdkeeper.is_renewable;

-- Each has its keys in sorted order.
ALTER TABLE holdkeeper.audit_pending ADD credit json, ADD key json, ADD checkpoint json;

-- One row for each step of pruning. Each has a record in the chain.
CREATE TABLE holdkeeper.checkpoint (
    number         bigint PRIMARY KEY,
    cut_seq        bigint NOT NULL,       -- the chain is pruned up to and including this record
    cut_chain      text NOT NULL,         -- and this was its hash
    before         timestamptz NOT NULL,  -- the step took only what was older
    carried        numeric,               -- see carried_digest()
    archive        text,                  -- the file's name; NULL if none was wanted
    archive_sha256 text,
    counts         jsonb NOT NULL,        -- of the rows that went, by table
    seq            bigint                 -- of its own record
);

-- Archives that may be in their folder, though their steps have not committed.
CREATE TABLE holdkeeper.pending_archive (
    name         text PRIMARY KEY,
    is_abandoned boolean NOT NULL DEFAULT false  -- its step can never commit, so the file can be removed
);

-- Records that have left the chain, and that `check` still needs. A gateway's database has none.
CREATE TABLE holdkeeper.carried_record (
    seq     bigint PRIMARY KEY,
    ts_ns   bigint NOT NULL,
    extra   jsonb NOT NULL,
    subject text COLLATE "C"  -- what it sets, such as "budget acme", if a later record can supersede it
);
CREATE INDEX carried_record_by_subject ON holdkeeper.carried_record (subject, seq) WHERE subject IS NOT NULL;
CREATE INDEX carried_record_by_tenant ON holdkeeper.carried_record ((extra ->> 'tenant_id') COLLATE "C");
CREATE INDEX carried_record_by_hold ON holdkeeper.carried_record ((extra ->> 'hold_id') COLLATE "C");
