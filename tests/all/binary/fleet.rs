//! Members of a fleet as real processes, and the view of the whole job.

use std::collections::BTreeSet;

use axum::response::IntoResponse;
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::World;
use crate::support::children::{Plan, journal};
use crate::support::orders::assert_key_order;
use crate::support::receiver::call;
use crate::support::{ms, until, until_async};

impl World {
    async fn fleet(shards: usize) -> Self {
        let mut world = Self::with_http(shards).await;
        world.settings["subtask"] = json!({"index": "any", "parallelism": shards});
        world.settings["fleet"] = json!({"heartbeat": "500ms"});
        world
    }

    async fn write_and_wait(&mut self) {
        self.write(60, 30);
        until("all records", || self.http.accepted().iter().collect::<BTreeSet<_>>().len() == self.written.pairs.len())
            .await;
    }
}

#[tokio::test]
async fn members_take_over_from_the_dead_and_the_frozen_and_a_thawed_one_goes_on() {
    let mut world = World::fleet(3).await;
    let [killed, frozen, survivor] = [(); 3].map(|()| world.start("run"));
    world.until_shares(&[1, 1, 1]).await;
    world.write_and_wait().await;
    killed.kill().await;
    frozen.freeze();
    world.write_and_wait().await;
    world.until_shares(&[3]).await;
    frozen.signal(Signal::SIGCONT);
    frozen.until_stderr("has stopped here").await;
    world.until_shares(&[1, 2]).await;
    survivor.stop().await;
    world.write_and_wait().await;
    frozen.stop().await;
    assert_key_order(&world.http.accepted());
    assert_eq!(std::fs::read_dir(world.path("state/members")).unwrap().count(), 0);
}

#[tokio::test]
async fn a_reset_restarts_a_members_subtasks_in_place() {
    let mut world = World::fleet(2).await;
    let members = [world.start("run"), world.start("run")];
    world.until_shares(&[1, 1]).await;
    world.write_and_wait().await;
    world.succeeds("state reset --to trim-horizon --yes").await;
    let of_generation_1 =
        || world.http.requests().iter().filter(|sent| sent.head.headers["x-shardmux-generation"] == "1").count();
    until("all records again", || of_generation_1() >= 60).await;
    for member in members {
        member.stop().await;
    }
}

#[tokio::test]
async fn any_member_serves_the_whole_job_and_its_metrics_name_their_subtask() {
    let mut world = World::fleet(2).await;
    let (member, url) = world.with_admin("127.0.0.1").await;
    world.write_and_wait().await;
    let get = async |path: &str| call("GET", &format!("{url}{path}"), &[], "").await.1;
    until_async("a job without problems", async || {
        let job: Value = serde_json::from_str(&get("/job").await).unwrap();
        job["members"][0]["subtasks"] == json!([0, 1]) && job["problems"] == json!([]) && job["lag_seconds"].is_f64()
    })
    .await;
    let metrics = get("/metrics").await;
    assert!(metrics.contains("shardmux_snapshot_age_seconds{subtask=\"1\"}"), "{metrics}");
    assert!(metrics.lines().filter(|line| line.starts_with("shardmux_shard_")).all(|line| line.contains("subtask=")));
    world.succeeds("status --check").await.saying(&["MEMBER"]);
    member.stop().await;
    world.start("status --check").exits(1).await.saying(&["no live owner", "SHARD"]);
}

#[tokio::test]
async fn a_bounded_member_reads_a_new_stream_although_the_run_before_reached_the_same_time() {
    let mut world = World::fleet(2).await;
    world.kinesis.create_stream("refunds", 1);
    world.kinesis.put("refunds", "refund", br#"{"n": 0}"#);
    world.write(10, 5);
    world.settings["source"]["until"] = (jiff::Timestamp::now() + ms(1000)).to_string().into();
    world.succeeds("run").await;
    assert_eq!(world.http.accepted().len(), 10);
    world.settings["source"]["streams"] = json!(["orders", "refunds"]);
    world.succeeds("run").await;
    assert_eq!(world.http.accepted().len(), 11);
}

#[tokio::test]
async fn a_handover_that_outlasts_drain_timeout_says_that_it_waits() {
    let mut world = World::fleet(2).await;
    world.settings["drain_timeout"] = "200ms".into();
    world.settings["dmux"] = json!({"size": 30});
    world.http.answer(|_| (ms(80_000), ().into_response()));
    let giver = world.start("run");
    world.write(30, 30);
    until("all requests", || world.http.requests().len() >= 30).await;
    let _taker = world.start("run");
    giver.until_stderr("waits on until the sink has finished").await;
}

#[tokio::test]
async fn a_child_that_is_ready_only_after_a_takeover_gets_no_record() {
    for kind in ["kcl", "lambda"] {
        let mut world = World::fleet(1).await;
        world.settings["sink"] = Plan { starts_late: true, ..Plan::default() }.sink(kind);
        world.put("k");
        let (frozen, url) = world.with_admin("127.0.0.1").await;
        until("the child", || !journal::<Value>(&world.path("journal"), "started").is_empty()).await;
        let metrics = async || call("GET", &format!("{url}/metrics"), &[], "").await.1;
        until_async("the record's call", async || metrics().await.contains("shardmux_busy_workers 1")).await;
        frozen.freeze();
        std::fs::write(world.path("go"), "").unwrap();
        let heir = world.start("run");
        until("the record", || !world.handled().is_empty()).await;
        frozen.signal(Signal::SIGCONT);
        frozen.until_stderr("has stopped here").await;
        frozen.stop().await;
        heir.stop().await;
        assert_eq!(world.handled().len(), 1, "{kind}");
    }
}
