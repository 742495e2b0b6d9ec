use std::io::Write;
use std::process::Stdio;

use serde_json::{Value, json};

use super::World;
use crate::support::orders::aggregate;
use crate::support::process::Process;

#[tokio::test]
async fn a_reset_asks_first_then_stops_the_job_and_rewinds_one_stream() {
    let mut world = World::new(2).await;
    world.kinesis.create_stream("refunds", 1);
    world.kinesis.put("refunds", "r", br#"{"n": 0}"#);
    world.settings["source"]["streams"] = json!(["orders", "refunds"]);
    world.write(30, 10);
    assert_eq!(world.catch_up(3).await.concat().len(), 31);
    let running = world.start("run");
    running.until_stdout("snapshot").await;

    for (answer, code) in [("n\n", 1), ("y\n", 0)] {
        let mut reset =
            Process::start(world.command("state reset --to trim-horizon --stream orders").stdin(Stdio::piped()));
        reset.child.stdin.take().unwrap().write_all(answer.as_bytes()).unwrap();
        reset.exits(code).await.saying(&["from the oldest record", "1 running subtask"]);
        assert_eq!(world.json("state show --json").await["generation"], 1 - code);
    }
    running.exits(3).await.saying(&["reset"]);
    world.written.assert_once_each(&world.catch_up(2).await.concat());
    world.succeeds("state show").await.saying(&["generation 1", "refunds"]);
}

#[tokio::test]
async fn what_kills_in_the_middle_of_writes_leave_in_the_folder_is_pruned() {
    let mut world = World::new(1).await;
    world.catch_up(1).await;
    let folder = world.path("state/subtasks/0");
    let files = || std::fs::read_dir(&folder).unwrap().map(|file| file.unwrap().file_name().into_string().unwrap());
    let last: u64 = files().max().unwrap().trim_end_matches(".json").parse().unwrap();
    // One kill came just after its snapshot was in place, and two before.
    for (id, attempt) in [(last, 1), (last + 1, 1), (last + 1, 2)] {
        std::fs::write(folder.join(format!("{id:020}.json#{attempt}")), "{\"format\": 1, \"sub").unwrap();
    }
    world.write(5, 5);
    world.written.assert_once_in_order(&world.catch_up(1).await.concat());
    world.catch_up(1).await;
    assert_eq!(files().count(), 2, "{:?}", files().collect::<Vec<_>>());
}

#[tokio::test]
async fn a_changed_start_gets_a_warning_and_moves_nothing() {
    let mut world = World::new(1).await;
    world.catch_up(1).await;
    world.write(5, 5);
    world.written.assert_once_each(
        &world.succeeds("run --until-caught-up --from latest").await.saying(&["WARN", "source.from"]).pairs(),
    );
}

#[tokio::test]
async fn what_state_show_prints_is_imported_into_another_store() {
    let mut world = World::new(2).await;
    world.write(40, 10);
    world.kinesis.split("orders", 0);
    let mut pairs = world.catch_up(1).await.concat();
    std::fs::write(world.path("shown.json"), format!("\u{feff}{}", world.succeeds("state show --json").await.stdout()))
        .unwrap();
    world.settings["state"] = "elsewhere/../another".into();
    std::fs::create_dir(world.path("elsewhere")).unwrap();
    world.write(40, 10);
    world.start("state import shown.json").exits(2).await.saying(&["ended", "--yes"]);
    world.succeeds("state import shown.json --yes").await;
    pairs.extend(world.catch_up(2).await.concat());
    world.written.assert_once_in_order(&pairs);
}

fn lease(key: &str, checkpoint: &str, part: u32) -> Value {
    json!({"leaseKey": {"S": key}, "checkpoint": {"S": checkpoint}, "checkpointSubSequenceNumber": {"N": part.to_string()}, "leaseCounter": {"N": "7"}})
}

#[tokio::test]
async fn a_kcl_lease_table_is_imported_without_a_gap() {
    for prefix in ["", "123456789012:orders:1700000000:"] {
        let mut world = World::new(5).await;
        let long_ago = Some(jiff::Timestamp::now().as_millisecond() - 60_000);
        let put =
            |shard: usize, key: &str| world.kinesis.put_in_shard("orders", shard, Some(key), br#"{"n": 0}"#, long_ago);
        for (shard, key) in [
            (0, "in a parent without a lease"),
            (1, "in an ended shard"),
            (2, "before latest"),
            (3, "at the horizon"),
            (4, "at a timestamp"),
        ] {
            put(shard, key);
        }
        world.kinesis.merge("orders", 0, 1);
        let inside = world.kinesis.put_in_shard("orders", 5, Some("a"), &aggregate(&world.written.batch(4, 4)), None);
        let checkpoints = [(1, "SHARD_END"), (2, "LATEST"), (3, "TRIM_HORIZON"), (4, "AT_TIMESTAMP"), (5, &inside)];
        let items =
            checkpoints.map(|(shard, checkpoint)| lease(&format!("{prefix}shardId-{shard:012}"), checkpoint, 1));
        std::fs::write(
            world.path("leases.json"),
            json!({"Items": items, "Count": 5, "ScannedCount": 5, "ConsumedCapacity": null}).to_string(),
        )
        .unwrap();
        world.succeeds("state import leases.json --yes").await;
        world.kinesis.put_in_shard("orders", 2, Some("after latest"), br#"{"n": 0}"#, None);
        let mut keys: Vec<_> = world.catch_up(2).await.concat().into_iter().map(|(key, _)| key).collect();
        keys.sort();
        assert_eq!(keys, ["after latest", "at a timestamp", "at the horizon", "k2", "k3"]);
    }
}

#[tokio::test]
async fn a_faulty_import_changes_nothing() {
    let world = World::new(1).await;
    let shard = "shardId-000000000000";
    for (file, words) in [
        (json!({"Items": [lease(shard, "soon", 0)]}), "not a sequence number"),
        (json!({"Items": [lease(shard, "1", 0), lease(shard, "2", 0)]}), "twice"),
        (json!({"Items": [lease(shard, "1", 0)], "LastEvaluatedKey": {}}), "one page"),
        (json!({"Items": [lease("shardId-000000000077", "1", 0)]}), "none of the file's shards"),
        (json!({"Items": []}), "no position"),
        (json!({"shards": [{"stream": "orders", "shard": shard, "sequence": 4.96e55}]}), "shards[0].sequence"),
        (json!({"shards": [], "streams": [{"stream": "orders", "start": 1u64 << 50}]}), "in the future"),
        (json!({"shards": [{"stream": "a b", "shard": shard, "sequence": null}]}), "not a stream's name"),
        (json!([]), "neither"),
    ] {
        std::fs::write(world.path("import.json"), file.to_string()).unwrap();
        world.start("state import import.json --yes").exits(2).await.saying(&[words]);
    }
    assert!(!world.path("state").exists());
}

#[tokio::test]
async fn a_position_that_the_service_refuses_is_reported_not_skipped_to() {
    let mut world = World::new(1).await;
    world.write(3, 3);
    std::fs::write(
        world.path("leases.json"),
        json!({"Items": [lease("shardId-000000000000", &"9".repeat(56), 0)]}).to_string(),
    )
    .unwrap();
    world.succeeds("state import leases.json --yes").await;
    world.start("run").exits(1).await.saying(&["refuses the stored position", "state reset"]);
}

#[tokio::test]
async fn a_job_restores_from_the_state_of_format_1() {
    let mut world = World::new(2).await;
    let fixture = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/state-format-1");
    assert!(
        std::process::Command::new("cp").arg("-R").arg(fixture).arg(world.path("state")).status().unwrap().success()
    );
    world.start("run").exits(4).await.saying(&["recreated"]);
    world.settings["sink"] = world.http.sink();
    world.succeeds("sideline replay --all").await;
    assert_eq!(world.http.accepted(), [("k1".into(), 1), ("k1".into(), 2)]);
}

#[tokio::test]
async fn an_import_keeps_what_was_settled_past_a_position() {
    let mut world = World::with_http(1).await;
    world.write(40, 4);
    world.http.status(|key, _| if key == "k0" { 500 } else { 200 });
    let run = world.start("run");
    world.http.until_accepted(30).await;
    run.stop().await;
    std::fs::write(world.path("shown.json"), world.succeeds("state show --json").await.stdout()).unwrap();
    world.succeeds("state import shown.json --yes").await;
    world.http.status(|_, _| 200);
    world.catch_up(1).await;
    world.written.assert_once_in_order(&world.http.accepted());
}
