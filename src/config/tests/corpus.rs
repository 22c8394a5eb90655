//! Compares the parser with libpq on a corpus of realistic connection strings.
//!
//! Each corpus line has an `input`, the result of `PQconninfoParse` in PostgreSQL 15 (`libpq`), and
//! the result in PostgreSQL 18 if it differs (`libpq18`).

use std::collections::BTreeMap;

use serde_json::Value;

use super::TestEnvironment;
use crate::config::keys::KEYS;
use crate::config::syntax;

type ParsedPairs = BTreeMap<String, String>;

enum Expected {
    /// libpq's result (empty if it rejects the input), overridden by these pairs.
    Parses(&'static str),
    /// `COMMON_PAIRS`, overridden by these pairs.
    ParsesCommon(&'static str),
    Rejects(&'static str),
}
use Expected::{Parses, ParsesCommon, Rejects};

/// The corpus lines that libpq rejects or parses contrary to their evident intent.
#[rustfmt::skip]
const DIFFERENCES: &[(usize, Expected)] = &[
    // Unambiguous inputs that libpq rejects.
    (3, Parses("user=postgres.abcdefghijklmnop|password=Maple-Kettle-41|dbname=postgres|\
               host=aws-0-eu-west-1.pooler.example.com|port=6543|pgbouncer=true")),
    (7, Parses("user=shop_owner|password=madeUp7Qx2Lw|dbname=shop|\
               host=ep-quiet-fog-123456.us-east-2.example.com|options=endpoint=ep-quiet-fog-123456")),
    (8, Parses("user=shop_owner|password=madeUp7Qx2Lw|dbname=shop|\
               host=ep-quiet-fog-123456.us-east-2.example.com|sslmode=require")),
    (40, Parses("host=db.example.com|keepalives_count=3")),
    (82, ParsesCommon("")),
    (83, ParsesCommon("sslmode=require")),
    (84, ParsesCommon("")),
    (85, ParsesCommon("")),
    (86, ParsesCommon("")),
    (88, ParsesCommon("")),
    // Unambiguous inputs that libpq misparses.
    (17, Parses("user=admin@myserver|password=hunter2|host=myserver.postgres.example.com|port=5432")),
    (30, Parses("password=|dbname=shop")),
    (49, Parses("password=p@ssword|host=db.example.com")),
    (74, Parses("options=-c search_path=app")),
    (79, Parses("dbname=shop")),
    (80, Parses("sslmode=require")),
    (81, Parses("dbname=shop")),
    // Inputs that libpq parses but then fails to connect with.
    (33, Rejects("`host` is in double quotes")),
    (51, Rejects("write `/` as %2F")),
    (56, Rejects("an IPv6 address must be in square brackets")),
    (66, Rejects("`port` contains an unexpanded `${...}` variable")),
    (70, Rejects("require, verify-ca, verify-full, not `no-verify`")),
    // Inputs that libpq also rejects.
    (19, Rejects("separated by semicolons")),
    (32, Rejects("enclose a value with spaces in single quotes")),
    (34, Rejects("unterminated quote in the value of `password`")),
    (36, Rejects("unknown key `database`; use `dbname`")),
    (37, Rejects("unknown key `TimeZone`; this is a server setting")),
    (45, Rejects("such as `dbname=shop`")),
    (53, Rejects("`password` contains a `%`")),
    (75, Rejects("unknown key `schema`; this is a server setting: use `options='-c search_path=")),
    (76, Rejects("unknown key `pool_max_conns`; this is a pool setting: call `Db::set_max_open_conns`")),
    (77, Rejects("unknown key `search_path`; this is a server setting")),
    (78, Rejects("`sslmode` contains a second `=`; join keys with `&`")),
    (87, Rejects("remove `jdbc:`")),
];

const COMMON_PAIRS: &str = "user=app|password=hunter2|host=db.example.com|dbname=shop";

/// Returns each input with libpq's result, which is `None` if both versions reject it.
pub(super) fn load_cases() -> Vec<(String, Option<ParsedPairs>)> {
    let lines = include_str!("../../../tests/data/conninfo-cases.jsonl").lines();
    lines
        .map(|line| {
            let case: Value = serde_json::from_str(line).unwrap();
            let parsed = ["libpq", "libpq18"]
                .iter()
                .find_map(|version| serde_json::from_value(case[version].clone()).ok());
            (case["input"].as_str().unwrap().to_owned(), parsed)
        })
        .collect()
}

fn pairs(text: &str) -> impl Iterator<Item = (String, String)> {
    let pairs = text.split('|').filter_map(|pair| pair.split_once('='));
    pairs.map(|(key, value)| (key.to_owned(), value.to_owned()))
}

#[test]
fn corpus_parses_as_in_libpq_except_listed_differences() {
    let environment = TestEnvironment::new();
    environment.write(".pg_service.conf", "[reporting]");
    let cases = load_cases();
    assert_eq!(cases.len(), 89);

    for (line, (input, libpq)) in (1..).zip(cases) {
        let difference = DIFFERENCES.iter().find(|(number, _)| *number == line);
        let mut expected: ParsedPairs = match difference.map(|(_, actual)| actual) {
            None => libpq.unwrap_or_else(|| panic!("line {line} needs a row in the table")),
            Some(Parses(changes)) => libpq.into_iter().flatten().chain(pairs(changes)).collect(),
            Some(ParsesCommon(changes)) => pairs(COMMON_PAIRS).chain(pairs(changes)).collect(),
            Some(Rejects(cause)) => {
                environment.assert_rejects(&input, cause);
                continue;
            }
        };
        expected.retain(|_, value| !value.is_empty());

        let parameters = syntax::parse(&input).unwrap();
        let actual: ParsedPairs = KEYS
            .iter()
            .filter_map(|(key, _)| Some((key.to_string(), parameters.get_string(key)?)))
            .collect();
        assert_eq!(actual, expected, "line {line}");
        assert!(environment.resolve(&input).is_ok(), "line {line}");
    }
}
