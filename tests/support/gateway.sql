-- The tables of an AI gateway that had its own ledger before holdkeeper came.

CREATE TABLE cost_ledger (
    id              uuid PRIMARY KEY DEFAULT gen_random_uuid(),
    tenant_id       text NOT NULL,
    period          date NOT NULL,
    spent_usd       numeric(12, 4) NOT NULL DEFAULT 0,
    monthly_cap_usd numeric(12, 2) NOT NULL,
    warn_emitted_at timestamptz,
    UNIQUE (tenant_id, period)
);

CREATE TABLE cost_ledger_hold (
    id                  uuid PRIMARY KEY DEFAULT gen_random_uuid(),
    tenant_id           text NOT NULL,
    idempotency_key     text NOT NULL,
    estimated_usd       numeric(12, 4) NOT NULL,
    resolved_provider   text NOT NULL,
    resolved_model      text NOT NULL,
    created_at          timestamptz NOT NULL DEFAULT now(),
    expires_at          timestamptz NOT NULL,
    state               text NOT NULL DEFAULT 'held'
                        CHECK (state IN ('held', 'reconciled', 'refunded', 'expired')),
    actual_usd          numeric(12, 4),
    reconciled_at       timestamptz,
    refunded_at         timestamptz,
    refund_reason       text,
    provider_request_id text,
    UNIQUE (tenant_id, idempotency_key)
);

CREATE INDEX gateway_held_by_expiry ON cost_ledger_hold (expires_at) WHERE state = 'held';
