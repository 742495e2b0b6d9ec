//! The mode `shard`: each shard in order, and a record is settled once the program says that it has handled it.
//!
//! A slow program hands the rest of a batch back. So it holds up no handover and no other shard for long.

use std::sync::Arc;

use super::connection::Connection;
use super::outgoing::{self, BatchHeader};
use crate::sink::{AckToken, Failure, ShardHandle, ShardSink, Slice};

/// After a batch that was handed back, the next has twice what the program got through, and at least this many.
const SMALLEST_BATCH: usize = 16;

pub(super) struct ByShard(pub Arc<Connection>);

pub(super) struct OpenShard {
    handle: ShardHandle,
    most_records: usize,
}

impl ShardSink for ByShard {
    type Shard = OpenShard;

    async fn open(&self, handle: ShardHandle) -> Result<OpenShard, Failure> {
        Ok(OpenShard { handle, most_records: usize::MAX })
    }

    async fn write(&self, shard: &mut OpenShard, slice: &Slice) -> Result<(), Failure> {
        let records: Vec<_> = slice.records().take(shard.most_records).collect();
        if !records.is_empty() {
            let header = BatchHeader { lag: shard.handle.read_lag(), ..BatchHeader::default() };
            let encode = |call| outgoing::batch(call, &header, slice.shard(), &records);
            let answer = self.0.call(records.len(), Some(Box::new(settler(&shard.handle, slice))), encode).await;
            let answer = answer.ok_or_else(Failure::postponed)?;
            let handled = answer.handled as usize;
            if let Some(failure) = answer.failure {
                return Err(failure.into_failure().at(handled));
            }
            let usual = if handled < records.len() { handled } else { shard.most_records };
            shard.most_records = usual.saturating_mul(2).max(SMALLEST_BATCH);
            if slice.records().nth(handled).is_some() {
                return Err(Failure::postponed().at(handled));
            }
        }
        shard.handle.ack_through(&slice.end());
        Ok(())
    }
}

fn settler(handle: &ShardHandle, slice: &Slice) -> impl Fn(usize) + Send + use<> {
    let (handle, slice) = (handle.clone(), slice.clone());
    move |handled| {
        if let Some(last) = slice.records().nth(handled - 1) {
            handle.ack_through(&AckToken::after(last));
        }
    }
}
