//! Extracts the identifiers that could name a relation, function or type.

use super::lexer::{StringSyntax, Token, tokenize};

/// Common reserved words, which cannot name an object unless they are quoted or follow a dot.
const RESERVED_WORDS: &[&str] = &[
    "all",
    "and",
    "any",
    "as",
    "asc",
    "case",
    "cast",
    "desc",
    "distinct",
    "else",
    "end",
    "false",
    "from",
    "group",
    "having",
    "in",
    "into",
    "limit",
    "not",
    "null",
    "offset",
    "on",
    "or",
    "order",
    "returning",
    "select",
    "then",
    "true",
    "union",
    "using",
    "when",
    "where",
    "with",
];

/// An identifier as the catalog stores it. An empty `schema` stands for the search path.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct QualifiedName {
    pub(crate) schema: String,
    pub(crate) name: String,
}

/// Returns the distinct names in `sql`. `a.b` yields `a`, `b` and `a.b`, because it can be a
/// column of `a`, the function call `b(a)`, or an object in the schema `a`.
pub(crate) fn find_names(sql: &str, syntax: StringSyntax) -> Vec<QualifiedName> {
    let mut names = std::collections::BTreeSet::new();
    let (mut previous_name, mut follows_dot) = (String::new(), false);
    for (token, _) in tokenize(sql, syntax) {
        let name = match token {
            Token::Word(word) if word.as_bytes()[0].is_ascii_digit() => None,
            Token::Word(_) if !follows_dot && token.is_any(RESERVED_WORDS) => None,
            Token::Word(word) => Some(word.to_ascii_lowercase()),
            Token::QuotedName(name) => Some(name.replace("\"\"", "\"")),
            _ => None,
        };
        if let Some(name) = name.filter(|name| !name.is_empty()) {
            let schema = std::mem::replace(&mut previous_name, name.clone());
            if follows_dot {
                names.insert(QualifiedName { schema, name: name.clone() });
            }
            names.insert(QualifiedName { schema: String::new(), name });
        }
        follows_dot = token == Token::Symbol(b'.');
    }
    names.into_iter().collect()
}

/// Splits the value of a list setting such as `search_path` as the server does. Returns `None` if
/// the syntax is invalid.
pub(crate) fn split_identifier_list(list: &str) -> Option<Vec<String>> {
    let mut names = Vec::new();
    let mut rest = list.trim_ascii();
    while !rest.is_empty() {
        let length = if rest.starts_with('"') {
            let (Token::QuotedName(name), range) = tokenize(rest, StringSyntax::Standard).next()?
            else {
                return None;
            };
            names.push(name.replace("\"\"", "\""));
            range.end
        } else {
            let name = rest.split(|c: char| c == ',' || c.is_ascii_whitespace()).next()?;
            names.push(Some(name.to_ascii_lowercase()).filter(|name| !name.is_empty())?);
            name.len()
        };
        rest = rest[length..].trim_ascii_start();
        if !rest.is_empty() {
            rest =
                Some(rest.strip_prefix(',')?.trim_ascii_start()).filter(|rest| !rest.is_empty())?;
        }
    }
    Some(names)
}
