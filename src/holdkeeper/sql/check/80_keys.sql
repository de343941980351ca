-- Each key of the HTTP API, against its last audit record.

WITH latest AS (
    SELECT DISTINCT ON (1) extra #>> '{key, name}' COLLATE "C" AS name, extra -> 'key' AS recorded,
           extra ->> 'kind' = 'ai.key_revoked' AS is_revoked
    FROM holdkeeper.every_record
    WHERE extra ->> 'kind' IN ('ai.key_created', 'ai.key_revoked') ORDER BY 1, place DESC
), stored AS (
    SELECT name, holdkeeper.key_record(api_key)::jsonb AS own, revoked_at FROM holdkeeper.api_key
)
SELECT name, 'is not as its audit records leave it' FROM stored FULL JOIN latest USING (name)
WHERE (own, revoked_at IS NOT NULL) IS DISTINCT FROM (recorded, is_revoked)
