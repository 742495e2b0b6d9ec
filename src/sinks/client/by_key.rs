//! The mode `key`: batches on any worker, in key order.

use std::hash::BuildHasher;
use std::sync::Arc;

use super::connection::Connection;
use super::outgoing::{self, BatchHeader};
use crate::Record;
use crate::sink::{Failure, Sink};

/// One record may be larger. It then goes alone.
const BATCH_BYTES: f32 = (1 << 20) as f32;

#[derive(Clone)]
pub(super) struct ByKey {
    connection: Arc<Connection>,
    /// What a call fails with once the program is gone. A job is stopping by then, but a replay would try for ever.
    when_gone: fn(&'static str) -> Failure,
}

impl ByKey {
    pub fn in_job(connection: Arc<Connection>) -> Self {
        Self { connection, when_gone: Failure::outage }
    }

    pub fn in_replay(connection: Arc<Connection>) -> Self {
        Self { connection, when_gone: Failure::fatal }
    }
}

impl Sink<Record> for ByKey {
    async fn consume(&mut self, record: &Record) -> Result<(), Failure> {
        self.consume_batch(std::slice::from_ref(record)).await
    }

    async fn consume_batch(&mut self, records: &[Record]) -> Result<(), Failure> {
        let mut done = 0;
        while let Some(first) = records.get(done) {
            // A frame has the records of one shard. Two shards share a batch only if their hashes are the same.
            let shard = first.raw().shard();
            let run: Vec<_> =
                records[done..].iter().map(Record::raw).take_while(|record| record.shard() == shard).collect();
            let encode = |call| outgoing::batch(call, &BatchHeader::default(), shard, &run);
            let answer = self.connection.call(run.len(), None, encode).await;
            let answer = answer.ok_or_else(|| (self.when_gone)("a program that has ended").at(done))?;
            done += answer.handled as usize;
            match answer.failure {
                Some(failure) => return Err(failure.into_failure().at(done)),
                None if answer.handled == 0 => {
                    return Err(Failure::outage("a program that has handled nothing").at(done));
                }
                None => {}
            }
        }
        Ok(())
    }

    fn batch_group(&self, record: &Record) -> u64 {
        let shard = record.raw().shard();
        foldhash::fast::FixedState::default().hash_one((shard.stream(), shard.id()))
    }

    fn batch_share(&self, record: &Record) -> f32 {
        record.data().len() as f32 / BATCH_BYTES
    }
}
