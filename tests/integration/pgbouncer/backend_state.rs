//! State on a pooler's backend that the reset must keep or remove.

use millpond::Db;
use test_support::{PgBouncer, PoolMode, TestDb};

use super::PgBouncerFixture;

#[test]
fn settings_and_role_from_connect_query_survive_reset() {
    let server = TestDb::new();
    let role = server.create_role().name;
    let database = format!(
        "host=127.0.0.1 port={} dbname={} pool_size=1 \
         connect_query='SET work_mem = 7168; SET ROLE {role}'",
        server.port(),
        server.name()
    );
    let builder = PgBouncer::builder(server.port(), PoolMode::Transaction);
    let pgbouncer = builder.database("with_connect_query", &database).start();
    let db = Db::open(&pgbouncer.url("with_connect_query")).unwrap();
    db.batch_execute("CREATE TABLE items (id int); INSERT INTO items VALUES (1)").unwrap();
    db.execute("INSERT INTO items VALUES ($1)", &[&2]).unwrap();

    let state = db.query_one_as("SELECT current_setting('work_mem'), current_user", &[]).unwrap();
    assert_eq!((state, db.metrics().resets), (("7MB".to_owned(), role), 2));
}

#[test]
fn statement_prepared_by_function_does_not_stay_on_backend() {
    let fixture = PgBouncerFixture::with_single_backend();
    fixture.server.execute(
        "CREATE FUNCTION prepare_one() RETURNS void LANGUAGE plpgsql
         AS $$ BEGIN EXECUTE 'PREPARE one AS SELECT 1'; END $$",
    );
    let db = fixture.open_db();
    for _ in 0..2 {
        db.execute("SELECT prepare_one()", &[]).unwrap();
    }
    assert_eq!(db.execute("TABLE pg_prepared_statements", &[]).unwrap(), 0);
}
