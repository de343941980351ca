-- The only clock that decides anything. Tests replace this function, which only its owner can do.
CREATE OR REPLACE FUNCTION holdkeeper.clock() RETURNS timestamptz
LANGUAGE sql VOLATILE AS $$ SELECT pg_catalog.clock_timestamp() $$;

-- The session's role, after any SET ROLE. Within a function that has the owner's rights, current_user is the owner.
CREATE OR REPLACE FUNCTION holdkeeper.calling_role() RETURNS name
LANGUAGE sql STABLE AS $$ SELECT coalesce(nullif(current_setting('role'), 'none')::name, session_user) $$;

CREATE OR REPLACE FUNCTION holdkeeper.amount_text(amount numeric) RETURNS text
LANGUAGE sql IMMUTABLE AS $$ SELECT trim_scale(amount)::text $$;

CREATE OR REPLACE FUNCTION holdkeeper.time_text(at timestamptz) RETURNS text
LANGUAGE sql STABLE AS $$
    SELECT rtrim(rtrim(to_char(at AT TIME ZONE 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS.US'), '0'), '.') || 'Z'
$$;

-- Makes this transaction's commit wait for the disk and for a synchronous standby, whatever the session's default.
CREATE OR REPLACE FUNCTION holdkeeper.commit_durably() RETURNS boolean
LANGUAGE sql VOLATILE AS $$
    SELECT current_setting('synchronous_commit') IN ('on', 'remote_apply')
        OR set_config('synchronous_commit', 'on', true) = 'on'
$$;
