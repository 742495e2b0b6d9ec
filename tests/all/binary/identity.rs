//! A state belongs to one job.

use serde_json::json;

use super::World;
use crate::support::process::Process;
use crate::support::s3::Fault;
use crate::support::{lake, ms, until};

fn markers(world: &World) -> usize {
    let entries = walkdir::WalkDir::new(world.path("lake")).into_iter().flatten();
    entries.filter(|entry| entry.file_name() == "_SUCCESS").count()
}

#[tokio::test]
async fn another_sink_is_refused_until_the_job_is_switched_to_it() {
    let mut world = World::new(2).await;
    world.write(10, 5);
    let mut delivered = world.catch_up(1).await.concat();
    world.settings["sink"] = world.http.sink();
    world.write(10, 5);
    for command in ["run --until-caught-up", "check"] {
        world.start(command).exits(2).await.saying(&["stdout", "http", "--state", "switch-sink"]);
    }
    world.start("state switch-sink").exits(2).await.saying(&["--yes"]);
    assert!(world.http.requests().is_empty());

    world.succeeds("state switch-sink --yes").await;
    world.catch_up(1).await;
    delivered.extend(world.http.accepted());
    world.written.assert_once_in_order(&delivered);
    world.start("run --sink stdout").exits(2).await;
}

#[tokio::test]
async fn an_endpoint_counts_only_in_the_default_state_and_its_secrets_are_not_stored() {
    let world = World::new(1).await;
    let run = |flags: &str, path: &str| {
        let sink = format!("http://user:dummy-secret@{}/{path}?key=dummy-secret", world.http.address);
        Process::start(&mut world.bare(&format!("run --stream orders --until-caught-up --sink {sink} {flags}")))
    };
    run("", "billing").exits(0).await;
    run("", "shipping").exits(2).await.saying(&["another path"]);
    run("--state named", "billing").exits(0).await;
    run("--state named", "shipping").exits(0).await;
    let stored = lake::files(&world.path("shardmux-state")).into_values().flatten().collect();
    assert!(!String::from_utf8(stored).unwrap().contains("dummy-secret"));
}

#[tokio::test]
async fn other_streams_and_namesakes_are_refused_and_end_no_running_job() {
    let mut world = World::new(1).await;
    world.kinesis.create_stream("refunds", 1);
    let run = world.start("run");
    run.until_stdout("snapshot").await;
    world.start("run --stream refunds").exits(2).await.saying(&["orders", "refunds"]);
    world.put("still-running");
    run.until_stdout("still-running").await;
    run.stop().await;
    world.succeeds("run --until-caught-up --stream orders --stream refunds").await;

    for (path, body) in lake::files(&world.path("state/job")) {
        let moved = String::from_utf8(body).unwrap().replace("us-east-1", "eu-west-1");
        std::fs::write(world.path("state/job").join(path), moved).unwrap();
    }
    for command in ["run", "state reset --to latest --yes"] {
        world.start(command).exits(2).await.saying(&["eu-west-1", "us-east-1"]);
    }
}

#[tokio::test]
async fn a_switch_ends_the_subtasks_of_the_old_sink() {
    let world = World::new(1).await;
    let run = world.start("run");
    run.until_stdout("snapshot").await;
    world.succeeds("state switch-sink --sink null --yes").await.saying(&["running", "subtask"]);
    run.exits(3).await;
}

#[tokio::test]
async fn parked_keys_are_never_left_behind_by_a_switch_or_an_import() {
    let mut world = World::with_http(1).await;
    world.settings["dmux"] = json!({"sideline": {"sideline_response_codes": [422]}});
    world.http.status(|_, _| 422);
    world.put("bad");
    world.catch_up(1).await;
    world.settings["dmux"] = json!({});
    world.start("state switch-sink --sink archive:lake --yes").exits(2).await.saying(&["1 parked key", "replay"]);
    let shown = world.json("state show --json").await;
    assert_eq!(shown["parked_keys"], 1);
    std::fs::write(world.path("shown.json"), shown.to_string()).unwrap();
    world.start("state import shown.json --state other --yes").exits(2).await.saying(&["replay them first"]);
    world.succeeds("state import shown.json --yes").await;
}

#[tokio::test]
async fn a_partition_whose_records_went_elsewhere_is_not_marked() {
    for resets_meanwhile in [false, true] {
        let mut world = World::with_archive(1, json!({"partition": "%Y%m%d%H%M"})).await;
        let minute = (jiff::Timestamp::now().as_millisecond() / 60_000 - 10) * 60_000;
        let time = |seconds: i64| jiff::Timestamp::from_millisecond(minute + seconds * 1000).unwrap();
        for seconds in [10, 30, 50, 150] {
            let data = world.written.next("k").to_string();
            world.kinesis.put_in_shard("orders", 0, Some("k"), data.as_bytes(), Some(time(seconds).as_millisecond()));
        }
        world.succeeds(&format!("run --until {}", time(20))).await;
        world.succeeds("state switch-sink --sink null --yes").await;
        world.succeeds(&format!("run --sink null --until {}", time(40))).await;
        if resets_meanwhile {
            world.succeeds(&format!("state reset --to {} --yes", time(40))).await;
        }
        world.succeeds("state switch-sink --yes").await;
        world.catch_up(1).await;
        assert_eq!((lake::pairs(&world.path("lake")).len(), markers(&world)), (3, 1));
    }
}

#[tokio::test]
async fn a_job_that_takes_an_archive_over_from_an_earlier_start_stores_all_that_it_reads() {
    let mut world = World::with_archive(1, json!({"partition": "all"})).await;
    world.put_minutes_ago("early", 30);
    world.put("late");
    world.succeeds("run --until-caught-up --from 10m").await;
    std::fs::remove_dir_all(world.path("lake/_shardmux")).unwrap();
    world.succeeds("run --until-caught-up --state another").await;
    world.written.assert_complete(&lake::pairs(&world.path("lake")));
}

#[tokio::test]
async fn the_layout_does_not_change_while_a_write_of_a_replaced_process_may_still_land() {
    let (mut world, s3) = World::with_archive_on_s3(json!({"partition": "old", "roll_interval": "50ms"})).await;
    s3.on_request(|request| request.path.ends_with(".jsonl").then(|| Fault::Delay(ms(600_000))));
    world.put("k");
    let frozen = world.start("run");
    until("its write", || s3.count(|request| request.path.ends_with(".jsonl")) > 0).await;
    frozen.freeze();
    s3.on_request(|_| None);
    // This run stops cleanly, but before the record of the frozen write.
    world.succeeds("run --until 1h").await;
    world.settings["sink"]["partition"] = "new".into();
    world.start("run --until-caught-up").exits(2).await.saying(&["may still write"]);

    world.settings["sink"]["partition"] = "old".into();
    world.catch_up(1).await;
    world.settings["sink"]["partition"] = "new".into();
    world.catch_up(1).await;
    assert_eq!(s3.paths(|path| path.ends_with(".jsonl")).len(), 1);
}
