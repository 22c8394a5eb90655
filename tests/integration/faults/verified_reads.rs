//! A SELECT without side effects has a known outcome, is retried once, and needs no reset.

use millpond::{Db, ErrorKind};

use super::calls::check_cases;
use super::hosted_poolers::MockFixture;
use super::routes::for_each_route;
use crate::assertions::assert_error_kind;

const COUNT_NOTES: &str = "SELECT count(*) FROM notes WHERE note = $1";

#[test]
fn client_side_error_from_verified_read_has_known_outcome() {
    for_each_route(|fixture| {
        fixture.server.execute("INSERT INTO notes VALUES ('a'), ('a'), ('b')");
        let db = fixture.open_db();
        let cases = [
            ("absent", ErrorKind::NoRows),
            ("a", ErrorKind::TooManyRows),
            ("b", ErrorKind::Conversion),
        ];
        check_cases(cases, |(note, kind)| {
            let result =
                db.query_scalar::<i16>("SELECT 100000 FROM notes WHERE note = $1", &[&note]);
            assert!(!assert_error_kind(result, kind).outcome_unknown());
        });
        let result = db.query_one("SELECT * FROM notes WHERE note IS NULL", &[]);
        assert!(!assert_error_kind(result, ErrorKind::NoRows).outcome_unknown());
    });
}

#[test]
fn verified_read_is_retried_after_connection_loss() {
    let fixture = MockFixture::new();
    fixture.server.execute("INSERT INTO notes VALUES ('marker')");
    fixture.db.query(COUNT_NOTES, &[&"warmup"]).unwrap();
    fixture.pooler.fail_requests(1, "marker", None);
    assert_eq!(fixture.db.query_scalar::<i64>(COUNT_NOTES, &[&"marker"]).unwrap(), 1);
    assert_eq!(fixture.pooler.failure_count(), 1);
}

#[test]
fn verified_read_fails_with_known_outcome_after_second_connection_loss() {
    let fixture = MockFixture::new();
    fixture.db.query(COUNT_NOTES, &[&"warmup"]).unwrap();
    fixture.pooler.fail_requests(usize::MAX, "marker", None);
    let result = fixture.db.query(COUNT_NOTES, &[&"marker"]);
    assert!(!assert_error_kind(result, ErrorKind::ConnectionLost).outcome_unknown());
    assert_eq!(fixture.pooler.failure_count(), 2);
}

#[test]
fn select_with_side_effects_is_not_retried_after_connection_loss() {
    let fixture = MockFixture::new();
    fixture.server.execute(
        "CREATE FUNCTION insert_note() RETURNS text LANGUAGE sql
         AS $$ INSERT INTO notes VALUES ('a') RETURNING note $$;
         CREATE FUNCTION stable_wrapper() RETURNS text STABLE LANGUAGE plpgsql
         AS $$ BEGIN RETURN insert_note(); END $$;
         CREATE VIEW writing_view AS SELECT insert_note()",
    );
    let queries = [
        "SELECT insert_note(), $1::text",
        "SELECT stable_wrapper(), $1::text",
        "SELECT *, $1::text FROM writing_view",
        "WITH inserted AS (INSERT INTO notes VALUES ('a')) SELECT $1::text",
    ];
    check_cases(queries, |sql| {
        fixture.db.query(sql, &[&"warmup"]).unwrap();
        fixture.server.execute("DELETE FROM notes");
        fixture.pooler.fail_requests(1, "marker", None);
        let result = fixture.db.query(sql, &[&"marker"]);
        assert!(assert_error_kind(result, ErrorKind::ConnectionLost).outcome_unknown());
        assert_eq!(fixture.server.query_scalar::<i64>("SELECT count(*) FROM notes"), 1);
    });
}

#[test]
fn conn_with_only_verified_reads_is_released_without_round_trip() {
    for_each_route(|fixture| {
        let db = fixture.open_db();
        let round_trip_count = fixture.count_warm_round_trips(|| {
            let mut conn = db.conn().unwrap();
            conn.query(COUNT_NOTES, &[&"a"]).unwrap();
            conn.query(COUNT_NOTES, &[&"b"]).unwrap();
        });
        assert_eq!(round_trip_count, 2);
    });
}

/// Runs `sql` until its description is cached, and counts the resets that one more call causes.
fn count_warm_resets(db: &Db, sql: &str) -> u64 {
    db.query(sql, &[]).unwrap();
    let initial_count = db.metrics().resets;
    db.query(sql, &[]).unwrap();
    db.metrics().resets - initial_count
}

#[test]
fn read_through_view_or_policy_without_side_effects_is_not_reset() {
    for_each_route(|fixture| {
        fixture.server.execute(
            "INSERT INTO notes VALUES ('a'), ('b');
             CREATE VIEW inner_view AS SELECT upper(note) AS note FROM notes WHERE note < 'b';
             CREATE VIEW outer_view AS SELECT lower(note) AS note FROM inner_view;
             CREATE TABLE secured AS TABLE notes;
             ALTER TABLE secured ENABLE ROW LEVEL SECURITY;
             CREATE POLICY by_view ON secured USING (
                 note IN (TABLE outer_view) OR note = current_setting('app.tenant', true))",
        );
        let db = fixture.open_db();
        check_cases(
            [("inner_view", "A"), ("outer_view", "a"), ("secured", "a")],
            |(name, note)| {
                let sql = format!("SELECT note FROM {name}");
                assert_eq!(count_warm_resets(&db, &sql), 0);
                assert_eq!(db.query_scalar::<String>(&sql, &[]).unwrap(), note);
            },
        );
    });
}

/// Functions that set `app.tenant` for the session although they are declared STABLE.
const STABLE_SETTERS: &str = "
    CREATE FUNCTION set_tenant(int) RETURNS int STABLE LANGUAGE plpgsql
    AS $$ BEGIN PERFORM set_config('app.tenant', 'a', false); RETURN $1; END $$;
    CREATE FUNCTION add_and_set(int, int) RETURNS int STABLE LANGUAGE sql
    AS 'SELECT set_tenant($1 + $2)';
    CREATE TABLE numbers AS SELECT 1 AS n";

/// Asserts that `sql`, which calls `set_tenant` only through the objects of `schema`, is reset.
#[track_caller]
fn assert_side_effect_is_reset(schema: &str, sql: &str) {
    const GET_TENANT: &str = "SELECT coalesce(current_setting('app.tenant', true), '')";
    for_each_route(|fixture| {
        fixture.server.execute(&format!("{STABLE_SETTERS}; {schema}"));
        let db = fixture.open_db();
        assert_eq!(count_warm_resets(&db, sql), 1);
        assert_eq!(db.query_scalar::<String>(GET_TENANT, &[]).unwrap(), "");

        let mut tx = db.begin().unwrap();
        tx.query(sql, &[]).unwrap();
        assert_eq!(tx.query_scalar::<String>(GET_TENANT, &[]).unwrap(), "a", "no side effect");
    });
}

#[test]
fn read_with_side_effect_in_nested_view_is_reset() {
    assert_side_effect_is_reset(
        "CREATE VIEW inner_view AS SELECT set_tenant(n) AS n FROM numbers;
         CREATE VIEW outer_view AS TABLE inner_view",
        "SELECT n FROM outer_view",
    );
}

#[test]
fn read_with_side_effect_in_policy_is_reset() {
    assert_side_effect_is_reset(
        "ALTER TABLE numbers ENABLE ROW LEVEL SECURITY;
         CREATE POLICY setter ON numbers USING (set_tenant(n) > 0)",
        "SELECT n FROM numbers",
    );
}

#[test]
fn read_with_side_effect_in_domain_constraint_is_reset() {
    assert_side_effect_is_reset(
        "CREATE DOMAIN inner_domain AS int CHECK (set_tenant(VALUE) > 0);
         CREATE DOMAIN outer_domain AS inner_domain",
        "SELECT n::outer_domain FROM numbers",
    );
}

#[test]
fn read_with_side_effect_in_operator_is_reset() {
    assert_side_effect_is_reset(
        "CREATE OPERATOR ### (FUNCTION = add_and_set, LEFTARG = int, RIGHTARG = int)",
        "SELECT n ### 1 FROM numbers",
    );
}

#[test]
fn read_with_side_effect_in_implicit_cast_is_reset() {
    assert_side_effect_is_reset(
        "CREATE TYPE mood AS ENUM ('calm');
         CREATE TABLE moods AS SELECT 'calm'::mood AS value;
         CREATE FUNCTION rank_mood(mood) RETURNS int STABLE LANGUAGE sql AS 'SELECT set_tenant(1)';
         CREATE CAST (mood AS int) WITH FUNCTION rank_mood AS IMPLICIT",
        "SELECT int4abs(value) FROM moods",
    );
}

#[test]
fn read_with_side_effect_in_aggregate_is_reset() {
    assert_side_effect_is_reset(
        "CREATE AGGREGATE total(int) (SFUNC = add_and_set, STYPE = int, INITCOND = 0)",
        "SELECT total(n) FROM numbers",
    );
}
