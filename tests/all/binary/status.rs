//! Each reason that `status` can give.

use serde_json::{Value, json};
use shardmux::emulator::Fault;

use super::World;
use crate::support::receiver::call;
use crate::support::{ms, until_async};

impl World {
    /// Waits until `status` gives a shard this reason and these words, and gives the whole status.
    async fn until_reason(&self, reason: &str, words: &str) -> Value {
        let mut status = Value::Null;
        until_async(words, async || {
            status = self.json("status --json").await;
            status["shards"]
                .as_array()
                .unwrap()
                .iter()
                .any(|shard| shard["reason"] == reason && shard["detail"].as_str().unwrap().contains(words))
        })
        .await;
        status
    }
}

#[tokio::test]
async fn a_job_without_a_live_owner_says_why() {
    let mut world = World::new(1).await;
    world.write(3, 3);
    world.until_reason("no_live_owner", "subtask 0 is not started").await;
    let run = world.start("run");
    let status = world.until_reason("caught_up", "caught up").await;
    assert!(
        status["subtasks"][0]["state"] == "live"
            && status["shards"][0]["expires_in_ms"].as_i64() > Some(23 * 3_600_000)
    );
    run.kill().await;
    world.until_reason("no_live_owner", "subtask 0 is silent").await;
    world.catch_up(1).await;
    world.succeeds("status").await.saying(&[
        "no live owner: subtask 0 is stopped",
        "EXPIRES IN",
        "warning: 1 shard with no live owner",
    ]);
}

#[tokio::test]
async fn trouble_with_reading_is_named() {
    let mut world = World::new(1).await;
    world.kinesis.limit(|limits| limits.page_records = 1);
    world.write(5000, 5);
    let _run = world.start("run --sink null");
    world.until_reason("catching_up", "catching up").await;
    for (code, reason, words) in [
        ("ProvisionedThroughputExceededException", "throttled", "throttled"),
        ("InternalFailureException", "read_failing", "InternalFailure"),
    ] {
        world.kinesis.on_call(move |call| (call.operation == "GetRecords").then_some(Fault::Error(code)));
        world.until_reason(reason, words).await;
    }
}

#[tokio::test]
async fn trouble_with_the_sink_is_named_and_comes_first() {
    let mut world = World::with_http(8).await;
    world.http.status(|key, _| if key == "k7" { 500 } else { 200 });
    world.write(40, 10);
    let _run = world.start("run");
    let status = world.until_reason("sink_failing", "sink failing with status 500 on key \"k7\"").await;
    assert_eq!(status["shards"][0]["reason"], "sink_failing");
}

#[tokio::test]
async fn a_full_budget_and_a_pause_are_named() {
    let mut world = World::with_http(1).await;
    world.http.answer(|_| (ms(200), ()));
    world.settings["source"]["max_buffer"] = "8KiB".into();
    world.write(2000, 1);
    let (_run, admin) = world.with_admin("127.0.0.1").await;
    world.until_reason("budget_full", "source.max_buffer").await;
    call("POST", &format!("{admin}/pause"), &[], "").await;
    world.until_reason("paused", "paused").await;
}

#[tokio::test]
async fn waiting_for_a_parent_and_its_end_are_named() {
    let world = World::new(1).await;
    world.kinesis.split("orders", 0);
    let child = world.subtask(1, 2, "");
    world.until_reason("waiting_for_parent", "waiting for parent shardId-000000000000 on subtask 0").await;
    let _parent = world.subtask(0, 2, "");
    world.until_reason("ended", "ended").await;
    child.stop().await.saying(&["waiting for parent shardId-000000000000"]);
}

#[tokio::test]
async fn a_rolling_change_names_the_disagreement() {
    let world = World::new(6).await;
    let old = world.subtask(0, 2, "");
    old.until_stdout("snapshot").await;
    let _new = world.subtask(2, 3, "");
    let status = world.until_reason("no_live_owner", "no live owner").await;
    until_async("the warning", async || {
        world.json("status --json").await["warnings"][0].as_str().unwrap().contains("disagree: parallelism 2")
    })
    .await;
    assert_eq!(status["shards"][0]["reason"], "no_live_owner");
}

#[tokio::test]
async fn a_shard_held_by_alignment_is_named() {
    let mut world = World::new(2).await;
    world.settings["watermarks"] = json!({"timestamp": "/t", "max_lookahead": "1s"});
    for (shard, time) in [(0, 1000), (1, 900_000)] {
        world.kinesis.put_in_shard("orders", shard, Some("k"), json!({"t": time}).to_string().as_bytes(), None);
    }
    let _run = world.start("run");
    world.until_reason("aligned", "max_lookahead").await;
}

#[tokio::test]
async fn watching_prints_again_and_an_unreachable_stream_is_only_a_warning() {
    let world = World::new(1).await;
    world.catch_up(1).await;
    world.kinesis.delete_stream("orders");
    let watch = world.start("status --watch --json");
    crate::support::until("two lines", || watch.lines().len() > 1).await;
    watch.stop().await.saying(&["only stored shards", "shardId-000000000000"]);
}
