//! What the services do at their edges: shared quotas, expired positions, and the ways of DynamoDB Streams.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use serde_json::json;
use shardmux::emulator::Fault;

use super::World;
use crate::support::process::Process;
use crate::support::until;

impl World {
    pub(super) async fn with_table() -> Self {
        let mut world = Self::new(1).await;
        world.settings["source"]["streams"] = json!([world.kinesis.create_table_stream("orders", 1)]);
        world
    }

    /// Fails the first `times` calls of `operation`, and counts all of them.
    fn refuse(&self, operation: &'static str, code: &'static str, times: usize) -> Arc<AtomicUsize> {
        let calls = Arc::<AtomicUsize>::default();
        let counted = calls.clone();
        self.kinesis.on_call(move |call| {
            (call.operation == operation && counted.fetch_add(1, Relaxed) < times).then_some(Fault::Error(code))
        });
        calls
    }
}

fn records(process: &Process) -> usize {
    process.of_type("record").len()
}

#[tokio::test]
async fn a_throttled_summary_hides_neither_children_nor_a_recreated_stream() {
    let mut world = World::new(1).await;
    world.put("parent");
    let run = world.start("run");
    run.until_stdout("parent").await;
    world.refuse("DescribeStreamSummary", "LimitExceededException", usize::MAX);
    run.until_stderr("DescribeStreamSummary").await;
    world.kinesis.split("orders", 0);
    world.put("child");
    run.until_stdout("child").await;

    world.kinesis.create_stream("orders", 3);
    world.refuse("DescribeStreamSummary", "LimitExceededException", 2);
    run.exits(4).await.saying(&["recreated"]);
}

#[tokio::test]
async fn a_quiet_shard_is_read_on_after_its_position_has_expired() {
    let mut world = World::new(1).await;
    world.put("old");
    let mut pairs = world.catch_up(1).await.concat();
    world.kinesis.limit(|limits| limits.strands_expired_positions = true);
    world.kinesis.trim("orders", 0);
    world.put("new");
    pairs.extend(world.catch_up(1).await.concat());
    world.written.assert_once_in_order(&pairs);
}

#[tokio::test]
async fn a_disabled_table_stream_is_reported_by_run_status_and_check() {
    let mut world = World::with_table().await;
    world.put("last");
    let run = world.start("run");
    run.until_stdout("last").await;
    world.kinesis.disable_table_stream("orders");
    run.until_stderr("disabled").await;
    world.succeeds("status").await.saying(&["disabled"]);
    world.start("check").exits(1).await.saying(&["disabled"]);
}

#[tokio::test]
async fn a_table_shard_that_is_gone_is_a_loss_only_to_a_job_that_has_read_there() {
    let mut world = World::with_table().await;
    world.put("read");
    world.succeeds("run --until-caught-up").await;
    world.put("lost");
    world.kinesis.roll_over("orders", 0);
    world.kinesis.lose_shard("orders", 0);
    world.put("child");
    world.start("run --until-caught-up").exits(4).await.saying(&["no longer exists"]);

    world.settings["source"]["on_data_loss"] = "continue".into();
    assert_eq!(records(&world.succeeds("run --until-caught-up").await.saying(&["may have expired"])), 1);

    world.settings["source"]["on_data_loss"] = "fail".into();
    assert_eq!(records(&world.succeeds("run --until-caught-up --state new").await), 1);
}

#[tokio::test]
async fn a_moving_trim_point_does_not_stop_a_new_job() {
    for flags in ["", "--from 1h"] {
        let mut world = World::with_table().await;
        world.write(3, 3);
        world.refuse("GetRecords", "TrimmedDataAccessException", 3);
        assert_eq!(records(&world.succeeds(&format!("run --until-caught-up {flags}")).await), 3);
    }
}

#[tokio::test]
async fn a_backfill_crosses_a_hundred_empty_pages_of_a_table() {
    let mut world = World::with_table().await;
    world.write(3, 3);
    world.kinesis.set_empty_pages("orders", 0, 100);
    assert_eq!(records(&world.succeeds("run --until-caught-up").await), 3);
}

#[tokio::test]
async fn latest_seeks_in_a_table_and_scans_only_where_the_endpoint_cannot_seek() {
    for refusals in [0, 1] {
        let mut world = World::with_table().await;
        let long_ago = Some(jiff::Timestamp::now().as_millisecond() - 3_600_000);
        for _ in 0..50 {
            world.kinesis.put_in_shard("orders", 0, Some("old"), b"", long_ago);
        }
        let calls = world.refuse("GetShardIterator", "ValidationException", refusals);
        let run = world.start("run --from latest");
        until("an iterator", || calls.load(Relaxed) > refusals).await;
        world.put("new");
        run.until_stdout("new").await;
        assert_eq!(records(&run), 1);
        assert_eq!(calls.load(Relaxed), 1 + refusals);
    }
}
