//! Settles every record unsent. It is the smallest whole sink, with its settings.

use async_trait::async_trait;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::Result;
use crate::sink::{
    AnySink, Failure, ShardHandle, ShardSink, ShardSinkOptions, SinkContext, SinkFactory, SinkSettings, Slice,
};

#[derive(Deserialize, JsonSchema)]
pub(crate) struct NullSink {}

impl SinkSettings for NullSink {
    const TYPE: &'static str = "null";
    const FLAG_FORMS: &'static [&'static str] = &["null"];

    fn table_for_flag(flag: &str) -> Option<Value> {
        (flag == Self::TYPE).then(|| json!({}))
    }
}

#[async_trait]
impl SinkFactory for NullSink {
    async fn build(&self, _context: &SinkContext<'_>) -> Result<AnySink> {
        Ok(AnySink::per_shard(Self {}))
    }

    async fn check(&self, _context: &SinkContext<'_>) -> Result<String> {
        Ok(Self::TYPE.into())
    }
}

impl ShardSink for NullSink {
    type Shard = ShardHandle;

    fn options(&self) -> ShardSinkOptions {
        ShardSinkOptions { slice_bytes: usize::MAX, ..ShardSinkOptions::default() }
    }

    async fn open(&self, shard: ShardHandle) -> Result<ShardHandle, Failure> {
        Ok(shard)
    }

    async fn write(&self, shard: &mut ShardHandle, slice: &Slice) -> Result<(), Failure> {
        shard.ack_through(&slice.end());
        Ok(())
    }
}
