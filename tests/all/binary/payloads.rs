//! Decoding, filters and searches with the binary.

use serde_json::json;

use super::World;
use crate::support::orders::aggregate;
use crate::support::receiver::call;
use crate::support::until_async;

fn packed(data: &[u8]) -> Vec<u8> {
    zstd::encode_all(data, 1).unwrap()
}

#[tokio::test]
async fn parts_count_across_an_aggregate_and_what_fails_comes_as_it_was_and_is_counted() {
    let mut world = World::new(1).await;
    world.settings["source"]["decode"] = json!(["zstd", "json-values"]);
    world.settings["source"]["filter"] = json!([{"data": {"keep": [true]}}]);
    let values = packed(br#"[{"keep": true}, {"keep": false}]"#);
    let members = [values.clone(), b"plain".into(), packed(b"[]"), values].map(|data| ("k".into(), data));
    world.kinesis.put("orders", "outer", &aggregate(&members));
    let (run, admin) = world.with_admin("127.0.0.1").await;
    until_async("the counts", async || {
        let metrics = call("GET", &format!("{admin}/metrics"), &[], "").await.1;
        metrics.contains("filtered_records_total 2") && metrics.contains("undecodable_records_total 1")
    })
    .await;
    run.until_stdout(r#""subsequence":3"#).await;
    let lines = run.stop().await.saying(&["fail source.decode"]).of_type("record");
    let found: Vec<_> =
        lines.iter().map(|line| (line["subsequence"].as_u64().unwrap(), line["data"].as_str().unwrap())).collect();
    assert_eq!(found, [(0, r#"{"keep": true}"#), (2, "plain"), (3, r#"{"keep": true}"#)]);
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn records_near_and_past_the_limit_keep_to_the_memory_bound() {
    let mut world = World::new(3).await;
    world.settings["source"]["decode"] = json!(["zstd"]);
    world.settings["source"]["max_buffer"] = "8MiB".into();
    world.settings["sink"] = json!({"path": "lines"});
    let bomb = packed(&vec![b'x'; 65 << 20]);
    let large = packed(&vec![b'y'; 60 << 20]);
    for (shard, data) in (0..3).flat_map(|shard| [(shard, &bomb), (shard, &large)]) {
        world.kinesis.put_in_shard("orders", shard, Some("k"), data, None);
    }
    let run = world.start("run");
    crate::support::until("all lines", || world.path("lines").metadata().is_ok_and(|file| file.len() > 180 << 20))
        .await;
    assert!(run.peak_mebibytes() < 8 + 128, "{} MiB", run.peak_mebibytes());
    run.stop().await.saying(&["64 MiB"]);
}

#[tokio::test]
async fn a_record_that_is_parked_in_part_is_not_taken_for_parked_under_other_steps() {
    let mut world = World::with_http(1).await;
    world.settings["dmux"] = json!({"sideline": {"sidelineResponseCodes": [422]}});
    world.http.answer(|_| (std::time::Duration::ZERO, http::StatusCode::UNPROCESSABLE_ENTITY));
    world.kinesis.put("orders", "k", b"[1, 2]");
    world.succeeds("run --until-caught-up --decode json-values").await;
    // Without its snapshots, the job is as it would be after a crash.
    std::fs::remove_dir_all(world.path("state/subtasks/0")).unwrap();
    world.succeeds("run --until-caught-up").await.saying(&["source.decode has changed"]);
    let parked = world.succeeds("sideline list --json").await.lines();
    assert!(parked.iter().map(|line| &line["data"]).eq(["1", "2", "[1, 2]"]));
}

#[tokio::test]
async fn tail_finds_one_keys_records_in_a_range() {
    let mut world = World::new(2).await;
    world.write(40, 10);
    let words =
        r#"tail orders --from 1d --until latest --key k1 --key k2 --filter {"data":{"n":[{"numeric":[">",1]}]}}"#;
    let after = jiff::Timestamp::now() + std::time::Duration::from_millis(100);
    let mut pairs = world.succeeds(&words.replace("latest", &after.to_string())).await.pairs();
    pairs.sort();
    assert_eq!(pairs, [("k1", 2), ("k1", 3), ("k2", 2), ("k2", 3)].map(|(key, n)| (key.into(), n)));
    world.start(r#"tail orders --until-caught-up --filter {"n":[1]}"#).exits(2).await.saying(&["go under"]);
}

#[tokio::test]
async fn a_huge_record_that_is_refused_holds_up_other_shards_only_past_the_budget_and_status_says_so() {
    for (max_buffer, is_held_up) in [("256MiB", false), ("8MiB", true)] {
        let mut world = World::with_http(2).await;
        world.settings["source"]["decode"] = json!(["zstd"]);
        world.settings["source"]["max_buffer"] = max_buffer.into();
        world.http.answer(|_| (std::time::Duration::ZERO, http::StatusCode::PAYLOAD_TOO_LARGE));
        world.kinesis.put_in_shard("orders", 0, Some("huge"), &packed(&vec![b'x'; 9 << 20]), None);
        let run = world.start("run");
        run.until_stderr("status 413").await;
        world.kinesis.put_in_shard("orders", 1, Some("large"), &packed(&vec![b'y'; 2 << 20]), None);
        let words = if is_held_up { "budget full" } else { r#"on key \"large\""# };
        until_async(words, async || world.succeeds("status --json").await.stdout().contains(words)).await;
    }
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn shards_that_wait_to_decode_a_large_record_keep_to_the_memory_bound() {
    let mut world = World::new(24).await;
    world.settings["source"]["decode"] = json!(["zstd"]);
    world.settings["source"]["max_buffer"] = "32MiB".into();
    world.settings["sink"] = json!({"type": "null"});
    let mut data: Vec<u8> = std::iter::repeat_with(|| fastrand::u8(..)).take(900_000).collect();
    data.resize(12 << 20, 0);
    let large = packed(&data);
    for shard in 0..24 {
        for data in [&packed(b"small")].into_iter().chain([&large; 8]) {
            world.kinesis.put_in_shard("orders", shard, Some("k"), data, None);
        }
    }
    let run = world.start("run");
    run.until_stderr("its state is in").await;
    until_async("two large records of each shard", async || {
        let status = world.json("status --json").await;
        status["shards"].as_array().unwrap().iter().all(|shard| shard["next_offset"].as_u64() >= Some(3))
    })
    .await;
    assert!(run.peak_mebibytes() < 32 + 128, "{} MiB", run.peak_mebibytes());
}

#[tokio::test]
async fn an_aggregate_whose_last_member_is_empty_is_read_to_its_end() {
    let world = World::new(1).await;
    world.kinesis.put("orders", "k", &aggregate(&[("k".into(), b"[1]".into()), ("k".into(), b"[]".into())]));
    assert_eq!(world.succeeds("run --until-caught-up --decode json-values").await.of_type("record").len(), 1);
    assert_eq!(world.succeeds("run --until-caught-up").await.of_type("record").len(), 0);
}
