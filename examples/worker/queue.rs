//! The queue's tables, and the statements that move a job from `queued` to `running` to `done`.

use std::time::Duration;

use millpond::{Db, Executor, Result};
use postgres_protocol::escape::escape_identifier;

/// Serializes the setup between instances that start concurrently.
const SETUP_LOCK_KEY: i64 = 5_118_342;

/// `payments` is the jobs' effect. It has no unique key, so a repeated effect would be visible.
const CREATE_TABLES: &str = "
    CREATE TABLE jobs (
        id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
        cents bigint NOT NULL,
        state text NOT NULL DEFAULT 'queued' CHECK (state IN ('queued', 'running', 'done')),
        attempt int NOT NULL DEFAULT 0,
        claimed_at timestamptz);
    CREATE INDEX ON jobs (state, id) WHERE state <> 'done';
    CREATE TABLE payments (job_id bigint NOT NULL REFERENCES jobs, cents bigint NOT NULL);
    CREATE FUNCTION announce_job() RETURNS trigger LANGUAGE plpgsql
        AS $$ BEGIN PERFORM pg_notify(TG_TABLE_SCHEMA, ''); RETURN NULL; END $$;
    CREATE TRIGGER announce_job AFTER INSERT OR UPDATE OF state ON jobs
        FOR EACH ROW WHEN (NEW.state = 'queued') EXECUTE FUNCTION announce_job()";

/// One attempt at a job.
pub struct Job {
    id: i64,
    attempt: i32,
}

pub struct Queue {
    pub db: Db,
    /// The channel on which queued jobs are announced. It has the name of the schema.
    pub channel: String,
    /// The schema's name, quoted for SQL.
    pub schema: String,
    /// The OID of the `jobs` table, so that each queue elects its own leader.
    pub leader_key: i64,
}

impl Queue {
    /// Creates the schema `name` and its tables if they are missing.
    pub fn set_up(db: Db, name: &str) -> Result<Queue> {
        let schema = escape_identifier(name);
        let leader_key = db.transaction(|tx| {
            tx.execute("SELECT pg_advisory_xact_lock($1)", &[&SETUP_LOCK_KEY])?;
            if tx.query_scalar("SELECT to_regnamespace($1) IS NULL", &[&schema])? {
                tx.batch_execute(&format!("CREATE SCHEMA {schema}"))?;
            }
            tx.batch_execute(&format!("SET LOCAL search_path = {schema}"))?;
            if tx.query_scalar("SELECT to_regclass('jobs') IS NULL", &[])? {
                tx.batch_execute(CREATE_TABLES)?;
            }
            tx.query_scalar("SELECT to_regclass('jobs')::oid::bigint", &[])
        })?;
        Ok(Queue { db, channel: name.to_owned(), schema, leader_key })
    }

    /// Claims the oldest queued job. SKIP LOCKED keeps concurrent workers from blocking each other.
    /// If the response is lost, the job stays `running` until the leader requeues it.
    pub fn claim_job(&self) -> Result<Option<Job>> {
        let sql = format!(
            "UPDATE {0}.jobs SET state = 'running', attempt = attempt + 1, claimed_at = now()
             WHERE id = (SELECT id FROM {0}.jobs WHERE state = 'queued'
                         ORDER BY id LIMIT 1 FOR UPDATE SKIP LOCKED)
             RETURNING id, attempt",
            self.schema
        );
        Ok(self.db.query_opt_as(&sql, &[])?.map(|(id, attempt)| Job { id, attempt }))
    }

    /// Marks `job` as done and applies its effect, in one statement. Returns `false`, and changes
    /// nothing, if the job has been requeued since this attempt claimed it.
    pub fn complete_job(&self, job: &Job) -> Result<bool> {
        let sql = format!(
            "WITH completed AS (
                 UPDATE {0}.jobs SET state = 'done' WHERE id = $1 AND attempt = $2 AND state = 'running'
                 RETURNING id, cents)
             INSERT INTO {0}.payments SELECT id, cents FROM completed",
            self.schema
        );
        Ok(self.db.execute(&sql, &[&job.id, &job.attempt])? == 1)
    }

    /// Requeues the jobs that have been running for longer than `max_age`, and returns their count.
    pub fn requeue_stale_jobs(
        &self,
        executor: &mut impl Executor,
        max_age: Duration,
    ) -> Result<u64> {
        let sql = format!(
            "UPDATE {}.jobs SET state = 'queued'
             WHERE state = 'running' AND claimed_at < now() - make_interval(secs => $1)",
            self.schema
        );
        executor.execute(&sql, &[&max_age.as_secs_f64()])
    }
}
