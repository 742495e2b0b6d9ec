//! The endpoint's state, and the calls that answer from it at once.

use parking_lot::Mutex;
use serde_json::json;
use tokio::sync::Notify;

use super::streams::World;
use super::wire::{Answer, Refusal, Request};
use super::{Call, Fault};

type Hook = Box<dyn FnMut(&Call) -> Option<Fault> + Send>;

#[derive(Default)]
pub(super) struct Service {
    pub world: Mutex<World>,
    pub changed: Notify,
    pub hook: Mutex<Option<Hook>>,
}

impl Service {
    pub fn fault(&self, call: &Call) -> Option<Fault> {
        self.hook.lock().as_mut()?(call)
    }

    pub fn answer(&self, operation: &str, request: &Request) -> Answer {
        let world = &mut *self.world.lock();
        let answer = match operation {
            "GetRecords" => return world.get_records(request),
            "GetShardIterator" => return world.get_shard_iterator(request),
            "ListShards" => return world.list_shards(request),
            "ListStreams" => return Ok(world.list_streams()),
            "DescribeStream" => return world.describe_stream(request),
            "CreateStream" => world.create_stream(request),
            "DeleteStream" => world.delete_stream(request),
            _ => {
                let stream = world.stream(&request.stream_name()?)?;
                match operation {
                    "DescribeStreamSummary" => Ok(json!({"StreamDescriptionSummary": stream.summary()})),
                    "PutRecord" => stream.put_record(request),
                    "PutRecords" => stream.put_records(request),
                    "SplitShard" => stream.split_shard(request),
                    "UpdateShardCount" => stream.update_shard_count(request),
                    "MergeShards" => stream.merge_shards(request),
                    "RegisterStreamConsumer" => stream.register(request),
                    "DescribeStreamConsumer" => Ok(json!({"ConsumerDescription": stream.consumer(request)?})),
                    "DeregisterStreamConsumer" => stream.deregister(request),
                    _ => Err(Refusal::new("UnknownOperationException", format!("{operation} is not emulated"))),
                }
            }
        };
        self.changed.notify_waiters();
        answer
    }
}
