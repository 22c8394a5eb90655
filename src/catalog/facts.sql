-- One row for each catalog object that a name or type can refer to:
--   $1, $2  the schema ('' for the search path) and name of each identifier
--   $3      type OIDs
--   $4, $5  schemas to search, and whether to search the session's own path too
-- `level` is a Safety: 0 verified, 1 cancellable, 2 built-in effects, 3 user code.
-- The subqueries around the parameters and OFFSET 0 fix the plan to one index probe for each name
-- and schema, however many schemas hold the same name.
WITH RECURSIVE
path AS MATERIALIZED (
  SELECT ARRAY(
    SELECT oid FROM pg_catalog.pg_namespace
    WHERE nspname = ANY ((SELECT CASE WHEN $5::pg_catalog.bool THEN pg_catalog.current_schemas(true) END
                          || $4::pg_catalog.name[])::pg_catalog.name[])) AS oids
),
names AS (
  SELECT n.index, n.name, CASE WHEN n.schema = '' THEN (SELECT oids FROM path)
    ELSE ARRAY(SELECT oid FROM pg_catalog.pg_namespace WHERE nspname = n.schema) END AS schemas
  FROM ROWS FROM (pg_catalog.unnest((SELECT $1::pg_catalog.name[])), pg_catalog.unnest((SELECT $2::pg_catalog.name[])))
    WITH ORDINALITY AS n (schema, name, index)
  OFFSET 0
),
user_routines AS NOT MATERIALIZED (
  SELECT oid FROM pg_catalog.pg_proc
  WHERE oid >= 16384::pg_catalog.oid AND NOT (prolang::pg_catalog.int8 IN (12, 13) AND provolatile <> 'v')
),
types AS (
  SELECT -index AS index, oid FROM pg_catalog.unnest((SELECT $3::pg_catalog.oid[])) WITH ORDINALITY AS t (oid, index)
  UNION
  SELECT types.index, part.oid FROM types, LATERAL (
    SELECT part.oid FROM pg_catalog.pg_type t, LATERAL (
      VALUES (t.typelem), (t.typbasetype)
      UNION ALL SELECT rngsubtype FROM pg_catalog.pg_range WHERE rngtypid = t.oid
      UNION ALL SELECT atttypid FROM pg_catalog.pg_attribute WHERE attrelid = t.typrelid AND attnum > 0
    ) AS part (oid) WHERE t.oid = types.oid OFFSET 0
  ) part WHERE part.oid >= 16384::pg_catalog.oid
),
facts (index, state, level, has_triggers, definition) AS (
  SELECT n.index, f.* FROM names n, pg_catalog.unnest(n.schemas) AS s (oid), LATERAL (
    SELECT pg_catalog.concat_ws(' ', c.oid, c.relkind, c.relrowsecurity, ARRAY(
        SELECT xmin::pg_catalog.text FROM pg_catalog.pg_attribute WHERE attrelid = c.oid AND attnum > 0
        UNION ALL SELECT xmin::pg_catalog.text FROM pg_catalog.pg_rewrite WHERE ev_class = c.oid AND c.relhasrules
        UNION ALL SELECT xmin::pg_catalog.text FROM pg_catalog.pg_policy WHERE polrelid = c.oid AND c.relrowsecurity
        ORDER BY 1)),
      CASE WHEN c.relkind = 'c' THEN 3
        WHEN c.relkind = 'f' OR c.relhassubclass AND EXISTS (
          SELECT FROM pg_catalog.pg_foreign_table JOIN pg_catalog.pg_inherits ON inhrelid = ftrelid) THEN 2
        ELSE 0 END,
      c.relhasrules OR c.relhassubclass OR c.relrowsecurity
        -- These are the built-in triggers that only check a foreign key or a unique constraint.
        OR c.relhastriggers AND EXISTS (SELECT FROM pg_catalog.pg_trigger WHERE tgrelid = c.oid
          AND tgfoid::pg_catalog.int8 NOT IN (1250, 1644, 1645, 1648, 1649, 1654, 1655))
        OR EXISTS (SELECT FROM pg_catalog.pg_attrdef WHERE adrelid = c.oid AND adbin::pg_catalog.text ~ ':funcid \d{5}')
        OR c.relchecks > 0 AND EXISTS (
          SELECT FROM pg_catalog.pg_constraint WHERE conrelid = c.oid AND conbin::pg_catalog.text ~ ':funcid \d{5}'),
      CASE WHEN NOT {with_definitions} THEN NULL
        WHEN c.relkind = 'v' THEN pg_catalog.pg_get_viewdef(c.oid)
        WHEN c.relrowsecurity THEN 'SELECT ' || (
          SELECT pg_catalog.string_agg(pg_catalog.pg_get_expr(polqual, polrelid), ', ')
          FROM pg_catalog.pg_policy WHERE polrelid = c.oid) END
    FROM pg_catalog.pg_class c WHERE c.relname = n.name AND c.relnamespace = s.oid
    UNION ALL
    SELECT pg_catalog.concat_ws(' ', t.oid, t.typtype, d.state), 0, false, 'SELECT NULL::' || d.definition
    FROM pg_catalog.pg_type t LEFT JOIN LATERAL (
      SELECT pg_catalog.sum(oid::pg_catalog.int8) AS state, CASE WHEN {with_definitions} AND t.typtype = 'd' THEN
        pg_catalog.concat_ws(', ', pg_catalog.format_type(t.typbasetype, NULL),
          pg_catalog.string_agg(pg_catalog.pg_get_constraintdef(oid), ', ')) END AS definition
      FROM pg_catalog.pg_constraint WHERE contypid = t.oid AND t.typtype = 'd') d ON true
    WHERE t.typname = n.name AND t.typnamespace = s.oid
    OFFSET 0
  ) f
  UNION ALL
  SELECT n.index, f.* FROM names n, LATERAL (
    SELECT pg_catalog.concat_ws(' ', p.oid, p.xmin),
      CASE WHEN p.oid >= 16384::pg_catalog.oid AND EXISTS (SELECT FROM user_routines u WHERE u.oid = ANY (p.oid || ARRAY(
          SELECT pg_catalog.unnest(ARRAY[aggtransfn, aggfinalfn, aggcombinefn, aggmtransfn]::pg_catalog.oid[])
          FROM pg_catalog.pg_aggregate WHERE aggfnoid::pg_catalog.oid = p.oid))) THEN 3
        -- These run SQL or domain constraints that the statement does not name, or change settings.
        WHEN p.proname ~ '_to_xml|populate_record|^(ts_stat|ts_rewrite|set_config)$' THEN 3
        WHEN p.proname ~ '^(random.*|gen_random_uuid|uuidv.|clock_timestamp|timeofday|pg_sleep.*)$'
          AND p.provolatile = 'v' THEN 1
        WHEN p.provolatile = 'v' OR p.proname ~ '^(txid_|pg_current_xact_id|pg_current_snapshot)' THEN 2
        ELSE 0 END,
      false, NULL
    FROM pg_catalog.pg_proc p WHERE p.proname = n.name AND p.pronamespace = ANY (n.schemas)
    UNION ALL
    -- The empty name stands for the operators and casts that run user code.
    SELECT o.oid::pg_catalog.text, 0, false, o.oprname::pg_catalog.text FROM pg_catalog.pg_operator o
    WHERE n.name = '' AND o.oid >= 16384::pg_catalog.oid
      AND EXISTS (SELECT FROM user_routines u WHERE u.oid = o.oprcode::pg_catalog.oid OFFSET 0)
    UNION ALL
    SELECT c.oid::pg_catalog.text, 0, false, '=' FROM pg_catalog.pg_cast c
    WHERE n.name = '' AND c.oid >= 16384::pg_catalog.oid
      AND EXISTS (SELECT FROM user_routines u WHERE u.oid = c.castfunc OFFSET 0)
    OFFSET 0
  ) f
  UNION ALL
  SELECT types.index, f.* FROM types, LATERAL (
    SELECT pg_catalog.concat_ws(' ', t.oid, t.xmin, ARRAY(
        SELECT oid || enumlabel::pg_catalog.text FROM pg_catalog.pg_enum WHERE enumtypid = t.oid
        UNION ALL SELECT xmin::pg_catalog.text FROM pg_catalog.pg_attribute WHERE attrelid = t.typrelid AND attnum > 0
        ORDER BY 1)), 0, false, NULL
    FROM pg_catalog.pg_type t WHERE t.oid = types.oid OFFSET 0
  ) f
),
hashes AS (
  SELECT index, pg_catalog.hashtextextended(pg_catalog.concat_ws(' ', state, level, has_triggers) COLLATE "C", 0) AS hash,
    level, has_triggers, definition
  FROM facts
)
