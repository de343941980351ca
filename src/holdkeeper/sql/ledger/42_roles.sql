-- What a role may ask of the ledger. Spenders and applications call the same functions, so grants on those cannot tell
-- them apart. The few calls that a spender may not make are checked here instead.

-- Only the right to execute this matters, which privileges.sql gives to applications. So PostgreSQL's own rules of
-- membership and inheritance decide who is one.
CREATE OR REPLACE FUNCTION holdkeeper.application_right() RETURNS void LANGUAGE sql AS '';

-- NULL if the calling role is an application. `action` is what it wants to do, as a message words it.
-- It asks for that right, not whether the role is a spender: a spender could switch to a role that is neither.
CREATE OR REPLACE FUNCTION holdkeeper.refusal_unless_application(action text) RETURNS json
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF has_function_privilege(holdkeeper.calling_role(), 'holdkeeper.application_right'::regproc, 'EXECUTE') THEN
        RETURN NULL;
    END IF;
    RETURN holdkeeper.refusal('forbidden', format(
        'Role %s may not %s; that needs the rights that `holdkeeper migrate --grant-app` gives.',
        to_json(holdkeeper.calling_role()), action));
END $$;

-- It would put someone else in the audit chain: a key, an operator or a policy.
CREATE OR REPLACE FUNCTION holdkeeper.names_author(call holdkeeper.call) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$
    SELECT call.actor IS NOT NULL OR call.policy IS NOT NULL OR call.seen_version IS NOT NULL
$$;

-- NULL if the calling role may make this call on money. Any call that it can refuse has_receipt() or names_author().
CREATE OR REPLACE FUNCTION holdkeeper.role_refusal(call holdkeeper.call) RETURNS json
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN CASE
        WHEN call.op IN ('grant', 'refund') THEN holdkeeper.refusal_unless_application('make a ' || call.op)
        WHEN call.op = 'adjust' AND call.amount < 0
            THEN holdkeeper.refusal_unless_application('make a negative adjustment')
        WHEN call.op IN ('settle', 'release') AND call.actor = 'policy' AND call.seen_version IS NOT NULL
         AND has_function_privilege(holdkeeper.calling_role(), 'holdkeeper.apply_verdicts'::regproc, 'EXECUTE')
            THEN NULL
        WHEN holdkeeper.names_author(call)
            THEN holdkeeper.refusal_unless_application('act as an operator, a key or a policy')
    END;
END $$;
