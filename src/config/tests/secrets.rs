//! Tests that `Debug`, `Display` and errors omit the password, even for malformed input.

use std::error::Error as _;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

use super::{TestEnvironment, corpus};
use crate::config::Login;

const MARKER: &str = "zq7marker";

/// Tokens that are commonly left unescaped or are significant to the parser.
#[rustfmt::skip]
const SPECIAL_TOKENS: &[&str] = &[
    "@", "/", "?", "#", ":", "&", "=", ",", ";", "%", "%41", "%00", "%ff", "[", "]", " ", "\n", "'",
    "\"", "\\", "+", "$", "${", "}", "://", "é", "\u{a0}", "\u{feff}", "5432",
];

/// Parses `text` and returns every printable form of the result.
fn format_all_output(environment: &TestEnvironment, text: &str) -> String {
    match environment.resolve(text) {
        Ok(config) => format!("{config} {config:?} {:?}", config.hosts),
        Err(error) => format!("{error} {error:?} {:?}", error.source()),
    }
}

#[track_caller]
fn assert_hidden(environment: &TestEnvironment, text: &str) {
    let printed = format_all_output(environment, text);
    assert!(!printed.contains(MARKER), "{text:?} gave {printed}");
}

#[test]
fn misplaced_password_is_not_printed() {
    let environment = TestEnvironment::new();
    for text in [
        "PW",
        "password=two PW",
        "password=two PW=x",
        "password='it's PW' host=db",
        "password='it'PW=x'",
        "sslpassword=two PW=x",
        "user= password=PW",
        "sslmode= password=PW",
        "host=db;password=PW",
        "port=5432 dbname=shop,password=PW",
        "host=app:PW@db",
        "dbname=postgres://app:PW@db/shop",
        "service=postgres://app:PW@db/shop",
        "app:PW@db/shop?sslmode=require",
        "app:PW@tcp(db:5432)/shop",
        "postgres:/app:PW@db/shop",
        "mysql://app:PW@db/shop",
        "postgres://app:PW",
        "postgres://app:PW/shop",
        "postgres://app:PW%40db/shop",
        "postgres://app%3APW%40db/shop",
        "postgres://app:12/PW@db/shop",
        "postgres://app:x@PW/x@db/shop",
        "postgres://app:x@PW/x?PW=x@db/shop",
        "postgres://db/shop&password=PW",
        "postgres://db/shop;password=PW",
        "postgres://db/shop?user=app?password=PW",
        "postgres://db/shop?password=x&PW",
        "postgres://db/shop?password=x&PW=x",
        "scram_client_key=PW",
        "options='-c app.key=PW' sslpassword=PW",
    ] {
        assert_hidden(&environment, &text.replace("PW", MARKER));
    }
}

#[test]
fn invalid_service_file_line_is_not_printed() {
    let environment = TestEnvironment::new();
    for line in ["password PW", "password: PW=", "PW", "host=app:PW@db"] {
        let line = line.replace("PW", MARKER);
        environment.write(".pg_service.conf", format!("[shop]\n{line}\n"));
        assert!(environment.resolve("service=shop").is_err());
        assert_hidden(&environment, "service=shop");
    }
}

#[test]
fn debug_output_shows_target_and_omits_secrets() {
    let config = TestEnvironment::new().config("host=db user=app");
    let config = config.password(MARKER).setting("app.key", MARKER);
    assert_eq!(
        format!("{config:?}"),
        "Config { target: \"app@db:5432/app\", \
         tls: TlsSettings { mode: Prefer, direct: false, own_connector: false, .. }, \
         connect_timeout: Some(10s), target_session_attrs: Any, pool_mode: Detect, \
         reset: WhenChanged, settings: [\"app.key\"], .. }"
    );

    let mut login = Login::new(&config.hosts[0], "app");
    login.set_password(MARKER);
    assert_eq!(format!("{login:?}"), "Login { host: \"db\", port: 5432, user: \"app\", .. }");
}

#[derive(Clone, Debug)]
enum Mutation {
    Truncate,
    RemoveCharacter,
    Insert(&'static str),
}

/// Generates up to two mutations, each with its position in the text.
fn generate_mutations() -> impl Strategy<Value = Vec<(Index, Mutation)>> {
    let mutation = (0..4, select(SPECIAL_TOKENS)).prop_map(|(kind, token)| match kind {
        0 => Mutation::Truncate,
        1 => Mutation::RemoveCharacter,
        _ => Mutation::Insert(token),
    });
    vec((any::<Index>(), mutation), ..3)
}

fn apply_mutations(text: &str, mutations: &[(Index, Mutation)]) -> String {
    let mut chars: Vec<char> = text.chars().collect();
    for (position, mutation) in mutations {
        let index = position.index(chars.len() + 1);
        match mutation {
            Mutation::Truncate => chars.truncate(index),
            Mutation::RemoveCharacter => drop(chars.drain(index..chars.len().min(index + 1))),
            Mutation::Insert(token) => drop(chars.splice(index..index, token.chars())),
        }
    }
    chars.into_iter().collect()
}

fn build_proptest_config() -> ProptestConfig {
    ProptestConfig {
        cases: 20_000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

#[test]
fn mutated_connection_string_never_panics() {
    let (environment, cases) = (TestEnvironment::new(), corpus::load_cases());
    let input = select(cases.into_iter().map(|(input, _)| input).collect::<Vec<_>>());
    let suffix = prop::option::weighted(0.25, input.clone());
    let texts = (input, generate_mutations(), suffix, generate_mutations()).prop_map(
        |(input, first_mutations, suffix, second_mutations)| {
            let text = apply_mutations(&input, &first_mutations) + &suffix.unwrap_or_default();
            apply_mutations(&text, &second_mutations)
        },
    );
    proptest!(build_proptest_config(), |(text in texts)| {
        format_all_output(&environment, &text);
    });
}

#[test]
fn unescaped_password_is_never_printed() {
    let (environment, cases) = (TestEnvironment::new(), corpus::load_cases());
    let templates: Vec<(&str, &str)> =
        cases.iter().filter_map(|(input, _)| input.split_once("hunter2")).collect();
    let token = (any::<bool>(), select(SPECIAL_TOKENS))
        .prop_map(|(is_marker, token)| if is_marker { MARKER } else { token });
    let texts = (any::<Index>(), vec(token, 1..8), generate_mutations()).prop_map(
        |(template, password, mutations)| {
            let (prefix, suffix) = template.get(&templates);
            // Keep the delimiter after the password; without it, no parser could find the end.
            let (delimiter, suffix) = suffix.split_at(suffix.len().min(1));
            let suffix = apply_mutations(suffix, &mutations);
            format!("{prefix}{}{delimiter}{suffix}", password.concat())
        },
    );
    proptest!(build_proptest_config(), |(text in texts)| {
        assert_hidden(&environment, &text);
    });
}
