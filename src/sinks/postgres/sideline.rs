//! The `sideline` commands on `shardmux_sideline`. A replay removes records in the transaction that writes their rows.

use async_trait::async_trait;

use super::database::{Database, Session};
use super::failure::{Fault, Outcome};
use super::sideline_table::{self, StoredRecord};
use crate::sink::{ParkedKey, SinkSideline};
use crate::{ParkedRecord, Record, Result};

const RECORDS_AT_ONCE: i64 = 1000;

pub(super) struct PostgresSideline(pub Database);

impl PostgresSideline {
    async fn read(&self, key: &ParkedKey, after: i64) -> Outcome<Vec<StoredRecord>> {
        self.0.run(|session| async move { sideline_table::read(&session, key, after, RECORDS_AT_ONCE).await }).await
    }

    /// False if another replay has taken some of `records` first, or the table has changed.
    async fn replay(&self, session: Session, key: &ParkedKey, records: &[StoredRecord]) -> Outcome<bool> {
        let mut batch = self.0.batch(&session.table)?;
        for stored in records {
            batch.add(stored.parked.record.raw(), stored.is_change)?;
        }
        session.begin().await?;
        if sideline_table::remove(&session, key, records[records.len() - 1].id).await? != records.len() as u64 {
            return session.roll_back().await.map(|()| false);
        }
        self.0.write_and_commit(&session, &batch).await
    }
}

#[async_trait]
impl SinkSideline for PostgresSideline {
    async fn keys(&self) -> Result<Vec<ParkedKey>> {
        let keys = self.0.run(|session| async move { sideline_table::keys(&session).await }).await?;
        Ok(keys.into_iter().map(|stored| stored.key).collect())
    }

    async fn list(&self, key: &ParkedKey, visit: &mut (dyn FnMut(ParkedRecord) + Send)) -> Result<()> {
        let mut after = 0;
        loop {
            let records = self.read(key, after).await?;
            let Some(last) = records.last() else { return Ok(()) };
            after = last.id;
            for stored in records {
                visit(stored.parked);
            }
        }
    }

    async fn replay_some(&self, key: &ParkedKey) -> Result<u64> {
        let mut records = self.read(key, 0).await?;
        while !records.is_empty() {
            match self.0.run(|session| self.replay(session, key, &records)).await {
                Ok(true) => break,
                Ok(false) => records = self.read(key, 0).await?,
                Err(Fault::Refused(_)) if records.len() > 1 => records.truncate(records.len() / 2),
                Err(Fault::Refused(words)) => {
                    let (id, words) = (records[0].id, &words);
                    self.0
                        .run(|session| async move { sideline_table::note_refusal(&session, key, id, words).await })
                        .await?;
                    return Err(Fault::Refused(words.clone()).into());
                }
                Err(fault) => return Err(fault.into()),
            }
        }
        Ok(records.len() as u64)
    }

    async fn discard_first(&self, key: &ParkedKey, record: &Record) -> Result<bool> {
        let oldest = self.read(key, 0).await?.into_iter().next();
        let Some(StoredRecord { id, .. }) = oldest.filter(|oldest| oldest.parked.record.raw().is_same_as(record.raw()))
        else {
            return Ok(false);
        };
        Ok(self.0.run(|session| async move { sideline_table::remove(&session, key, id).await }).await? > 0)
    }

    async fn discard(&self, key: &ParkedKey) -> Result<u64> {
        Ok(self.0.run(|session| async move { sideline_table::remove(&session, key, i64::MAX).await }).await?)
    }
}
