//! Statements with side effects, and large or slow reads, never share a batch.

use millpond::Db;

use super::fixture::{QueuedCalls, SELECT_ITEM, SharingFixture, get_sharing_counts, read_item};
use crate::endpoint::Endpoint;
use crate::faults::calls::check_cases;

/// Every effect advances the sequence, which also counts executions that were rolled back.
const EFFECT_SCHEMA: &str = "
    CREATE SEQUENCE effects;
    CREATE TABLE log (id int, serial bigint DEFAULT nextval('effects'));
    CREATE FUNCTION advance(int) RETURNS int LANGUAGE plpgsql
        AS $$ BEGIN PERFORM nextval('effects'); RETURN $1; END $$;
    CREATE FUNCTION immutable_wrapper(int) RETURNS int IMMUTABLE LANGUAGE plpgsql
        AS $$ BEGIN RETURN advance($1); END $$;
    CREATE VIEW inner_view AS SELECT nextval('effects') AS serial;
    CREATE VIEW outer_view AS TABLE inner_view;
    CREATE OPERATOR ### (RIGHTARG = int, FUNCTION = advance)";

fn count_effects(fixture: &SharingFixture) -> i64 {
    fixture.server.query_scalar("SELECT last_value FROM effects")
}

/// Queues `sql` at the odd indexes, between three verified reads. Asserts that it does not share,
/// and returns whether the verified reads did.
fn run_between_reads(db: &Db, sql: &'static str) -> bool {
    let call = move |db: &Db, id: i32| match id % 2 {
        0 => read_item(db, id).unwrap(),
        _ => assert_eq!(db.query_one(sql, &[&id]).unwrap().get::<_, i32>(0), id),
    };
    QueuedCalls::start(db, 5, call).join();
    let counts = get_sharing_counts(db);
    assert!(counts.0 <= 3, "{} statements were shared", counts.0);
    counts == (3, 1, 0)
}

#[test]
fn statement_with_side_effect_runs_alone_and_once() {
    let fixture = SharingFixture::new(Endpoint::Direct);
    fixture.server.execute(EFFECT_SCHEMA);
    let statements = [
        "SELECT $1::int, nextval('effects')",
        "SELECT advance($1)",
        "SELECT immutable_wrapper($1)",
        "SELECT $1::int, serial FROM outer_view",
        "SELECT ### $1::int",
        "INSERT INTO log VALUES ($1) RETURNING id",
        "WITH inserted AS (INSERT INTO log VALUES ($1) RETURNING id) SELECT id FROM inserted",
    ];
    check_cases(statements, |sql| {
        fixture.repeat_until_shared(&[SELECT_ITEM, sql], |db| {
            let initial_count = count_effects(&fixture);
            let is_shared = run_between_reads(db, sql);
            assert_eq!(count_effects(&fixture), initial_count + 2);
            is_shared
        });
    });
}

#[test]
fn read_that_locks_is_volatile_or_is_expensive_runs_alone() {
    let fixture = SharingFixture::new(Endpoint::Direct);
    let statements = [
        "SELECT id FROM items WHERE id = $1 FOR UPDATE",
        "SELECT $1::int, pg_advisory_xact_lock(1)",
        "SELECT $1::int, set_config('app.tenant', 'a', true)",
        "SELECT $1::int, random()",
        "SELECT $1::int, repeat('x', 100000)",
        "SELECT $1::int, count(*) FROM generate_series(1, 100000)",
    ];
    check_cases(statements, |sql| {
        fixture.repeat_until_shared(&[SELECT_ITEM, sql], |db| run_between_reads(db, sql));
    });
}

#[test]
fn view_that_gains_side_effect_while_reads_are_queued_is_not_shared() {
    const SELECT_VIEW: &str = "SELECT $1::int, serial FROM changing_view";
    let fixture = SharingFixture::new(Endpoint::Direct);
    let define_view =
        |value: &str| format!("CREATE OR REPLACE VIEW changing_view AS SELECT {value} AS serial");
    fixture.server.execute("CREATE SEQUENCE effects; SELECT nextval('effects')");
    fixture.server.execute(&define_view("0::int8"));
    fixture.repeat_until_shared(&[SELECT_VIEW], |db| {
        let read = |db: &Db, id: i32| db.query_one_as::<(i32, i64)>(SELECT_VIEW, &[&id]).unwrap();
        QueuedCalls::start(db, 3, read).join();
        let (shared_count, initial_count) = (get_sharing_counts(db).0, count_effects(&fixture));
        let ddl = define_view("nextval('effects')");
        let call = move |db: &Db, id: i32| match id {
            0 => db.batch_execute(&ddl).unwrap(),
            _ => assert_eq!(read(db, id), (id, initial_count + i64::from(id))),
        };
        QueuedCalls::start(db, 4, call).join();
        assert_eq!(get_sharing_counts(db).0, shared_count);
        fixture.server.execute(&define_view("0::int8"));
        shared_count == 3
    });
}
