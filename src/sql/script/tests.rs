use std::io::{self, Read};

use bytes::BytesMut;
use fastrand::Rng;

use super::{ScriptReader, ScriptStatement};
use crate::context::CallContext;
use crate::error::Result;
use crate::sql::{StatementInfo, StringSyntax, split_statements};

const SYNTAXES: [StringSyntax; 2] = [StringSyntax::Standard, StringSyntax::BackslashEscapes];

/// Returns at most `max_length` bytes from each read, and sometimes `Interrupted`.
struct FragmentingReader<'a> {
    bytes: &'a [u8],
    max_length: usize,
    rng: Rng,
}

impl Read for FragmentingReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.rng.usize(..=self.max_length).min(buffer.len()) {
            0 => Err(io::ErrorKind::Interrupted.into()),
            length => self.bytes.read(&mut buffer[..length]),
        }
    }
}

#[derive(Debug, Default, PartialEq)]
struct Parsed {
    /// Each statement with its COPY data.
    statements: Vec<(ScriptStatement, Vec<u8>)>,
    error: Option<String>,
}

fn parse_script(bytes: &[u8], syntax: StringSyntax, max_length: usize) -> Parsed {
    let mut source = FragmentingReader { bytes, max_length, rng: Rng::with_seed(1) };
    let mut reader = ScriptReader::new(&mut source, CallContext::default());
    let mut statements = Vec::new();
    let mut read_all = || -> Result<()> {
        while let Some(statement) = reader.read_statement(syntax)? {
            let mut data = Vec::new();
            let text = String::from_utf8_lossy(&statement.sql);
            let mut has_more = StatementInfo::parse(&text, syntax).copies_in;
            if has_more {
                reader.start_copy_data()?;
            }
            while has_more {
                let mut chunk = BytesMut::new();
                has_more = reader.read_copy_data(&mut chunk)?;
                data.extend_from_slice(&chunk);
            }
            statements.push((statement, data));
        }
        Ok(())
    };
    let error = read_all().err().map(|error| error.to_string());
    Parsed { statements, error }
}

fn join_fragments(rng: &mut Rng, fragments: &[&str], max_count: usize) -> String {
    (0..rng.usize(..=max_count)).map(|_| *rng.choice(fragments).unwrap()).collect()
}

#[test]
fn generated_script_yields_its_statements_lines_and_copy_data_for_any_read_size() {
    let long_statement = format!("SELECT '{}'", "é;\n".repeat(900));
    let statements = [
        "SELECT 1",
        "SELECT ';', 'it''s;', \"a;\"\"b\"",
        "SELECT E'\\';' -- ;\n '\\';'",
        "DO $é$ BEGIN\n $è$;$$;\n\\echo x\n END $é$",
        "SELECT a$b$, $1 /* ; /* ; */ ; */ + 1",
        "CREATE RULE r AS ON INSERT TO t DO (SELECT 1; SELECT 2)",
        "CREATE FUNCTION f() RETURNS int BEGIN ATOMIC\r\n SELECT CASE WHEN a THEN 1 END; END",
        "COPY t\nFROM stdin",
        &long_statement,
    ];
    let gaps = [" ", "\n", "\r\n", ";", "-- ';é\n", "/* ';\n\\x */", "\\restrict Key1\r\n"];
    let rows = ["a\t\\N\n", "';--\r\n", "\\.x\n", " \\.\n", "\\\\.\n", "\n", "\\.\r\r\n"];
    for seed in 0..1500 {
        let rng = &mut Rng::with_seed(seed);
        let mut script = join_fragments(rng, &["\u{feff}"], 1);
        let mut expected = Parsed::default();
        for _ in 0..rng.usize(..6) {
            script += &join_fragments(rng, &gaps, 4);
            let sql = *rng.choice(&statements).unwrap();
            let line_number = 1 + script.matches('\n').count() as u64;
            script.extend([sql, ";"]);
            let mut data = String::new();
            if sql.starts_with("COPY") {
                data = join_fragments(rng, &rows, 5);
                let line_end = if rng.bool() { "\n" } else { "\r\n" };
                script.extend([" -- data", line_end, &data, "\\.", line_end]);
            }
            let statement = ScriptStatement { sql: sql.into(), line_number };
            expected.statements.push((statement, data.into()));
        }
        for max_length in [1, 7, 1 << 20] {
            let parsed = parse_script(script.as_bytes(), StringSyntax::Standard, max_length);
            assert_eq!(parsed, expected, "seed {seed}: {script:?}");
        }
    }
}

#[test]
fn random_text_splits_as_it_does_in_memory_for_any_read_size() {
    let fragments =
        "'|'|\"|E'|$$|$a$|$|a|é|;|;|;|(|)|--|-|/*|*/|/|\n|\r| |'\\'|1|CREATE |BEGIN ATOMIC |END ";
    let fragments: Vec<&str> = fragments.split('|').collect();
    let mut complete_count = 0;
    for seed in 0..10_000 {
        let script = join_fragments(&mut Rng::with_seed(seed), &fragments, 20);
        let syntax = SYNTAXES[seed as usize % 2];
        let parsed = parse_script(script.as_bytes(), syntax, 1 << 20);
        assert_eq!(parse_script(script.as_bytes(), syntax, 2), parsed, "{script:?}");

        let actual: Vec<&str> =
            parsed.statements.iter().map(|(s, _)| str::from_utf8(&s.sql).unwrap()).collect();
        let expected = split_statements(&script, syntax);
        if parsed.error.is_none() {
            assert_eq!(actual, expected, "{script:?}");
            complete_count += 1;
        } else {
            assert!(actual.len() < expected.len() && expected.starts_with(&actual), "{script:?}");
        }
    }
    assert!(complete_count > 1000, "only {complete_count} scripts were complete");
}

#[test]
fn random_bytes_give_the_same_result_for_any_read_size() {
    let fragments: Vec<&[u8]> =
        b"COPY t FROM stdin;|\\.|\\|\\restrict |\n|\n|\r|;|'|\0|\xff|\xfe|\xc3|\xef\xbb\xbf|k|--"
            .split(|&byte| byte == b'|')
            .collect();
    for seed in 0..10_000 {
        let mut rng = Rng::with_seed(seed);
        let script: Vec<u8> =
            (0..rng.usize(..12)).flat_map(|_| rng.choice(&fragments).unwrap().to_vec()).collect();
        let parse = |max_length| parse_script(&script, StringSyntax::Standard, max_length);
        assert_eq!(parse(1), parse(1 << 20), "{}", script.escape_ascii());
    }
}

/// With quadratic time, each case would scan more than 10 GB.
#[test]
fn long_token_statement_or_line_in_short_reads_is_parsed_in_linear_time() {
    const LENGTH: usize = 1 << 19;
    for (prefix, unit, suffix, statement_count) in [
        ("SELECT '", ";\n", "';", 1),
        ("SELECT $a$", "$;", "$a$;", 1),
        ("VALUES ", "(1),", "(1);", 1),
        ("/*", "\n;", "*/", 0),
        ("--", "x;", "", 0),
        ("", "SELECT 1234567;;", "", LENGTH / 16),
        ("COPY t FROM stdin;\n", "\\.x", "\n\\.", 1),
    ] {
        let script = [prefix, &unit.repeat(LENGTH / unit.len()), suffix].concat();
        let parsed = parse_script(script.as_bytes(), StringSyntax::Standard, 16);
        assert_eq!((parsed.statements.len(), parsed.error), (statement_count, None), "{prefix}");
    }
}
