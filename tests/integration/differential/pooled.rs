//! Runs a lease on a `Db`.

use std::ops::ControlFlow;

use millpond::postgres::{Client, Row};
use millpond::{Conn, Db, Error, ErrorKind, Executor, Result, Tx, TxOptions};

use super::observation::Observation;
use super::sequence::{Call, Lease, LeaseKind, Step, Transaction};
use crate::dynamic_values::{bind_parameters, format_rows};
use crate::endpoint::Endpoint;

pub fn run_lease(db: &Db, endpoint: Endpoint, lease: &Lease) -> Vec<Observation> {
    let _held: Vec<_> = (0..lease.held_connection_count).map(|_| db.conn().unwrap()).collect();
    let is_db_call = matches!(lease.kind, LeaseKind::Db(_));
    let mut runner = Runner { endpoint, is_db_call, observations: Vec::new() };
    match &lease.kind {
        LeaseKind::Db(call) => runner.observe_call(&mut db.clone(), call),
        LeaseKind::Conn(steps) => runner.run_steps(&mut db.conn().unwrap(), steps),
        LeaseKind::Tx(transaction) => {
            runner.run_transaction(db.begin_with(build_options(transaction)), transaction);
        }
    }
    runner.observations
}

/// The methods that `Conn` and `Tx` have in addition to those of `Executor`.
trait LeaseOwner: Executor {
    fn get_client(&mut self) -> &mut Client;
    fn begin_transaction(&mut self, transaction: &Transaction) -> Result<Tx<'_>>;
}

impl LeaseOwner for Conn {
    fn get_client(&mut self) -> &mut Client {
        self.client()
    }

    fn begin_transaction(&mut self, transaction: &Transaction) -> Result<Tx<'_>> {
        self.begin_with(build_options(transaction))
    }
}

impl LeaseOwner for Tx<'_> {
    fn get_client(&mut self) -> &mut Client {
        self.client()
    }

    fn begin_transaction(&mut self, _: &Transaction) -> Result<Tx<'_>> {
        self.begin()
    }
}

fn build_options(transaction: &Transaction) -> TxOptions {
    let settings = transaction.local_setting.into_iter();
    settings.fold(TxOptions::new(), |options, (name, value)| options.set_local(name, value))
}

struct Runner {
    endpoint: Endpoint,
    is_db_call: bool,
    observations: Vec<Observation>,
}

impl Runner {
    fn run_steps(&mut self, owner: &mut impl LeaseOwner, steps: &[Step]) {
        for step in steps {
            match step {
                Step::Call(call) => self.observe_call(owner, call),
                Step::ClientQuery(sql, parameters) => {
                    let rows = owner.get_client().query(*sql, &bind_parameters(sql, parameters));
                    self.observations.push(rows.map(|rows| format_rows(&rows)).into());
                }
                Step::Transaction(transaction) => {
                    self.run_transaction(owner.begin_transaction(transaction), transaction);
                }
            }
        }
    }

    fn run_transaction(&mut self, tx: Result<Tx<'_>>, transaction: &Transaction) {
        let result = tx.and_then(|mut tx| {
            self.run_steps(&mut tx, &transaction.steps);
            if transaction.commits { tx.commit() } else { tx.rollback() }
        });
        self.observations.push(result.map(|()| String::new()).into());
    }

    fn observe_call(&mut self, executor: &mut impl Executor, call: &Call) {
        let may_reject = (self.is_db_call || self.endpoint == Endpoint::PgBouncer)
            && call.has_session_statement(self.is_db_call);
        self.observations.push(match run_call(executor, call) {
            Err(error) if may_reject && error.kind() == ErrorKind::Usage => Observation::Rejected,
            result => result.into(),
        });
    }
}

/// The reason why the callback of `for_each_row` or the call itself failed.
enum StreamError {
    Callback(Row),
    Call(Error),
}

impl From<Error> for StreamError {
    fn from(error: Error) -> StreamError {
        StreamError::Call(error)
    }
}

fn run_call(executor: &mut impl Executor, call: &Call) -> Result<String> {
    Ok(match call {
        Call::Query(sql, parameters) => {
            format_rows(&executor.query(sql, &bind_parameters(sql, parameters))?)
        }
        Call::Execute(sql, parameters) => {
            executor.execute(sql, &bind_parameters(sql, parameters))?.to_string()
        }
        Call::Script(script) => executor.batch_execute(script).map(|()| String::new())?,
        Call::Pipeline(statements) => {
            let bound: Vec<_> = statements
                .iter()
                .map(|(sql, values)| (*sql, bind_parameters(sql, values)))
                .collect();
            let borrowed: Vec<_> = bound.iter().map(|(sql, values)| (*sql, &values[..])).collect();
            let outcomes = executor.pipeline(&borrowed)?;
            outcomes.iter().map(|outcome| format_rows(&outcome.rows) + "\n").collect()
        }
        Call::ExecuteMany(sql, rows) => executor.execute_many(sql, rows)?.to_string(),
        Call::CopyRows(table, columns, rows) => {
            executor.copy_rows(*table, columns, rows)?.to_string()
        }
        Call::CopyOut(sql) => {
            let mut output = Vec::new();
            executor.copy_out(sql, &mut output)?;
            String::from_utf8(output).unwrap()
        }
        Call::BreakStream(sql) => {
            format_rows(executor.for_each_row_while(sql, &[], ControlFlow::Break)?.as_slice())
        }
        Call::FailStream(sql) => {
            match executor.for_each_row(sql, &[], |row| Err(StreamError::Callback(row))) {
                Ok(()) => String::new(),
                Err(StreamError::Callback(row)) => format_rows(&[row]),
                Err(StreamError::Call(error)) => return Err(error),
            }
        }
    })
}
