CREATE SCHEMA app;
CREATE TYPE mood AS ENUM ('sad', 'happy');
CREATE TYPE price AS (net int, tax int);

CREATE TABLE constants AS SELECT id, id * 2 AS doubled FROM generate_series(0, 255) id;
CREATE TABLE items (id int PRIMARY KEY, quantity int CHECK (quantity < 20));
INSERT INTO items VALUES (1, 1), (2, 2), (3, 3);
CREATE TABLE orders (id int);
CREATE TABLE events (id int, at timestamp);
INSERT INTO events VALUES (0, '1970-01-01 00:00'), (1, '1970-01-01 10:00');
CREATE TABLE products (id int, mood mood, price price);
INSERT INTO products VALUES (0, 'sad', (100, 20));
CREATE TABLE tickets (id serial, item int REFERENCES items DEFERRABLE INITIALLY DEFERRED);
CREATE TABLE audit (id int, tenant text);
CREATE TABLE logins (id int);
CREATE TABLE shapes (id int, width int);
INSERT INTO shapes VALUES (1, 10);
CREATE TABLE app.shapes (label text, id int);
INSERT INTO app.shapes VALUES ('circle', 2);

CREATE FUNCTION get_tenant() RETURNS text STABLE LANGUAGE sql
    AS $$ SELECT nullif(current_setting('app.tenant', true), '') $$;
-- STABLE, although it changes the session.
CREATE FUNCTION set_setting(name text, value text) RETURNS text STABLE LANGUAGE sql
    AS $$ SELECT set_config(name, value, false) $$;
CREATE FUNCTION select_tenant(items) RETURNS text STABLE LANGUAGE sql
    AS $$ SELECT set_setting('app.tenant', 'item ' || $1.id) $$;
CREATE FUNCTION write_audit(id int) RETURNS int LANGUAGE sql
    AS $$ INSERT INTO audit VALUES (id, get_tenant()) RETURNING id $$;
CREATE FUNCTION acquire_lock(id int) RETURNS bool LANGUAGE sql
    AS $$ SELECT pg_try_advisory_lock(id) $$;
CREATE FUNCTION compute_fee(id int) RETURNS int IMMUTABLE LANGUAGE sql AS $$ SELECT id + 1 $$;
CREATE FUNCTION run_sql(statement text) RETURNS bool LANGUAGE plpgsql
    AS $$ BEGIN EXECUTE statement; RETURN true; END $$;
CREATE FUNCTION shadow_orders() RETURNS bool LANGUAGE sql
    AS $$ SELECT run_sql('CREATE TEMP TABLE IF NOT EXISTS orders (id int)') $$;
CREATE PROCEDURE write_and_commit(id int) LANGUAGE plpgsql
    AS $$ BEGIN PERFORM write_audit(id); COMMIT; PERFORM 1 / (id % 2); END $$;

CREATE VIEW tenant_view AS SELECT set_setting('app.tenant', 'view') AS tenant;
CREATE VIEW audit_view AS SELECT write_audit(-1) AS id;

CREATE FUNCTION set_login_tenant() RETURNS trigger LANGUAGE plpgsql
    AS $$ BEGIN PERFORM set_setting('app.tenant', 'login ' || NEW.id); RETURN NEW; END $$;
CREATE TRIGGER set_tenant BEFORE INSERT ON logins FOR EACH ROW EXECUTE FUNCTION set_login_tenant();
-- Reads a setting during the commit, so a reset must not precede the commit.
CREATE FUNCTION audit_login() RETURNS trigger LANGUAGE plpgsql
    AS $$ BEGIN PERFORM write_audit(NEW.id); RETURN NULL; END $$;
CREATE CONSTRAINT TRIGGER audit_login AFTER INSERT ON logins DEFERRABLE INITIALLY DEFERRED
    FOR EACH ROW EXECUTE FUNCTION audit_login();

CREATE FUNCTION dump_table(schema_name name, table_name name, OUT contents text) LANGUAGE plpgsql
    AS $$ BEGIN
        EXECUTE format('SELECT array_agg(entry::text ORDER BY entry::text) FROM %I.%I entry',
            schema_name, table_name) INTO contents;
    END $$;
