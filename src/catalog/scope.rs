//! What the catalog says about the names that statements use under one search path and role.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Safety;
use super::query::{self, Fact, Subjects};
use crate::protocol::SchemaVersion;
use crate::protocol::message::Message;
use crate::sql::{self, QualifiedName, StatementInfo, StatementKind, StringSyntax};

/// The longest time for which facts are used without a check. It keeps the guarantee that another
/// session's schema change applies within 1 s.
pub(crate) const MAX_AGE: Duration = Duration::from_millis(950);

/// The age at which one caller checks early, so that the others and open transactions need not.
const REFRESH_AGE: Duration = Duration::from_millis(500);

/// Bounds the cost of a check. A scope with more names is replaced.
const MAX_NAME_COUNT: usize = 4096;

/// The operators that SQL can call without spelling them, as in JOIN USING, BETWEEN and LIKE.
const IMPLICIT_OPERATORS: &[&str] =
    &["=", "<>", "<", "<=", ">", ">=", "~~", "~~*", "!~~", "!~~*", "~", "!~"];

/// Whether a scope's facts can be used now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Freshness {
    Fresh,
    /// Usable, but a caller that can send the check should.
    RefreshDue,
    /// Usable only inside a transaction, which cannot send the check.
    Suspected,
    /// Usable only behind a check.
    Expired,
    Invalid,
}

/// The schemas in which a scope looks for unqualified names.
#[derive(Clone, Debug)]
pub(crate) struct SearchSchemas {
    pub(crate) names: Vec<String>,
    /// Whether to add the search path of the session that runs the query.
    pub(crate) includes_session_path: bool,
}

/// The facts behind a set of statement descriptions. A schema change replaces the whole scope.
pub(crate) struct Scope {
    pub(crate) id: u64,
    pub(crate) created_at: Instant,
    /// The parameters `$4` and `$5` of the catalog query.
    schema_params: [String; 2],
    confirmed_count: u64,
    state: Mutex<ScopeState>,
}

struct ScopeState {
    names: HashMap<QualifiedName, NameFacts>,
    type_oids: HashSet<u32>,
    /// The sum of the hashes of all facts about `names` and `type_oids`.
    fingerprint: i128,
    /// When the last successful check was sent.
    checked_at: Instant,
    refresh_claimed_at: Instant,
    suspected_count: u64,
    is_invalid: bool,
}

#[derive(Default)]
struct NameFacts {
    safety: Safety,
    /// Whether a write to a relation of this name can run user code.
    has_triggers: bool,
    /// The SQL that using the name runs: of views, policies and domains.
    definitions: Vec<Box<str>>,
}

/// A schema check that is about to be sent.
pub(crate) struct SchemaCheck {
    pub(crate) params: Vec<String>,
    started_at: Instant,
    suspected_count: u64,
}

impl Scope {
    pub(crate) fn new(schemas: &SearchSchemas, version: &SchemaVersion, now: Instant) -> Scope {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let state = ScopeState {
            names: HashMap::new(),
            type_oids: HashSet::new(),
            fingerprint: 0,
            checked_at: now,
            refresh_claimed_at: now,
            suspected_count: version.suspected_count(),
            is_invalid: false,
        };
        Scope {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            created_at: now,
            schema_params: [
                query::format_array(schemas.names.iter()),
                schemas.includes_session_path.to_string(),
            ],
            confirmed_count: version.confirmed_count(),
            state: Mutex::new(state),
        }
    }

    #[inline]
    pub(crate) fn freshness(&self, version: &SchemaVersion, now: Instant) -> Freshness {
        let state = self.state.lock();
        let age = now.saturating_duration_since(state.checked_at);
        if state.is_invalid || self.confirmed_count != version.confirmed_count() {
            Freshness::Invalid
        } else if age >= MAX_AGE {
            Freshness::Expired
        } else if state.suspected_count != version.suspected_count() {
            Freshness::Suspected
        } else if age >= REFRESH_AGE && state.refresh_claimed_at <= state.checked_at {
            Freshness::RefreshDue
        } else {
            Freshness::Fresh
        }
    }

    pub(crate) fn invalidate(&self) {
        self.state.lock().is_invalid = true;
    }

    pub(crate) fn start_check(&self, version: &SchemaVersion, now: Instant) -> SchemaCheck {
        let mut state = self.state.lock();
        state.refresh_claimed_at = now;
        let subjects = query::build_subject_params(state.names.keys(), state.type_oids.iter());
        let params =
            [&subjects[..], &self.schema_params, &[state.fingerprint.to_string()]].concat();
        SchemaCheck { params, started_at: now, suspected_count: version.suspected_count() }
    }

    pub(crate) fn record_passed_check(&self, check: &SchemaCheck) {
        let mut state = self.state.lock();
        state.checked_at = state.checked_at.max(check.started_at);
        state.suspected_count = state.suspected_count.max(check.suspected_count);
    }

    /// Returns the parameters of the query that looks up `subjects`.
    pub(crate) fn build_lookup_params(&self, subjects: &Subjects) -> Vec<String> {
        let params = query::build_subject_params(subjects.names.iter(), subjects.type_oids.iter());
        [&params[..], &self.schema_params].concat()
    }

    /// Stores the DataRow messages that the lookup of `subjects` returned.
    pub(crate) fn record_facts(&self, subjects: Subjects, rows: &[u8]) {
        let mut names: Vec<(i128, NameFacts)> = Vec::new();
        names.resize_with(subjects.names.len(), Default::default);
        let mut type_hashes = vec![0_i128; subjects.type_oids.len()];
        for fact in Message::iter(rows).filter_map(Fact::parse) {
            let index = fact.index.unsigned_abs().wrapping_sub(1);
            if fact.index < 0 {
                type_hashes
                    .get_mut(index)
                    .into_iter()
                    .for_each(|hash| *hash += i128::from(fact.hash));
            } else if let Some((hash, facts)) = names.get_mut(index) {
                *hash += i128::from(fact.hash);
                facts.safety = facts.safety.max(fact.safety);
                facts.has_triggers |= fact.has_triggers;
                facts
                    .definitions
                    .extend((!fact.definition.is_empty()).then(|| fact.definition.into()));
            }
        }
        // If another connection stored a subject first, its facts stay. A change between the two
        // lookups fails the next check.
        let state = &mut *self.state.lock();
        for (name, (hash, facts)) in subjects.names.into_iter().zip(names) {
            state.names.entry(name).or_insert_with(|| {
                state.fingerprint += hash;
                facts
            });
        }
        for (oid, hash) in subjects.type_oids.into_iter().zip(type_hashes) {
            state.fingerprint += if state.type_oids.insert(oid) { hash } else { 0 };
        }
        state.is_invalid |= state.names.len() + state.type_oids.len() > MAX_NAME_COUNT;
    }

    /// The number of types whose facts are known. It only grows.
    pub(crate) fn type_count(&self) -> usize {
        self.state.lock().type_oids.len()
    }

    /// Adds the custom types among `oids` that have no facts yet to `unknown`.
    pub(crate) fn find_unknown_types(
        &self,
        oids: impl Iterator<Item = u32>,
        unknown: &mut Subjects,
    ) {
        let state = self.state.lock();
        for oid in oids.filter(|&oid| postgres::types::Type::from_oid(oid).is_none()) {
            if !state.type_oids.contains(&oid) && !unknown.type_oids.contains(&oid) {
                unknown.type_oids.push(oid);
            }
        }
    }

    /// Returns what `sql` can do, following views, policies and domains to their definitions.
    /// Names without facts are added to `unknown`; the result is then [`Safety::UserCode`].
    pub(crate) fn assess_statement(
        &self,
        sql: &str,
        info: &StatementInfo,
        syntax: StringSyntax,
        unknown: &mut Subjects,
    ) -> Safety {
        let mut names = sql::find_names(sql, syntax);
        let state = self.state.lock();
        let operators = state.names.get(&QualifiedName::default());
        let mut safety = assess_text(sql, info, operators);
        names.push(QualifiedName::default());
        let mut visited = HashSet::new();
        while let Some(name) = names.pop() {
            if !visited.insert(name.clone()) {
                continue;
            }
            let Some(facts) = state.names.get(&name) else {
                unknown.names.push(name);
                safety = Safety::UserCode;
                continue;
            };
            let fires_triggers = info.writes && facts.has_triggers;
            safety = safety.max(if fires_triggers { Safety::UserCode } else { facts.safety });
            for definition in facts.definitions.iter().filter(|_| !name.name.is_empty()) {
                let info = StatementInfo::parse(definition, syntax);
                safety = safety.max(assess_text(definition, &info, operators));
                names.extend(sql::find_names(definition, syntax));
            }
        }
        unknown.names.sort_unstable();
        unknown.names.dedup();
        safety
    }
}

/// The part of the assessment that does not depend on identifiers.
fn assess_text(sql: &str, info: &StatementInfo, operators: Option<&NameFacts>) -> Safety {
    let calls_operator = |name: &str| IMPLICIT_OPERATORS.contains(&name) || sql.contains(name);
    let calls_user_operator =
        operators.is_none_or(|facts| facts.definitions.iter().any(|name| calls_operator(name)));
    if info.kind != StatementKind::Plannable || info.has_opaque_name || calls_user_operator {
        Safety::UserCode
    } else if info.writes {
        Safety::BuiltIn
    } else {
        Safety::Verified
    }
}
