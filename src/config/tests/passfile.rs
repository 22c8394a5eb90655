//! Tests of the password file.

use super::{TestEnvironment, encode_variants, get_password};

fn find_password(file: impl AsRef<[u8]>, text: &str) -> Option<String> {
    let environment = TestEnvironment::new();
    environment.write(".pgpass", file);
    get_password(&environment.config(text))
}

#[test]
fn first_line_matching_all_four_fields_is_used() {
    let file = "#db:5432:shop:app:comment\n\
                db:5432:shop:app\n\
                db2:5432:shop:app:host\n\
                db:5433:shop:app:port\n\
                db:5432:app:app:named after the user\n\
                db:*:*:app:wildcards\n\
                db:5432:shop:app:too late\n";
    for (text, expected) in [
        ("postgres://app@db2/shop", Some("host")),
        ("postgres://app@db:5433/shop", Some("port")),
        ("postgres://app@db", Some("named after the user")),
        ("postgres://app@db/shop", Some("wildcards")),
        ("postgres://ap@db/shop", None),
        ("postgres://app@d/shop", None),
    ] {
        assert_eq!(find_password(file, text).as_deref(), expected, "{text}");
    }
}

#[test]
fn backslash_escapes_next_character() {
    for (line, expected) in [
        (r"\:\:1:*:*:*:a\:b\\c", Some(r"a:b\c")),
        (r"::1:*:*:*:ends:here", Some("ends")),
        (r"*:*:*:*:kept\  ", Some("kept ")),
        (r"*:*:*:*:even\\ ", Some(r"even\")),
        ("*:*:*:*:last\\\r\n", Some(r"last\")),
        (r"\*:*:*:*:a star is no wildcard once escaped", None),
        (r"*:*:*:*:", None),
    ] {
        assert_eq!(find_password(line, "host=::1").as_deref(), expected, "{line}");
    }
}

#[test]
fn socket_matches_its_directory_and_default_socket_matches_localhost() {
    let file = "/srv/pg:*:*:*:directory\nlocalhost:*:*:*:local\n";
    assert_eq!(find_password(file, "host=/srv/pg").unwrap(), "directory");
    assert_eq!(find_password(file, "host=/var/run/postgresql").unwrap(), "local");
    assert_eq!(find_password(file, "").unwrap(), "local");
    assert_eq!(find_password(file, "host=/srv/other"), None);
}

#[test]
fn hostaddr_is_matched_only_without_host_name() {
    let file = "192.0.2.1:*:*:*:address\ndb:*:*:*:name\n";
    assert_eq!(find_password(file, "host=db hostaddr=192.0.2.1").unwrap(), "name");
    assert_eq!(find_password(file, "hostaddr=192.0.2.1").unwrap(), "address");
}

#[test]
fn passfile_applies_only_when_password_is_absent_or_empty() {
    let environment = TestEnvironment::new().with_variable("PGPASSWORD", "variable");
    environment.write(".pgpass", "*:*:*:*:file");
    let config = environment.config("");
    assert_eq!(get_password(&config).unwrap(), "variable");
    assert_eq!(get_password(&environment.config("password=''")).unwrap(), "file");
    assert_eq!(get_password(&config.password("")).unwrap(), "file");
}

#[test]
fn passfile_is_reread_for_each_host_and_user() {
    let environment = TestEnvironment::new().with_variable("PGPASSFILE", "~/secrets");
    environment.write(".pgpass", "*:*:*:*:default file");
    let config = environment.config("host=a,b user=app");
    assert_eq!(get_password(&config), None);

    environment.write("secrets", b"a:*:*:app:one\nb:*:*:ops:caf\xe9");
    assert_eq!(get_password(&config).unwrap(), "one");
    let latin1 = config.password_for(&config.hosts[1], "ops");
    assert_eq!(latin1.unwrap(), b"caf\xe9");

    environment.write("secrets", "a:*:*:app:two");
    assert_eq!(get_password(&config).unwrap(), "two");
}

#[test]
fn passfile_with_group_or_other_access_is_skipped() {
    let environment = TestEnvironment::new();
    environment.write(".pgpass", "*:*:*:*:secret");
    for (mode, expected) in [(0o640, None), (0o604, None), (0o400, Some("secret"))] {
        environment.chmod(".pgpass", mode);
        assert_eq!(get_password(&environment.config("")).as_deref(), expected);
    }
}

#[test]
fn lone_carriage_return_ends_line() {
    let file = "# mine\rdb:*:*:*:secret\rother:*:*:*:wrong\r";
    assert_eq!(find_password(file, "host=db").unwrap(), "secret");
}

#[test]
fn passfile_parses_with_any_encoding_and_line_ending() {
    for file in encode_variants("db:5432:shop:app:grüße\n") {
        assert_eq!(find_password(file, "postgres://app@db/shop").unwrap(), "grüße");
    }
}
