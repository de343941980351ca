-- Each default, against its last audit record.

WITH latest AS (
    SELECT DISTINCT ON (1) extra ->> 'prefix' COLLATE "C" AS prefix, extra -> 'budget' AS recorded
    FROM holdkeeper.every_record
    WHERE extra ->> 'kind' IN ('ai.default_set', 'ai.default_deleted') ORDER BY 1, place DESC
)
SELECT prefix || '*', 'has another default than the audit records give it'
FROM holdkeeper.budget_default FULL JOIN latest USING (prefix)
WHERE recorded IS DISTINCT FROM CASE WHEN settings IS NOT NULL THEN holdkeeper.default_record(settings)::jsonb END
