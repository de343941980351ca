-- The keys of the HTTP API. The database gets only a key's SHA-256, which is enough since a key has 256 random bits.

-- The field `key` of an audit record. Its keys are sorted, for the hash.
CREATE OR REPLACE FUNCTION holdkeeper.key_record(key holdkeeper.api_key) RETURNS json
LANGUAGE sql STABLE AS $$
    SELECT json_build_object(
        'can', key.can, 'name', key.name, 'prefixes', key.prefixes, 'sha256', encode(key.digest, 'hex'))
$$;

CREATE OR REPLACE FUNCTION holdkeeper.key_problem(key holdkeeper.api_key) RETURNS text
LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE
        WHEN (key.name COLLATE "C" ~ '^[A-Za-z0-9][A-Za-z0-9._-]{0,63}$') IS NOT TRUE
            THEN 'A key''s name is 1 to 64 ASCII letters, digits, dots, dashes and underscores, and starts with a '
                 'letter or a digit.'
        WHEN (key.can IN ('spend', 'read', 'manage')) IS NOT TRUE THEN 'A key can spend, read or manage.'
        WHEN cardinality(key.prefixes) > 100 THEN 'A key can have at most 100 prefixes.'
        -- An empty one, as from a shell variable that was not set, would open every tenant to the key.
        ELSE (SELECT min(holdkeeper.name_problem('A prefix', prefix)) FROM unnest(key.prefixes) prefix) END
$$;

-- A name is never used twice, so that the chain's name for a key means one key.
CREATE OR REPLACE FUNCTION holdkeeper.create_key(key_name text, key_digest bytea, key_can text, key_prefixes text[])
RETURNS json LANGUAGE plpgsql SET lock_timeout = '2s' AS $$
DECLARE
    ignored boolean := holdkeeper.admit(NULL) AND holdkeeper.commit_durably() AND holdkeeper.write_to_log();
    key holdkeeper.api_key;
BEGIN
    key.name := key_name;
    key.digest := key_digest;
    key.can := key_can;
    key.prefixes := ARRAY(SELECT DISTINCT unnest(key_prefixes) COLLATE "C" ORDER BY 1);
    IF holdkeeper.key_problem(key) IS NOT NULL THEN
        RETURN holdkeeper.refusal('invalid_input', holdkeeper.key_problem(key));
    END IF;
    INSERT INTO holdkeeper.api_key (name, digest, can, prefixes, created_at)
    VALUES (key.name, key.digest, key.can, key.prefixes, holdkeeper.clock())
    ON CONFLICT (name) DO NOTHING RETURNING * INTO key;
    IF FOUND THEN
        INSERT INTO holdkeeper.audit_pending (at, kind, actor, role, key)
        VALUES (key.created_at, 'key_created', 'operator', session_user, holdkeeper.key_record(key));
        RETURN holdkeeper.refusal('ok', NULL);
    ELSIF EXISTS (SELECT FROM holdkeeper.api_key WHERE name = key_name AND digest = key_digest) THEN
        RETURN holdkeeper.refusal('replayed', NULL);
    END IF;
    RETURN holdkeeper.refusal('conflict', format(
        'There is or was a key named %s; a name is used only once, so choose another.', to_json(key_name)));
END $$;

CREATE OR REPLACE FUNCTION holdkeeper.revoke_key(key_name text) RETURNS json
LANGUAGE plpgsql SET lock_timeout = '2s' AS $$
DECLARE
    ignored boolean := holdkeeper.admit(NULL) AND holdkeeper.commit_durably() AND holdkeeper.write_to_log();
    key holdkeeper.api_key;
BEGIN
    UPDATE holdkeeper.api_key SET revoked_at = holdkeeper.clock() WHERE name = key_name AND revoked_at IS NULL
    RETURNING * INTO key;
    IF FOUND THEN
        INSERT INTO holdkeeper.audit_pending (at, kind, actor, role, key)
        VALUES (key.revoked_at, 'key_revoked', 'operator', session_user, holdkeeper.key_record(key));
        RETURN holdkeeper.refusal('ok', NULL);
    ELSIF EXISTS (SELECT FROM holdkeeper.api_key WHERE name = key_name) THEN
        RETURN holdkeeper.refusal('replayed', NULL);
    END IF;
    RETURN holdkeeper.refusal('invalid_input', 'No key has that name; see `holdkeeper key list`.');
END $$;
