//! Lease tables as they really are, and imports that must hide no loss.

use serde_json::{Value, json};

use super::World;
use crate::support::process::Process;

const SHARD: &str = "shardId-000000000000";

fn lease(key: &str, checkpoint: &str) -> Value {
    json!({"leaseKey": {"S": key}, "checkpoint": {"S": checkpoint}})
}

impl World {
    fn import(&self, file: impl ToString) -> Process {
        std::fs::write(self.path("file"), file.to_string()).unwrap();
        self.start("state import file --yes")
    }

    async fn position(&self) -> Value {
        self.json("state show --json").await["shards"][0]["sequence"].take()
    }
}

#[tokio::test]
async fn a_table_is_read_in_each_shape_that_tools_save_it_in() {
    let world = World::new(1).await;
    let sequence = world.kinesis.put("orders", "k", b"{}");
    let item = lease(SHARD, &sequence);
    let worker = json!({"entityType": {"S": "WORKER"}, "wid": {"S": "a"}});
    for file in [
        format!("{}\r\n{}\r\n", json!({"Item": worker}), json!({"Item": item})),
        format!("{item}\n"),
        json!([{"leaseKey": SHARD, "checkpoint": sequence, "checkpointSubSequenceNumber": 0}]).to_string(),
        format!("{}{}", json!({"Items": [item], "LastEvaluatedKey": {}}), json!({"Items": []})),
    ] {
        std::fs::remove_dir_all(world.path("state")).ok();
        assert_eq!(world.import(&file).exits(0).await.stderr(), "");
        assert_eq!(world.position().await, sequence, "{file}");
    }
    let csv = format!("\"leaseKey\",\"checkpoint\"\n{SHARD},4.96E+55\n");
    world.import(csv).exits(2).await.saying(&["CSV", "aws dynamodb scan"]);
    world
        .import(format!("{{\"Items\": [{}{{}}]}}", "{},".repeat(300_000)))
        .exits(2)
        .await
        .saying(&["more than 200000"]);
}

#[tokio::test]
async fn an_end_for_an_open_shard_is_refused_and_an_expired_checkpoint_is_named() {
    let world = World::new(1).await;
    let shown = json!({"shards": [{"stream": "orders", "shard": SHARD, "sequence": null, "ended": true}]});
    for file in [json!({"Items": [lease(SHARD, "SHARD_END")]}), shown] {
        world.import(file).exits(2).await.saying(&[SHARD, "is open"]);
    }
    let expired = world.kinesis.put("orders", "k", b"{}");
    world.kinesis.trim("orders", 0);
    world.kinesis.put("orders", "k", b"{}");
    world.import(json!({"Items": [lease(SHARD, &expired)]})).exits(0).await.saying(&[SHARD, "may have expired"]);
}

#[tokio::test]
async fn leases_of_deleted_and_earlier_streams_are_left_out() {
    let mut world = World::new(1).await;
    let sequence = world.kinesis.put("orders", "k", b"{}");
    world.succeeds("state reset --to trim-horizon --yes").await;
    let created = world.json("state show --json").await["streams"][0]["created"].as_i64().unwrap() / 1000;
    let file = json!({"Items": [
        lease(&format!("123456789012:orders:1500000000:{SHARD}"), "SHARD_END"),
        lease(&format!("123456789012:orders:{created}:{SHARD}"), &sequence),
        lease(&format!("123456789012:retired:{created}:{SHARD}"), "LATEST"),
    ]});
    for streams in [json!(["orders"]), json!([])] {
        world.settings["source"]["streams"] = streams;
        world.import(&file).exits(0).await.saying(&["retired", "earlier stream"]);
        assert_eq!(world.position().await, sequence);
    }
}

#[tokio::test]
async fn the_dynamodb_adapters_keys_are_matched_with_the_streams_arn() {
    let world = World::with_table().await;
    let sequence = world.kinesis.put("orders", "k", b"{}");
    let key =
        |label| format!("123456789012:us-east-1$123456789012$orders${label}:1:shardId-00000001767225600000-00000000");
    let items =
        [lease(&key("2020-01-01T00_00_00.000"), "SHARD_END"), lease(&key("2026-01-01T00_00_00.000"), &sequence)];
    world.import(json!({"Items": items})).exits(0).await.saying(&["2020-01-01"]);
    assert_eq!(world.position().await, sequence);
}

#[tokio::test]
async fn moved_state_still_knows_that_it_is_too_old() {
    let mut world = World::new(1).await;
    world.put("k");
    world.catch_up(1).await;
    let mut shown = world.json("state show --json").await;
    shown["times"][0]["through"] = (shown["times"][0]["through"].as_i64().unwrap() - 48 * 3_600_000).into();
    world.import(shown).exits(0).await.saying(&[SHARD, "may have expired"]);
    world.start("run").exits(4).await.saying(&[SHARD]);
}
