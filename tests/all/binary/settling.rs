//! Only a real answer moves a position.

use serde_json::json;
use shardmux::emulator::Fault;

use super::World;
use crate::support::children::{Plan, journal};
use crate::support::{lake, until, until_async};

#[tokio::test]
async fn a_reply_that_merely_lacks_an_iterator_does_not_end_an_open_shard() {
    let mut world = World::new(1).await;
    let mut odd_replies = 2;
    world.kinesis.on_call(move |call| {
        let is_odd = call.operation == "GetRecords" && odd_replies > 0;
        odd_replies -= i32::from(is_odd);
        is_odd.then(|| Fault::Body(br#"{"Records": [], "MillisBehindLatest": 0}"#.into()))
    });
    world.write(5, 5);
    world.written.assert_once_in_order(&world.catch_up(1).await.concat());
    assert_eq!(world.json("state show --json").await["shards"][0]["ended"], false);
}

#[tokio::test]
async fn until_delivers_a_record_that_lies_behind_a_later_one_and_marks_what_it_completes() {
    let mut world = World::with_archive(1, json!({"partition": "%Y%m%d%H%M"})).await;
    world.kinesis.limit(|limits| limits.page_records = 1);
    let end = (jiff::Timestamp::now().as_millisecond() / 60_000 - 10) * 60_000;
    for millis in [-2000, 500, -100, 1000, 9000] {
        let data = world.written.next("k").to_string();
        world.kinesis.put_in_shard("orders", 0, Some("k"), data.as_bytes(), Some(end + millis));
    }
    world.succeeds(&format!("run --until {}", jiff::Timestamp::from_millisecond(end).unwrap())).await;
    assert_eq!(lake::pairs(&world.path("lake")).len(), 3);
    let last_minute = jiff::Timestamp::from_millisecond(end - 1).unwrap().strftime("%Y%m%d%H%M");
    assert!(world.path(&format!("lake/{last_minute}/_SUCCESS")).exists());
    world.catch_up(1).await;
    world.written.assert_once_each(&lake::pairs(&world.path("lake")));
}

#[tokio::test]
async fn a_stop_gives_a_processor_one_drain_timeout_and_says_what_is_left() {
    let mut world = World::new(1).await;
    world.settings["sink"] = Plan { hangs_at: vec![("k".into(), 0)], ..Plan::default() }.sink("kcl");
    world.settings["drain_timeout"] = "300ms".into();
    world.put("k");
    let run = world.start("run");
    until("the child to hang", || !journal::<u32>(&world.path("journal"), "hung").is_empty()).await;
    run.signal(nix::sys::signal::Signal::SIGTERM);
    run.exits(1).await.saying(&["drain_timeout"]);
    assert_eq!(journal::<String>(&world.path("journal"), "action"), ["initialize", "processRecords"]);
}

#[tokio::test]
async fn alignment_does_not_wait_for_a_processor_that_checkpoints_seldom() {
    let mut world = World::new(2).await;
    world.settings["sink"] = Plan { only_checkpoints: Some(Vec::new()), ..Plan::default() }.sink("kcl");
    world.settings["watermarks"] = json!({"timestamp": "/t", "max_lookahead": "1s", "interval": "50ms"});
    world.kinesis.limit(|limits| limits.page_records = 1);
    for (shard, minute) in (1..6).flat_map(|minute| [(0, minute), (1, minute)]) {
        let key = format!("k{shard}");
        let mut data = world.written.next(&key);
        data["t"] = (minute * 60_000).into();
        world.kinesis.put_in_shard("orders", shard, Some(&key), data.to_string().as_bytes(), None);
    }
    let _run = world.start("run");
    until("all records", || world.handled().len() == 10).await;
}

#[tokio::test]
async fn a_filter_on_the_key_holds_for_what_cannot_be_decoded() {
    let mut world = World::new(1).await;
    world.settings["source"]["filter"] = json!([{"partitionKey": ["k0"], "data": {"unknown": [true]}}]);
    world.write(4, 2);
    let pairs = world.succeeds("run --until-caught-up --decode gzip").await.pairs();
    assert_eq!(pairs, [("k0".into(), 0), ("k0".into(), 1)]);
}

#[tokio::test]
async fn a_filter_that_meets_no_json_is_a_problem_until_it_passes_a_record() {
    let mut world = World::new(1).await;
    world.settings["source"]["filter"] = json!([{"data": {"n": [0]}}]);
    world.kinesis.put("orders", "k", &zstd::encode_all(&br#"{"n": 0}"#[..], 1).unwrap());
    let run = world.start("run");
    run.until_stderr("source.decode").await;
    let has_problem = async || world.site.json("status --json").await["problems"].to_string().contains("not JSON");
    until_async("the problem", has_problem).await;
    world.kinesis.put("orders", "k", br#"{"n": 0}"#);
    until_async("its end", async || !has_problem().await).await;
}
