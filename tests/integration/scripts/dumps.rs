//! Restoring the output of the server's own `pg_dump`, compared with psql.

use std::io::{self, Read, Write};
use std::path::Path;
use std::process::Command;

use millpond::Db;
use tempfile::NamedTempFile;
use test_support::process::{peak_resident_bytes, resident_bytes};
use test_support::{Cluster, TestDb, loopback_url, run_in_subprocess};

const SCHEMA: &str = r#"
    CREATE SCHEMA "My; shop";
    CREATE TYPE mood AS ENUM ('a;b', 'it''s');
    CREATE TABLE notes (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, body text, data bytea, mood mood);
    CREATE TABLE "My; shop"."naïve""name" (note_id int REFERENCES notes);
    CREATE TABLE empty ();
    INSERT INTO notes (body, data, mood) VALUES
        ('\.', '\x00ff', 'a;b'), (E'one\r\n\\.\n\\connect x\n', NULL, 'it''s'), ('😀 $$; --', '', NULL);
    INSERT INTO notes (body) SELECT repeat('é', n) FROM generate_series(1, 500) n;
    INSERT INTO "My; shop"."naïve""name" VALUES (1);
    COMMENT ON TABLE notes IS E'first;\n\\echo second';
    CREATE FUNCTION touch() RETURNS trigger LANGUAGE plpgsql AS $f$ BEGIN
        NEW.body := $$;$$;
        RETURN NEW;
    END $f$;
    CREATE TRIGGER touch BEFORE UPDATE ON notes FOR EACH ROW EXECUTE FUNCTION touch();
    CREATE FUNCTION sign_of(n int) RETURNS int BEGIN ATOMIC
        SELECT 1; SELECT CASE WHEN n < 0 THEN -1 ELSE 1 END;
    END;
    CREATE RULE fan_out AS ON INSERT TO empty DO ALSO (NOTIFY a; NOTIFY b);
    CREATE MATERIALIZED VIEW totals AS SELECT count(*) FROM notes;
    SELECT lo_from_bytea(4242, '\x5c2e0a');
"#;

/// Runs a client program of the server's own version, and returns its output.
fn run_client(server: &TestDb, program: &str, args: &[&str]) -> Vec<u8> {
    let directory: String =
        server.query_scalar("SELECT setting FROM pg_config WHERE name = 'BINDIR'");
    let mut command = Command::new(Path::new(&directory).join(program));
    let output = command.env_clear().args(args).output().expect(program);
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    output.stdout
}

/// Dumps the database at `url`, without the lines that have a random key.
fn dump_for_comparison(server: &TestDb, url: &str) -> Vec<String> {
    let dump = run_client(server, "pg_dump", &[url]);
    let lines = dump
        .split(|&byte| byte == b'\n')
        .filter(|line| !line.starts_with(b"\\restrict") && !line.starts_with(b"\\unrestrict"));
    lines.map(|line| line.escape_ascii().to_string()).collect()
}

/// Restores `dump` into two empty databases, and returns the pool that restored the second.
fn assert_restores_like_psql(server: &TestDb, dump: &[u8], [psql_url, url]: [&str; 2]) -> Db {
    let mut file = NamedTempFile::new().unwrap();
    file.write_all(dump).unwrap();
    let path = file.path().to_str().unwrap();
    run_client(server, "psql", &["-X", "-v", "ON_ERROR_STOP=1", "-f", path, psql_url]);
    let db = Db::open(url).unwrap();
    db.run_script(dump).unwrap();
    assert_eq!(dump_for_comparison(server, url), dump_for_comparison(server, psql_url));
    db
}

#[test]
fn plain_dump_restores_like_psql_with_copy_inserts_or_crlf() {
    let source = TestDb::new();
    source.execute(SCHEMA);
    let dump = run_client(&source, "pg_dump", &[&source.url()]);
    let with_inserts = run_client(
        &source,
        "pg_dump",
        &["--rows-per-insert=100", "-c", "--if-exists", &source.url()],
    );
    let with_crlf = format!("\u{feff}{}", str::from_utf8(&dump).unwrap().replace('\n', "\r\n"));
    for dump in [&dump[..], &with_inserts, with_crlf.as_bytes()] {
        let targets = [TestDb::new(), TestDb::new()];
        // psql skips a byte order mark only if its initial encoding is UTF8, as it is here.
        let db = assert_restores_like_psql(&source, dump, [&targets[0].url(), &targets[1].url()]);
        // The dump's empty search path has been reset.
        assert_eq!(db.query_scalar::<i64>("SELECT count(*) FROM notes", &[]).unwrap(), 503);
    }
}

#[test]
fn dump_in_another_encoding_restores_like_psql() {
    let cluster = Cluster::start();
    let server = TestDb::on(&cluster);
    // Client-side tables disagree with PostgreSQL's about 0x80 in LATIN1 and 0xA1C1 in EUC_JP.
    for (index, (encoding, target_encoding, bytes, expected)) in [
        ("LATIN1", "LATIN1", r"\xe9\x80", &b"\xe9\x80"[..]),
        ("LATIN1", "UTF8", r"\xe9\x80", "é\u{80}".as_bytes()),
        ("SQL_ASCII", "SQL_ASCII", r"\xff\xc3\xa9", b"\xff\xc3\xa9"),
        ("EUC_JP", "EUC_JP", r"\xa1\xc1", b"\xa1\xc1"),
    ]
    .into_iter()
    .enumerate()
    {
        let create_database = |name: &str, encoding: &str| {
            server.execute(&format!(
                "CREATE DATABASE {name}{index} TEMPLATE template0 ENCODING '{encoding}' LOCALE 'C'"
            ));
            loopback_url("postgres", cluster.port(), &format!("{name}{index}"))
        };
        let source_url = create_database("source", encoding);
        let schema = format!(
            "CREATE TABLE t (a text, b text DEFAULT E'{bytes}'); INSERT INTO t VALUES (E'{bytes}')"
        );
        Db::open(&source_url).unwrap().batch_execute(&schema).unwrap();
        let dump = run_client(&server, "pg_dump", &[&source_url]);
        assert!(str::from_utf8(&dump).is_err());

        let urls = ["expected", "actual"].map(|name| create_database(name, target_encoding));
        let db = assert_restores_like_psql(&server, &dump, [&urls[0], &urls[1]]);
        let actual: Vec<u8> =
            db.query_scalar("SELECT convert_to(a, 'SQL_ASCII') FROM t", &[]).unwrap();
        assert_eq!(actual, expected, "{encoding}");
    }
}

/// Yields `unit` `count` times.
fn repeat_text(unit: &str, count: usize) -> impl Read + use<> {
    struct Cycle(io::Cursor<String>);
    impl Read for Cycle {
        fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
            self.0.set_position(self.0.position() % self.0.get_ref().len() as u64);
            self.0.read(buffer)
        }
    }
    Cycle(io::Cursor::new(unit.to_owned())).take((unit.len() * count) as u64)
}

#[test]
fn large_script_uses_constant_memory() {
    const MAX_MEMORY_GROWTH: usize = 8 << 20;
    let mut server = None;
    let pass_url = |child: &mut Command| {
        child.env("DATABASE_URL", server.insert(TestDb::new()).url());
    };
    run_in_subprocess(pass_url, || {
        let db = Db::open(&std::env::var("DATABASE_URL").unwrap()).unwrap();
        db.batch_execute("CREATE UNLOGGED TABLE items (name text)").unwrap();
        let before = resident_bytes();
        // Each part has 16 MB: comments, statements, rows, one long row, and results.
        let text = "x".repeat(16_000);
        let script = repeat_text(&format!("-- {text}\n"), 1000)
            .chain(repeat_text(&format!("INSERT INTO items VALUES ('{text}');"), 1000))
            .chain(&b"COPY items FROM stdin;\n"[..])
            .chain(repeat_text(&format!("{text}\n"), 1000))
            .chain(repeat_text(&text, 1000))
            .chain(&b"\n\\.\nSELECT left(name, 8000) FROM items;"[..]);
        db.run_script(script).unwrap();
        let growth = peak_resident_bytes().saturating_sub(before);
        assert!(growth < MAX_MEMORY_GROWTH, "the script took {growth} bytes");
        let totals = db.query_one_as("SELECT count(*), sum(length(name)) FROM items", &[]);
        assert_eq!(totals.ok(), Some((2001_i64, 48_000_000_i64)));
    });
}
