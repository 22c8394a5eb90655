//! The SQL texts that sequences consist of. They are few, so that every cache has hits.

pub const SCHEMA: &str = include_str!("schema.sql");

/// Statements about one subject, which can influence each other's results.
pub struct Topic {
    /// Statements that parse in every schema version, and change neither the schema nor how a later
    /// statement is parsed. A pipeline consists of these.
    pub data: &'static [&'static str],
    /// All other statements, apart from those in `session`.
    pub changes: &'static [&'static str],
    /// Statements whose text shows session state, which millpond may reject.
    pub session: &'static [&'static str],
}

pub const TOPICS: &[Topic] = &[
    Topic {
        data: &[
            "SELECT * FROM items ORDER BY id",
            "SELECT * FROM items WHERE id = $1",
            "SELECT id FROM items WHERE id = $1 FOR UPDATE",
            "INSERT INTO items (id, quantity) VALUES ($1, $2)",
            "UPDATE items SET quantity = quantity + $2 WHERE id = $1 RETURNING *",
            "DELETE FROM items WHERE id = $1",
            "INSERT INTO tickets (item) VALUES ($1) RETURNING id",
            "SELECT 10 / ($1::int % 4) AS quotient",
        ],
        changes: &[
            "SELECT lastval()",
            "SELECT currval('tickets_id_seq')",
            "SELECT * FROM missing",
            "LOCK TABLE items",
            "CALL write_and_commit($1)",
            "ALTER TABLE items ADD COLUMN IF NOT EXISTS note text DEFAULT 'new'",
            "ALTER TABLE items DROP COLUMN IF EXISTS note",
            "ALTER TABLE items ALTER quantity TYPE int8",
            "DO $$ BEGIN ALTER TABLE items ALTER quantity TYPE int4; END $$",
        ],
        session: &[],
    },
    Topic {
        data: &[
            "SELECT get_tenant()",
            "SELECT write_audit($1)",
            "SELECT * FROM audit_view",
            "SELECT * FROM tenant_view",
            "SELECT items.select_tenant FROM items WHERE id = $1",
            "SELECT set_setting('app.tenant', $1)",
            "INSERT INTO logins VALUES ($1)",
            "SELECT acquire_lock($1)",
            "SELECT count(*) FROM pg_locks JOIN pg_database ON database = oid
                WHERE locktype = 'advisory' AND datname = current_database()",
        ],
        changes: &[
            "SET LOCAL app.tenant = 'local'",
            "SELECT count(*) FROM pg_listening_channels()",
        ],
        session: &["SET app.tenant = 'session'", "RESET ALL", "LISTEN jobs"],
    },
    Topic {
        data: &[
            "SELECT count(*) FROM events WHERE at >= '1970-01-01 06:00'",
            "SELECT extract(epoch FROM '1970-01-02'::timestamptz)::int8 AS epoch",
            "SELECT extract(month FROM '01/02/2024'::date)::int AS month",
            "INSERT INTO events VALUES ($1, $2) RETURNING extract(epoch FROM at)::int8 AS epoch",
            "SHOW TimeZone",
        ],
        changes: &[
            "SET LOCAL TimeZone = 'Asia/Tokyo'",
            "SELECT set_setting('TimeZone', 'America/New_York')",
            "SELECT set_setting('DateStyle', 'ISO, DMY')",
            "ALTER TABLE events ALTER at TYPE timestamptz",
            "SELECT run_sql('ALTER TABLE events ALTER at TYPE timestamp')",
        ],
        session: &["SET TimeZone = 'Europe/Paris'", "RESET TimeZone"],
    },
    Topic {
        data: &[
            "INSERT INTO orders VALUES ($1)",
            "SELECT count(*) FROM orders",
            "SELECT * FROM shapes ORDER BY id",
            "SELECT compute_fee($1)",
        ],
        changes: &[
            "SET LOCAL search_path = app, public",
            "SELECT set_setting('search_path', 'app, public')",
            "SELECT shadow_orders()",
            "CREATE TEMP TABLE orders (id int) ON COMMIT DROP",
            "CREATE TABLE IF NOT EXISTS app.orders (id int8)",
            "DROP TABLE IF EXISTS app.orders",
            "CREATE OR REPLACE FUNCTION app.compute_fee(id int) RETURNS text LANGUAGE sql
                AS 'SELECT ''free'''",
            "DROP FUNCTION IF EXISTS app.compute_fee",
        ],
        session: &[
            "SET search_path = app, public",
            "CREATE TEMP TABLE shapes AS SELECT 3 AS id, true AS is_temporary",
            "DISCARD TEMP",
        ],
    },
    Topic {
        data: &[
            "SELECT mood, price FROM products ORDER BY id, products::text LIMIT 3",
            "SELECT $1::mood AS mood",
            "INSERT INTO products (id, price) VALUES ($1, $2) RETURNING (price).net",
        ],
        changes: &[
            "ALTER TYPE mood ADD VALUE IF NOT EXISTS 'calm'",
            "ALTER TYPE mood RENAME VALUE 'sad' TO 'gloomy'",
            "SELECT run_sql('ALTER TYPE mood RENAME VALUE ''gloomy'' TO ''sad''')",
            "ALTER TYPE price DROP ATTRIBUTE net, ADD ATTRIBUTE net int",
            "DO $$ BEGIN ALTER TYPE price DROP ATTRIBUTE tax, ADD ATTRIBUTE tax int; END $$",
        ],
        session: &[],
    },
    Topic {
        data: &["SELECT doubled FROM constants WHERE id = $1"],
        changes: &[
            "DECLARE page CURSOR FOR SELECT id, doubled FROM constants ORDER BY id",
            "DECLARE page CURSOR FOR SELECT doubled, id FROM constants ORDER BY id DESC",
            "FETCH 2 FROM page",
            "CLOSE ALL",
            "EXECUTE lookup",
        ],
        session: &[
            "DECLARE page CURSOR WITH HOLD FOR SELECT 'held' AS label",
            "PREPARE lookup AS SELECT 1 AS id, 500 AS cents",
            "PREPARE lookup AS SELECT 500 AS cents, 1 AS id",
            "DEALLOCATE lookup",
        ],
    },
];

/// Pairs of prefixes. A statement with the first is followed by one with the second, which would
/// otherwise almost always fail.
pub const FOLLOW_UPS: &[(&str, &str)] = &[("DECLARE page", "FETCH"), ("PREPARE", "EXECUTE")];

pub const STREAMS: &[&str] = &[
    "SELECT id, doubled FROM constants ORDER BY id",
    "SELECT write_audit(id), repeat('x', 200) FROM generate_series(1, 200) id",
    "INSERT INTO orders SELECT generate_series(1, 5) RETURNING id",
];

/// Each has two parameters.
pub const BULK_WRITES: &[&str] = &[
    "INSERT INTO items (id, quantity) VALUES ($1, $2)",
    "INSERT INTO events VALUES ($1, $2)",
    "INSERT INTO products (id, price) VALUES ($1, $2)",
];

pub const COPY_TARGETS: &[(&str, [&str; 2])] =
    &[("items", ["id", "quantity"]), ("events", ["id", "at"]), ("products", ["id", "price"])];

pub const COPY_OUT: &str = "COPY (SELECT * FROM shapes ORDER BY id) TO STDOUT";

pub const LOCAL_SETTINGS: &[(&str, &str)] = &[
    ("app.tenant", "option"),
    ("TimeZone", "Asia/Tokyo"),
    ("TimeZone", "America/New_York"),
    ("search_path", "app, public"),
];

/// Returns one row for each permanent table, with its sorted contents.
pub const DUMP_TABLES: &str = "SELECT schemaname, tablename, dump_table(schemaname, tablename)
    FROM pg_tables WHERE schemaname IN ('public', 'app') ORDER BY 1, 2";
