-- Tables that both kinds of database have.

CREATE SCHEMA IF NOT EXISTS holdkeeper;

CREATE TABLE holdkeeper.installation (
    only_row         boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    kind             text NOT NULL CHECK (kind IN ('ledger', 'gateway')),
    host_schema      text NOT NULL,     -- where cost_ledger and cost_ledger_hold are
    version          integer NOT NULL,  -- the last migration applied
    oldest_client    integer NOT NULL,  -- the lowest version that a release may know and still work here
    functions_sha256 text NOT NULL
);

-- Changes that have committed and wait to be sealed. Writers only insert, so they never wait for the chain.
CREATE TABLE holdkeeper.audit_pending (
    id               bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    at               timestamptz NOT NULL,
    kind             text NOT NULL,
    actor            text,
    role             text,
    policy           text,
    tenant_id        text,
    also             text[],
    hold_id          uuid,
    state            text,
    amount           numeric,
    held_change      numeric,
    charge           numeric,
    expires_at       timestamptz,
    tick_id          text,
    expired_hold_ids uuid[],
    budget           json,              -- with its keys in sorted order
    prefix           text
) WITH (
    autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 10000,
    vacuum_truncate = false             -- truncating takes a lock that writers would wait for
);

CREATE TABLE holdkeeper.audit (
    seq        bigint PRIMARY KEY,
    ts_ns      bigint NOT NULL,
    op         text NOT NULL,
    path       text NOT NULL,
    extra      jsonb NOT NULL,
    prev_chain text NOT NULL,
    chain      text NOT NULL
);
CREATE INDEX audit_by_hold ON holdkeeper.audit ((extra ->> 'hold_id') COLLATE "C");

-- Sealers take turns on this row. It also remembers the end of the chain, so a cut tail leaves a gap.
CREATE TABLE holdkeeper.chain_head (
    only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    seq      bigint NOT NULL,
    chain    text NOT NULL
);
INSERT INTO holdkeeper.chain_head (seq, chain) VALUES (0, repeat('0', 64));

CREATE TABLE holdkeeper.expiry_failure (
    hold_id  uuid PRIMARY KEY,
    failures integer NOT NULL,
    retry_at timestamptz NOT NULL,
    error    text NOT NULL
);

-- Holds whose reference starts with a prefix here are closed by a policy, never by the sweeper.
CREATE TABLE holdkeeper.policy (
    prefix        text COLLATE "C" PRIMARY KEY,
    reconciler    text NOT NULL,
    covered_at    timestamptz NOT NULL,
    last_run_at   timestamptz,
    failures      bigint NOT NULL DEFAULT 0,   -- since its last pass without any
    last_error    text
);

CREATE TABLE holdkeeper.daemon (
    id                   uuid PRIMARY KEY,
    host                 text NOT NULL,
    pid                  integer NOT NULL,
    tick_seconds         double precision NOT NULL,
    started_at           timestamptz NOT NULL,
    seen_at              timestamptz NOT NULL,
    last_tick_id         text,
    last_tick_at         timestamptz,
    consecutive_failures integer NOT NULL,
    last_error           text
);

CREATE TABLE holdkeeper.relay (
    only_row     boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    position     bigint NOT NULL DEFAULT 0,    -- the last seq that the external writer took
    relayer      uuid,
    leased_until timestamptz,                  -- NULL while the relay is not in use
    advanced_at  timestamptz,
    last_error   text
);
INSERT INTO holdkeeper.relay DEFAULT VALUES;
