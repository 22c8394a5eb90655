//! Runs a lease on a new `postgres::Client`, which defines the expected results.

use std::io::BufRead;

use millpond::postgres::binary_copy::BinaryCopyInWriter;
use millpond::postgres::{Client, Error};
use test_support::TestDb;

use super::observation::Observation;
use super::sequence::{Call, Lease, LeaseKind, Step, Transaction};
use crate::dynamic_values::{bind_parameters, format_rows};
use crate::endpoint::Endpoint;

/// Skips each call that is `Rejected` in `actual`, the observations of the other implementation.
pub fn run_lease(
    server: &TestDb,
    endpoint: Endpoint,
    lease: &Lease,
    actual: &[Observation],
) -> Vec<Observation> {
    let mut observations = Vec::new();
    let mut run_session = |run: &dyn Fn(&mut Runner)| {
        let client = server.connect_admin();
        let mut runner = Runner { client, depth: 0, actual, observations: &mut observations };
        run(&mut runner);
        // A backend exits asynchronously, so the next lease could still see its locks.
        runner.client.batch_execute("DISCARD ALL").unwrap();
    };
    match &lease.kind {
        LeaseKind::Db(call) => run_session(&|runner| runner.observe_call(call)),
        LeaseKind::Conn(steps) => {
            let steps_per_session = if endpoint == Endpoint::PgBouncer { 1 } else { steps.len() };
            for steps in steps.chunks(steps_per_session) {
                run_session(&|runner| runner.run_steps(steps));
            }
        }
        LeaseKind::Tx(transaction) => run_session(&|runner| runner.run_transaction(transaction)),
    }
    observations
}

struct Runner<'a> {
    client: Client,
    /// The number of open transactions and savepoints.
    depth: usize,
    actual: &'a [Observation],
    observations: &'a mut Vec<Observation>,
}

impl Runner<'_> {
    fn run_steps(&mut self, steps: &[Step]) {
        for step in steps {
            match step {
                Step::Call(call) => self.observe_call(call),
                Step::ClientQuery(sql, values) => self.observe_call(&Call::Query(sql, *values)),
                Step::Transaction(transaction) => self.run_transaction(transaction),
            }
        }
    }

    fn run_transaction(&mut self, transaction: &Transaction) {
        let result = self.run_in_transaction(|runner| {
            if let Some((name, value)) = transaction.local_setting {
                runner.client.execute("SELECT set_config($1, $2, true)", &[&name, &value])?;
            }
            runner.run_steps(&transaction.steps);
            Ok((String::new(), transaction.commits))
        });
        self.observations.push(result.into());
    }

    fn observe_call(&mut self, call: &Call) {
        self.client.clear_type_cache();
        let observation = match self.actual.get(self.observations.len()) {
            Some(Observation::Rejected) => Observation::Rejected,
            _ => self.run_atomically(call).into(),
        };
        self.observations.push(observation);
    }

    /// Adds the transaction or savepoint that a bulk call, or a failing stream, implies.
    fn run_atomically(&mut self, call: &Call) -> Result<String, Error> {
        let commits = match call {
            Call::Pipeline(_) | Call::ExecuteMany(..) | Call::CopyRows(..) | Call::CopyOut(_) => {
                true
            }
            Call::FailStream(_) => false,
            _ => return run_call(&mut self.client, call),
        };
        self.run_in_transaction(|runner| Ok((run_call(&mut runner.client, call)?, commits)))
    }

    /// Runs `work` in a transaction or savepoint. `work` returns its result and whether to commit.
    fn run_in_transaction(
        &mut self,
        work: impl FnOnce(&mut Self) -> Result<(String, bool), Error>,
    ) -> Result<String, Error> {
        // In a failed transaction, `SELECT` gives the error that a plain COMMIT omits.
        let [begin, commit, rollback] = match self.depth {
            0 => ["BEGIN", "SELECT; COMMIT", "ROLLBACK"],
            _ => ["SAVEPOINT nested", "RELEASE nested", "ROLLBACK TO nested; RELEASE nested"],
        };
        self.client.batch_execute(begin)?;
        self.depth += 1;
        let result = work(self).and_then(|(text, commits)| {
            self.client.batch_execute(if commits { commit } else { rollback }).map(|()| text)
        });
        self.depth -= 1;
        result.inspect_err(|_| self.client.batch_execute(rollback).unwrap())
    }
}

fn run_call(client: &mut Client, call: &Call) -> Result<String, Error> {
    Ok(match call {
        Call::Query(sql, parameters) => {
            format_rows(&client.query(*sql, &bind_parameters(sql, parameters))?)
        }
        Call::Execute(sql, parameters) => {
            client.execute(*sql, &bind_parameters(sql, parameters))?.to_string()
        }
        Call::Script(script) => client.batch_execute(script).map(|()| String::new())?,
        Call::Pipeline(statements) => statements
            .iter()
            .map(|(sql, parameters)| Ok(run_call(client, &Call::Query(sql, *parameters))? + "\n"))
            .collect::<Result<_, Error>>()?,
        Call::ExecuteMany(sql, rows) => {
            let counts = rows.iter().map(|row| client.execute(*sql, &bind_parameters(sql, row)));
            counts.sum::<Result<u64, _>>()?.to_string()
        }
        Call::CopyRows(table, columns, rows) => {
            let columns = columns.join(", ");
            let select = client.prepare(&format!("SELECT {columns} FROM {table}"))?;
            let types: Vec<_> = select.columns().iter().map(|each| each.type_().clone()).collect();
            let sink = client.copy_in(&format!("COPY {table} ({columns}) FROM STDIN BINARY"))?;
            let mut writer = BinaryCopyInWriter::new(sink, &types);
            rows.iter().try_for_each(|row| writer.write_raw(row))?;
            writer.finish()?.to_string()
        }
        Call::CopyOut(sql) => {
            client.copy_out(*sql)?.lines().map(|line| line.unwrap() + "\n").collect()
        }
        Call::BreakStream(sql) | Call::FailStream(sql) => {
            format_rows(&client.query(*sql, &[])?[..1])
        }
    })
}
