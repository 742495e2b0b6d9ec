//! One job's table, through one connection that is opened again whenever it has failed.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::timeout;
use tokio_postgres::types::{ToSql, Type};
use tokio_postgres::{Client, Row};

use super::batch::Batch;
use super::connection::{Connection, Connector};
use super::failure::{Fault, Outcome};
use super::names::TableName;
use super::settings::PostgresSettings;
use super::statements;
use super::table::Table;
use crate::codec::event_time::TimeReader;
use crate::sink::SinkContext;
use crate::sinks::columns::MisfitCounter;
use crate::util::duration;
use crate::{RawRecord, Result};

/// A writer that has said nothing for so long in a transaction is frozen, and its session is ended.
const LONGEST_SILENCE: &str = "3s";
/// The server's own timeout does not cover a writer that has frozen in the middle of sending a statement.
const END_FROZEN_WRITERS: &str = "
    SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE datname = current_database() AND usename = current_user
      AND application_name = current_setting('application_name')
      AND wait_event = 'ClientRead' AND state_change < now() - $1::interval
      AND pid IN (SELECT pid FROM pg_locks JOIN pg_class ON oid = relation
                  WHERE relname IN ('shardmux_positions', 'shardmux_sideline') AND mode = 'RowExclusiveLock')";

pub(super) struct Database {
    pub settings: PostgresSettings,
    pub connector: Connector,
    pub name: TableName,
    idle: Mutex<Option<Connection>>,
    times: TimeReader,
    table_streams: BTreeSet<String>,
    misfits: MisfitCounter,
}

/// The connection, taken out for one piece of work, and the table as it is now.
pub(super) struct Session {
    pub client: Arc<Client>,
    pub table: Table,
    pub job: String,
    time_limit: Duration,
}

impl Database {
    pub async fn new(settings: &PostgresSettings, context: &SinkContext<'_>) -> Result<Self> {
        Ok(Self {
            settings: settings.clone(),
            connector: Connector::new(settings, context).await?,
            name: settings.table_name()?,
            idle: Mutex::default(),
            times: context.watermarks.time_reader()?,
            table_streams: context.dynamodb_streams(),
            misfits: MisfitCounter::new(context),
        })
    }

    /// Runs `work` within `sink.timeout`. If it fails or is dropped, its transaction is rolled back.
    pub async fn run<T, F: Future<Output = Outcome<T>>>(&self, work: impl FnOnce(Session) -> F) -> Outcome<T> {
        let mut idle = self.idle.lock().await;
        let time_limit = self.settings.timeout;
        let attempt = async {
            let connection = match idle.take() {
                Some(connection) if !connection.client.is_closed() => connection,
                _ => self.connector.connect().await?,
            };
            let client = &connection.client;
            let table = Table::describe(client, &self.name).await?;
            let outcome =
                work(Session { client: client.clone(), table, job: self.settings.job.clone(), time_limit }).await;
            match &outcome {
                Ok(_) => {}
                Err(Fault::Refused(_)) => client.batch_execute("ROLLBACK").await?,
                Err(Fault::Blocked(_)) => {
                    client.batch_execute("ROLLBACK").await?;
                    client.query_typed(END_FROZEN_WRITERS, &[(&LONGEST_SILENCE, Type::TEXT)]).await?;
                }
                // After a failover only a new connection reaches the server that takes writes.
                Err(Fault::Outage(_) | Fault::Late(_)) => return outcome,
            }
            *idle = Some(connection);
            outcome
        };
        let late = |_| Err(Fault::Late(format!("PostgreSQL: no answer in {}", duration::format(time_limit))));
        timeout(time_limit, attempt).await.unwrap_or_else(late)
    }

    pub fn is_change(&self, record: RawRecord<'_>) -> bool {
        self.table_streams.contains(record.shard().stream())
    }

    /// Writes `batch` and commits. False, with nothing stored, if the table has changed since its values were judged.
    pub async fn write_and_commit(&self, session: &Session, batch: &Batch<'_>) -> Outcome<bool> {
        statements::write(&session.client, &session.table, batch, &self.settings).await?;
        if Table::describe(&session.client, &self.name).await?.columns != session.table.columns {
            return session.roll_back().await.map(|()| false);
        }
        // A deferred constraint refuses its row here.
        session.client.batch_execute("COMMIT").await?;
        Ok(true)
    }

    pub fn batch<'a>(&'a self, table: &Table) -> Outcome<Batch<'a>> {
        Batch::new(table, &self.settings, &self.times, &self.misfits)
    }
}

impl Session {
    pub async fn begin(&self) -> Outcome<()> {
        let begin = format!(
            "BEGIN ISOLATION LEVEL READ COMMITTED;
             SET LOCAL idle_in_transaction_session_timeout = '{LONGEST_SILENCE}';
             SET LOCAL lock_timeout = '{LONGEST_SILENCE}';
             SET LOCAL statement_timeout = {}",
            self.time_limit.as_millis().clamp(1, i32::MAX as u128)
        );
        self.client.batch_execute(&begin).await.map_err(Fault::not_a_refusal)
    }

    /// For our own tables. `$1` is the job and `$2` its table, and `more` follow.
    pub async fn query(&self, sql: &str, more: &[(&(dyn ToSql + Sync), Type)]) -> Outcome<Vec<Row>> {
        let mut parameters = vec![(&self.job as &(dyn ToSql + Sync), Type::TEXT), (&self.table.name, Type::TEXT)];
        parameters.extend_from_slice(more);
        self.client.query_typed(sql, &parameters).await.map_err(Fault::not_a_refusal)
    }

    /// Subtasks that start together would fail each other's `CREATE TABLE IF NOT EXISTS`, so they take turns.
    pub async fn create(&self, sql: &str) -> Outcome<()> {
        let sql = format!("SELECT pg_advisory_xact_lock(hashtext('shardmux')); {sql}");
        self.client.batch_execute(&sql).await.map_err(Fault::not_a_refusal)
    }

    pub async fn roll_back(&self) -> Outcome<()> {
        Ok(self.client.batch_execute("ROLLBACK").await?)
    }
}
