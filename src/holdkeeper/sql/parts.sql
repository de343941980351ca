-- Lists the parts of a schema for `migrate`, which compares them with what should be there. A part that a migration
-- makes has a `definition`, the statement that makes it, and `place` orders those statements. Reading a definition
-- locks its table, so they are complete only when `definitions` is true.

WITH relation AS (
    SELECT oid, relname, relkind, relrowsecurity FROM pg_class
    WHERE relnamespace = (SELECT oid FROM pg_namespace WHERE nspname = %(schema)s)
       OR relnamespace = (SELECT oid FROM pg_namespace WHERE nspname = %(host)s)
          AND relkind = 'v' AND relname IN ('cost_ledger', 'cost_ledger_hold')
)
SELECT CASE relkind WHEN 'r' THEN 'table' WHEN 'c' THEN 'type' ELSE 'view or sequence' END AS kind,
       relname::text AS relation, '' AS name, 0 AS place,
       CASE relkind WHEN 'r' THEN concat('CREATE TABLE ', oid::regclass, ' ()')
                    WHEN 'c' THEN concat('CREATE TYPE ', oid::regclass, ' AS ()') END AS definition
FROM relation WHERE relkind IN ('r', 'c', 'v', 'S')
UNION ALL
SELECT CASE relkind WHEN 'r' THEN 'column' ELSE 'field' END, relname, attname, attnum, concat_ws(' ',
       CASE relkind WHEN 'r' THEN 'ALTER TABLE' ELSE 'ALTER TYPE' END, relation.oid::regclass,
       CASE relkind WHEN 'r' THEN 'ADD COLUMN' ELSE 'ADD ATTRIBUTE' END, quote_ident(attname),
       format_type(atttypid, atttypmod), 'COLLATE ' || nullif(attcollation, 0)::regcollation,
       CASE WHEN attnotnull THEN 'NOT NULL' END,
       CASE WHEN %(definitions)s THEN 'DEFAULT ' || pg_get_expr(adbin, adrelid) END)
FROM relation JOIN pg_attribute ON attrelid = relation.oid LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
WHERE relkind IN ('r', 'c') AND attnum > 0 AND NOT attisdropped
UNION ALL
SELECT 'constraint', relname, conname, 10000, concat_ws(' ',
       'ALTER TABLE', relation.oid::regclass, 'ADD CONSTRAINT', quote_ident(conname),
       CASE WHEN %(definitions)s THEN pg_get_constraintdef(pg_constraint.oid) END)
FROM relation JOIN pg_constraint ON conrelid = relation.oid WHERE contype IN ('p', 'u', 'c', 'f')
UNION ALL
SELECT 'index', relation.relname, index.relname, 10000, CASE WHEN %(definitions)s THEN pg_get_indexdef(indexrelid) END
FROM relation JOIN pg_index ON indrelid = relation.oid JOIN pg_class index ON index.oid = indexrelid
WHERE indisvalid AND NOT EXISTS (SELECT FROM pg_constraint WHERE (conrelid, conindid) = (indrelid, indexrelid))
UNION ALL
SELECT 'trigger', relname, tgname, NULL, NULL
FROM relation JOIN pg_trigger ON tgrelid = relation.oid WHERE NOT tgisinternal AND tgenabled <> 'D'
UNION ALL
SELECT 'row security', relname, '', NULL, NULL FROM relation WHERE relrowsecurity  -- the outside views must follow it
UNION ALL
SELECT 'function', '', proname || '/' || pronargs, NULL, NULL
FROM pg_proc WHERE pronamespace = (SELECT oid FROM pg_namespace WHERE nspname = %(schema)s)
