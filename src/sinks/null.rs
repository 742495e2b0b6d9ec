//! Settles every record unsent.

use crate::dmux::Failure;
use crate::fetcher::{OpenShard, ShardSink, Slice};

#[derive(Clone, Copy, Debug)]
pub(crate) struct NullSink;

impl ShardSink for NullSink {
    type Shard = OpenShard;

    fn slice_bytes(&self) -> usize {
        usize::MAX
    }

    async fn open(&mut self, shard: OpenShard) -> Result<OpenShard, Failure> {
        Ok(shard)
    }

    async fn take(&mut self, shard: &mut OpenShard, slice: &Slice) -> Result<(), Failure> {
        shard.ack_through(&slice.end());
        Ok(())
    }
}
