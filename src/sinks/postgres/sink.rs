//! PostgreSQL as a transactional sink.

use std::collections::BTreeMap;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::OnceCell;

use super::database::{Database, Session};
use super::failure::{Fault, Outcome};
use super::positions;
use super::sideline_table::{self, Parking};
use crate::sink::{
    Commit, Failure, ParkedCounts, SinkContext, SinkState, Transaction, TransactionalOptions, TransactionalSink,
};
use crate::util::{WarningLimit, digest};

/// A batch is copied about three times on its way, beside the byte budget.
const MOST_BYTES: usize = 4 << 20;
/// Each commit also describes the table and waits for the disk. With so many rows that is a small share.
const MOST_RECORDS: usize = 40_000;

#[derive(Serialize, Deserialize)]
struct RecordedJob {
    job: String,
}

pub(super) struct PostgresSink {
    database: Database,
    state: SinkState,
    has_recorded_job: OnceCell<()>,
    /// None without `dmux.sideline`.
    most_parked_keys: Option<usize>,
    parked: Mutex<ParkedCounts>,
    parking_warnings: WarningLimit,
}

impl PostgresSink {
    pub fn new(database: Database, context: &SinkContext<'_>) -> Self {
        Self {
            database,
            state: context.store.sink_state("postgres"),
            has_recorded_job: OnceCell::new(),
            most_parked_keys: context.dmux.sideline.as_ref().map(|sideline| sideline.max_keys),
            parked: Mutex::default(),
            parking_warnings: WarningLimit::default(),
        }
    }

    /// Under another `sink.job` the job would find no positions, and store all its rows again. So the name is fixed by its first commit.
    async fn record_job(&self) -> Result<(), Failure> {
        let Database { settings, name, .. } = &self.database;
        let own = RecordedJob { job: settings.job.clone() };
        let recorded = self.state.get_or_create(&format!("job/{}", digest(&name.to_string())), own).await;
        match recorded.map_err(Failure::outage)? {
            RecordedJob { job } if job == settings.job => Ok(()),
            RecordedJob { job } => Err(Failure::fatal(format_args!(
                "sink.job: this state has written to {name} as {job:?}; keep that name, or give the job a new --state"
            ))),
        }
    }

    async fn read_positions(&self, session: Session) -> Outcome<BTreeMap<String, String>> {
        positions::create_if_absent(&session).await?;
        if self.most_parked_keys.is_some() {
            sideline_table::create_if_absent(&session).await?;
        }
        let parked_keys = sideline_table::keys(&session).await?.len();
        self.parked.lock().keys = parked_keys as u64;
        positions::read(&session).await
    }

    /// The parked keys may be read before the transaction. Only a commit of a key's own shard parks it, and that would
    /// have moved a position that this one compares.
    async fn write(&self, session: Session, transaction: &Transaction) -> Outcome<Commit> {
        let parked = sideline_table::keys(&session).await?;
        let by_key: BTreeMap<_, _> = parked
            .iter()
            .filter_map(|stored| Some(((&*stored.key.stream, stored.key.key.as_deref()?), stored)))
            .collect();
        let mut batch = self.database.batch(&session.table)?;
        let mut parking = Vec::new();
        let mut followed = BTreeMap::new();
        for record in transaction.records() {
            let is_change = self.database.is_change(record);
            if let Some(stored) = record.key().and_then(|key| by_key.get(&(record.shard().stream(), key))) {
                followed.insert(stored.last_id, *stored);
                parking.push(Parking { record, is_change, refusal: None });
            } else if let Some(refusal) = transaction.refusal() {
                if Some(parked.len()) >= self.most_parked_keys {
                    return Err(Fault::Refused(format!("{refusal}; dmux.sideline.max_keys are parked already")));
                }
                parking.push(Parking { record, is_change, refusal: Some(refusal) });
            } else {
                batch.add(record, is_change)?;
            }
        }

        session.begin().await?;
        let followed: Vec<_> = followed.into_values().collect();
        let is_current = positions::make_moves(&session, transaction.moves()).await?
            && (followed.is_empty() || sideline_table::hold(&session, &followed).await?);
        if !is_current {
            return session.roll_back().await.map(|()| Commit::Conflict);
        }
        if !parking.is_empty() {
            sideline_table::park(&session, &parking).await?;
        }
        if !self.database.write_and_commit(&session, &batch).await? {
            return Ok(Commit::Conflict);
        }
        self.note_parked(parked.len(), &parking);
        Ok(Commit::Done)
    }

    fn note_parked(&self, earlier_keys: usize, parking: &[Parking<'_>]) {
        let mut counts = self.parked.lock();
        counts.keys = (earlier_keys + parking.iter().filter(|parked| parked.refusal.is_some()).count()) as u64;
        counts.records += parking.len() as u64;
        if let Some(Parking { record, refusal, .. }) = parking.first() {
            let (key, cause) = (record.key().unwrap_or_default(), refusal.unwrap_or("an earlier record of it"));
            self.parking_warnings.warn(format_args!("parking key {key:?} after {cause}; see `shardmux sideline list`"));
        }
    }
}

impl TransactionalSink for PostgresSink {
    fn options(&self) -> TransactionalOptions {
        TransactionalOptions {
            commit_interval: self.database.settings.commit_interval,
            max_records: MOST_RECORDS,
            max_bytes: MOST_BYTES,
            can_park: true,
            stages: false,
        }
    }

    /// Another layout of the same statement is the same job.
    fn definition(&self) -> String {
        self.database.settings.statement.iter().flat_map(|sql| sql.split_whitespace()).collect::<Vec<_>>().join(" ")
    }

    fn parked(&self) -> ParkedCounts {
        *self.parked.lock()
    }

    async fn positions(&self) -> Result<BTreeMap<String, String>, Failure> {
        Ok(self.database.run(|session| self.read_positions(session)).await?)
    }

    async fn commit(&self, transaction: &Transaction) -> Result<Commit, Failure> {
        self.has_recorded_job.get_or_try_init(|| self.record_job()).await?;
        Ok(self.database.run(|session| self.write(session, transaction)).await?)
    }
}
