-- A host's foreign keys to our tables. Pruning leaves the holds that they refer to, so it never changes a host's rows.

-- `problem` says why pruning cannot go on beside this one.
CREATE OR REPLACE FUNCTION holdkeeper.foreign_keys()
RETURNS TABLE (host_table text, host_columns text, our_columns text, problem text)
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT conrelid::regclass::text, host_columns, our_columns, format(
        'The foreign key %I of %s refers to %s', conname, conrelid::regclass, confrelid::regclass) || CASE
        WHEN relname <> 'hold'
            THEN ', so pruning could fail on your own rows or change them; drop that key first.'
        WHEN NOT (is_readable AND has_schema_privilege(connamespace, 'USAGE')) OR row_security_active(conrelid)
            THEN format(', and %I cannot read all of that table to see which holds must stay; give it SELECT there, '
                        'and no row-level security.', current_user)
        WHEN NOT EXISTS (SELECT FROM pg_index WHERE indrelid = conrelid AND indisvalid AND indkey[0] = ANY (conkey))
            THEN format(', so PostgreSQL would read all of that table for each hold that goes; '
                        'run `CREATE INDEX ON %s (%s)` first.', conrelid::regclass, host_columns) END
    FROM pg_constraint JOIN pg_class ON pg_class.oid = confrelid, LATERAL (
        SELECT string_agg(quote_ident(host.attname), ', ' ORDER BY place) AS host_columns,
               string_agg(quote_ident(ours.attname), ', ' ORDER BY place) AS our_columns,
               bool_and(has_column_privilege(conrelid, host_number, 'SELECT')) AS is_readable
        FROM unnest(conkey, confkey) WITH ORDINALITY pair(host_number, our_number, place)
        JOIN pg_attribute host ON (host.attrelid, host.attnum) = (conrelid, host_number)
        JOIN pg_attribute ours ON (ours.attrelid, ours.attnum) = (confrelid, our_number)) of_columns
    WHERE contype = 'f' AND conparentid = 0 AND relnamespace = 'holdkeeper'::regnamespace
$$;
