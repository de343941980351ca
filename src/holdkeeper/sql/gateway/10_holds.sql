-- What the sweeper needs to know of a hold, on a gateway's table. The argument is not typed as that table's row,
-- so that nothing here stands in the way of the gateway's own migrations.

CREATE OR REPLACE FUNCTION holdkeeper.reserved(hold anyelement) RETURNS numeric
LANGUAGE sql IMMUTABLE AS $$ SELECT hold.estimated_usd::numeric $$;

CREATE OR REPLACE FUNCTION holdkeeper.budgets_of(hold anyelement) RETURNS text[]
LANGUAGE sql IMMUTABLE AS $$ SELECT ARRAY[hold.tenant_id::text] $$;

CREATE OR REPLACE FUNCTION holdkeeper.is_renewable(hold anyelement) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$ SELECT false $$;

CREATE OR REPLACE FUNCTION holdkeeper.is_covered(hold anyelement, prefixes text[]) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$ SELECT false $$;

-- The gateway keeps its own totals, so an expiry is only recorded.
CREATE OR REPLACE FUNCTION holdkeeper.post_expiry(change holdkeeper.change, at timestamptz) RETURNS boolean
LANGUAGE sql AS $$ SELECT holdkeeper.record_changes(ARRAY[change], at) $$;
