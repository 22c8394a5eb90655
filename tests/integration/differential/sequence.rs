//! The model of a lease, and the seeded generator of sequences.

use std::iter::repeat_with;

use fastrand::Rng;

use super::statements::{
    BULK_WRITES, COPY_OUT, COPY_TARGETS, FOLLOW_UPS, LOCAL_SETTINGS, STREAMS, TOPICS, Topic,
};
use crate::dynamic_values::Parameter;

pub const POOL_SIZE: usize = 3;
const LEASE_COUNT: usize = 80;

pub type Parameters = [Parameter; 2];

#[derive(Debug)]
pub struct Lease {
    /// The number of connections that other callers hold meanwhile, which selects the connection.
    pub held_connection_count: usize,
    pub kind: LeaseKind,
}

#[derive(Debug)]
pub enum LeaseKind {
    Db(Call),
    Conn(Vec<Step>),
    Tx(Transaction),
}

/// A transaction, or a savepoint if it is a step of another one.
#[derive(Debug)]
pub struct Transaction {
    pub local_setting: Option<(&'static str, &'static str)>,
    pub steps: Vec<Step>,
    pub commits: bool,
}

#[derive(Debug)]
pub enum Step {
    Call(Call),
    /// A query through `client()`.
    ClientQuery(&'static str, Parameters),
    Transaction(Transaction),
}

#[derive(Debug)]
pub enum Call {
    Query(&'static str, Parameters),
    Execute(&'static str, Parameters),
    Script(String),
    Pipeline(Vec<(&'static str, Parameters)>),
    ExecuteMany(&'static str, Vec<Parameters>),
    CopyRows(&'static str, [&'static str; 2], Vec<Parameters>),
    CopyOut(&'static str),
    /// A stream whose callback breaks at the first row.
    BreakStream(&'static str),
    /// A stream, outside a transaction, whose callback returns `Err` at the first row.
    FailStream(&'static str),
}

impl Call {
    /// Whether the SQL text shows that the call creates session state, or, with `includes_local`,
    /// changes a setting for its transaction.
    pub fn has_session_statement(&self, includes_local: bool) -> bool {
        let sql: &str = match self {
            Call::Query(sql, _) | Call::Execute(sql, _) => sql,
            Call::Script(script) => script,
            _ => return false,
        };
        let mut statements = TOPICS.iter().flat_map(|topic| topic.session);
        statements.any(|statement| sql.contains(statement))
            || (includes_local && sql.contains("SET LOCAL"))
    }
}

/// Generates a sequence about two topics, so that each SQL text recurs often.
pub fn generate_sequence(seed: u64) -> Vec<Lease> {
    let mut rng = Rng::with_seed(seed);
    // Consecutive seeds cover every topic.
    let topics =
        [seed as usize % TOPICS.len(), rng.usize(..TOPICS.len())].map(|each| &TOPICS[each]);
    let mut generator = Generator { rng, topics, follow_up: None };
    repeat_with(|| generator.generate_lease()).take(LEASE_COUNT).collect()
}

struct Generator {
    rng: Rng,
    topics: [&'static Topic; 2],
    follow_up: Option<&'static str>,
}

impl Generator {
    fn generate_lease(&mut self) -> Lease {
        let kind = match self.rng.u8(..5) {
            0 | 1 => LeaseKind::Db(self.generate_call(0)),
            2 => LeaseKind::Conn(self.generate_list(5, |this| this.generate_step(0))),
            _ => LeaseKind::Tx(self.generate_transaction(0)),
        };
        Lease { held_connection_count: self.rng.usize(..POOL_SIZE), kind }
    }

    /// `depth` is the number of enclosing transactions and savepoints.
    fn generate_transaction(&mut self, depth: usize) -> Transaction {
        Transaction {
            local_setting: (depth == 0 && self.rng.u8(..3) == 0)
                .then(|| self.choose_from(LOCAL_SETTINGS)),
            steps: self.generate_list(4, |this| this.generate_step(depth + 1)),
            commits: self.rng.u8(..4) != 0,
        }
    }

    fn generate_step(&mut self, depth: usize) -> Step {
        match self.rng.u8(..10) {
            0 | 1 if depth < 3 => Step::Transaction(self.generate_transaction(depth)),
            2 => Step::ClientQuery(self.choose_data_statement(), self.generate_parameters()),
            _ => Step::Call(self.generate_call(depth)),
        }
    }

    fn generate_call(&mut self, depth: usize) -> Call {
        match self.rng.u8(..32) {
            0 | 1 => Call::Pipeline(self.generate_list(3, |this| {
                (this.choose_data_statement(), this.generate_parameters())
            })),
            2 => Call::ExecuteMany(
                self.choose_from(BULK_WRITES),
                self.generate_list(3, Self::generate_parameters),
            ),
            3 => {
                let (table, columns) = self.choose_from(COPY_TARGETS);
                Call::CopyRows(table, columns, self.generate_list(3, Self::generate_parameters))
            }
            4 => Call::CopyOut(COPY_OUT),
            5 => Call::BreakStream(self.choose_from(STREAMS)),
            6 if depth == 0 => Call::FailStream(self.choose_from(STREAMS)),
            7..10 => {
                let script = self.generate_list(3, Self::choose_statement).join("; ");
                Call::Script(
                    script
                        .replace("$1", "'1'")
                        .replace("$2", "NULL")
                        .replace("'1'::mood", "'happy'::mood"),
                )
            }
            10..14 => Call::Execute(self.choose_statement(), self.generate_parameters()),
            _ => Call::Query(self.choose_statement(), self.generate_parameters()),
        }
    }

    fn choose_statement(&mut self) -> &'static str {
        if let Some(statement) = self.follow_up.take() {
            return statement;
        }
        let topic = self.choose_from(&self.topics.clone());
        let statement = if self.rng.bool() {
            self.choose_from(topic.data)
        } else {
            self.choose_from(&[topic.changes, topic.session].concat())
        };
        let pair = FOLLOW_UPS.iter().find(|(first, _)| statement.starts_with(first));
        self.follow_up = pair.and_then(|(_, second)| {
            topic.changes.iter().copied().find(|candidate| candidate.starts_with(second))
        });
        statement
    }

    fn choose_data_statement(&mut self) -> &'static str {
        let topic = self.choose_from(&self.topics.clone());
        self.choose_from(topic.data)
    }

    fn generate_parameters(&mut self) -> Parameters {
        [(); 2].map(|()| Parameter(self.rng.u8(..12)))
    }

    fn generate_list<T>(
        &mut self,
        max_length: usize,
        mut generate: impl FnMut(&mut Self) -> T,
    ) -> Vec<T> {
        (0..self.rng.usize(1..=max_length)).map(|_| generate(self)).collect()
    }

    fn choose_from<T: Copy>(&mut self, values: &[T]) -> T {
        values[self.rng.usize(..values.len())]
    }
}
