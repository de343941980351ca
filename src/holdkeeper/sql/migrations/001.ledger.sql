-- Tables and types of a database that holdkeeper owns. @host@ is the schema that was current at the first migration.

CREATE TABLE holdkeeper.budget (
    tenant_id text COLLATE "C" PRIMARY KEY,
    defined   boolean NOT NULL DEFAULT false,  -- false: it only totals holds that were inserted by hand
    prepaid   boolean NOT NULL DEFAULT false,
    cap       numeric,                         -- NULL: unlimited
    period    text NOT NULL DEFAULT 'month',
    timezone  text NOT NULL DEFAULT 'UTC',
    also      text[] NOT NULL DEFAULT '{}',
    held      numeric NOT NULL DEFAULT 0,
    -- A running sum of cost_ledger from first_day until before end_day; see in_period().
    spent     numeric NOT NULL DEFAULT 0,
    first_day date NOT NULL DEFAULT '-infinity',
    end_day   date NOT NULL DEFAULT '-infinity'
) WITH (fillfactor = 50);

-- Changes of `also` take turns on this row, or two at once could close a cycle.
CREATE TABLE holdkeeper.budget_links (
    only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    changes  bigint NOT NULL DEFAULT 0
);
INSERT INTO holdkeeper.budget_links DEFAULT VALUES;

CREATE TABLE @host@.cost_ledger (
    tenant_id text COLLATE "C" NOT NULL,
    period    date NOT NULL,                   -- a day in the budget's time zone
    spent_usd numeric NOT NULL,
    PRIMARY KEY (tenant_id, period)
) WITH (fillfactor = 70);

CREATE TABLE @host@.cost_ledger_hold (
    id              uuid PRIMARY KEY DEFAULT gen_random_uuid(),
    tenant_id       text COLLATE "C" NOT NULL,
    idempotency_key text COLLATE "C" NOT NULL DEFAULT gen_random_uuid()::text,
    estimated_usd   numeric NOT NULL,
    actual_usd      numeric,
    state           text NOT NULL DEFAULT 'held',
    created_at      timestamptz NOT NULL,
    expires_at      timestamptz,
    reconciled_at   timestamptz,
    refunded_at     timestamptz,
    refund_reason   text,
    -- The columns below are holdkeeper's own.
    also            text[] NOT NULL DEFAULT '{}',  -- its other budgets, fixed when it is taken
    charged         numeric NOT NULL DEFAULT 0,
    given_back      numeric NOT NULL DEFAULT 0,    -- by refunds
    settled_at      timestamptz,                   -- by a settle call; a policy's figure does not count
    ttl_seconds     double precision,              -- NULL: nothing to renew
    first_amount    numeric NOT NULL,              -- these two tell a replay from a conflict
    first_also      text[] NOT NULL DEFAULT '{}',
    metadata        jsonb,
    version         integer NOT NULL DEFAULT 0,    -- a verdict on an older version is void
    by_hand         boolean NOT NULL DEFAULT true,
    UNIQUE (idempotency_key, tenant_id)
) WITH (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 10000);
CREATE INDEX cost_ledger_hold_leases ON @host@.cost_ledger_hold (expires_at, id)
    WHERE state = 'held' AND expires_at IS NOT NULL;
CREATE INDEX cost_ledger_hold_open ON @host@.cost_ledger_hold (created_at, id) WHERE state = 'held';

CREATE TABLE holdkeeper.charge (
    at        timestamptz NOT NULL,
    tenant_id text NOT NULL,
    also      text[] NOT NULL,
    amount    numeric NOT NULL,
    kind      text NOT NULL,
    hold_id   uuid,
    reference text NOT NULL,
    day       date NOT NULL                    -- in the tenant's time zone
);
CREATE INDEX charge_by_day ON holdkeeper.charge (day);

-- One row for each call that would do harm if it were applied twice, other than a reserve.
CREATE TABLE holdkeeper.receipt (
    op        text NOT NULL,
    tenant_id text COLLATE "C" NOT NULL,
    reference text COLLATE "C" NOT NULL,
    hold_id   uuid,
    amount    numeric,
    note      text,
    at        timestamptz NOT NULL,
    PRIMARY KEY (reference, tenant_id, op)
);

CREATE TYPE holdkeeper.call AS (
    op           text,
    hold_id      uuid,      -- for a reserve, the id that a new hold gets
    tenant       text,
    reference    text,
    amount       numeric,
    ttl_seconds  double precision,
    also         text[],
    metadata     jsonb,
    note         text,
    exclusive    boolean,   -- a reserve that must not join another caller's hold
    not_after    double precision,  -- see is_late()
    actor        text,
    policy       text,
    seen_version integer    -- makes a settle or a release a policy's verdict
);

CREATE TYPE holdkeeper.result AS (
    status        text,
    hold_id       uuid,
    tenant        text,
    also          text[],
    reference     text,
    amount        numeric,
    charged       numeric,
    state         text,
    held_at       timestamptz,
    expires_at    timestamptz,
    settled_at    timestamptz,
    refund_reason text,
    metadata      jsonb,
    ttl_seconds   double precision,
    at            timestamptz,
    message       text,
    balance       jsonb
);

-- What one call changed, on its way to the tables.
CREATE TYPE holdkeeper.change AS (
    kind        text,
    op          text,
    actor       text,
    policy      text,
    tenant_id   text,
    also        text[],
    hold_id     uuid,
    state       text,
    reference   text,
    amount      numeric,
    held_change numeric,
    charge      numeric,
    expires_at  timestamptz,
    day         date
);
