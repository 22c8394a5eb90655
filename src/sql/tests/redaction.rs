//! What is left of SQL in spans and error reports.

use crate::sql::mask_passwords;

#[test]
fn mask_passwords_keeps_character_positions_and_other_text() {
    for (text, expected) in [
        ("ALTER USER a PASSWORD 'é' LOGIN\n;x", "ALTER USER a PASSWORD *********\n;x"),
        ("OPTIONS (password 'a\nb')\nx", "OPTIONS (password **\n***\nx"),
        ("'host=a password=b'", "'host=a password=**"),
        ("'host=a password = b'", "'host=a password = **"),
        ("'host=a sslpassword=b'", "'host=a sslpassword=**"),
        ("'postgres://a:b@c'", "'postgres://a:****"),
        ("'postgres://a@c/d:e'", "'postgres://a@c/d:e'"),
        ("CREATE ROLE a; SELECT password FROM t", "CREATE ROLE a; SELECT password FROM t"),
        ("SET password=$1, password_hash = 'a'", "SET password=$1, password_hash = 'a'"),
        ("CREATE ROLE a PASSWORD", "CREATE ROLE a PASSWORD"),
    ] {
        assert_eq!(mask_passwords(text), expected);
    }
}

#[cfg(feature = "tracing")]
#[test]
fn replace_literals_hides_every_kind_of_literal() {
    for (sql, expected) in [
        ("SELECT 1, 1.5, .5, 1., 1e-3, 1.2E+3, 0xFF, 1_000", "SELECT ?, ?, ?, ?, ?, ?, ?, ?"),
        ("SELECT 1-2, -3, a[1:2], t1.c2, $12+1, TRUE", "SELECT ?-?, -?, a[?:?], t1.c2, $12+?, ?"),
        ("SELECT B'10', U&'a', $$a$$, E'\\'', 'a'\n'b'", "SELECT B?, U&?, ?, ?, ?"),
        ("SELECT 'a\\', b'", "SELECT ?…"),
        ("CREATE USER a PASSWORD b c", "CREATE USER a PASSWORD ?…"),
    ] {
        assert_eq!(crate::sql::replace_literals(sql, "?", true, 100), expected);
    }
}

#[cfg(feature = "tracing")]
#[test]
fn summary_has_operation_and_top_level_names() {
    for (sql, expected) in [
        ("select extract(day FROM d) FROM s.a JOIN \"B\" b FOR UPDATE OF b", "SELECT s.a \"B\""),
        ("SELECT a IS DISTINCT FROM b FROM (SELECT FROM c) d", "SELECT"),
        ("INSERT INTO a VALUES ($1) ON CONFLICT (id) DO UPDATE SET n = $1", "INSERT a"),
        ("UPDATE ONLY a SET n = $1; DELETE FROM b", "UPDATE a"),
        ("CREATE TABLE IF NOT EXISTS a (n int)", "CREATE a"),
        ("COPY a (n) FROM STDIN", "COPY a"),
        ("", ""),
    ] {
        assert_eq!(crate::sql::summarize_statement(sql), expected);
    }
}
