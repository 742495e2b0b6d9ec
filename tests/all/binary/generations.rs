//! A reset changes the generation of its own streams, and of no other.

use std::collections::BTreeMap;

use serde_json::json;

use super::World;

impl World {
    /// Writes a record to each stream and catches up. Gives the generation that each stream's requests carried.
    async fn generations_sent(&mut self) -> BTreeMap<String, String> {
        for stream in ["orders", "refunds"] {
            self.kinesis.put(stream, "k", br#"{"n": 0}"#);
        }
        self.http.received.lock().requests.clear();
        self.catch_up(1).await;
        let of_request = |request: crate::support::receiver::Request| {
            let stream = request.head.uri.path().split('/').nth(2).unwrap().to_owned();
            (stream, request.head.headers["x-shardmux-generation"].to_str().unwrap().to_owned())
        };
        self.http.requests().into_iter().map(of_request).collect()
    }

    fn stored_generation(&self, number: u64) -> serde_json::Value {
        let text = std::fs::read(self.path(&format!("state/generations/{number:020}.json"))).unwrap();
        serde_json::from_slice(&text).unwrap()
    }
}

#[tokio::test]
async fn each_stream_keeps_the_generation_of_its_own_last_reset() {
    let mut world = World::with_http(1).await;
    world.kinesis.create_stream("refunds", 1);
    world.settings["source"]["streams"] = json!(["orders", "refunds"]);
    world.generations_sent().await;
    for (number, flags, expected, format) in [
        (1, "--stream refunds", ["0", "1"], 2),
        (2, "--stream refunds", ["0", "2"], 2),
        (3, "--stream orders", ["3", "2"], 2),
        (4, "", ["4", "4"], 1),
    ] {
        world.succeeds(&format!("state reset --to trim-horizon --yes {flags}")).await;
        assert!(world.generations_sent().await.values().eq(expected), "generation {number}");
        assert_eq!(world.stored_generation(number)["format"], format);
    }
}

#[tokio::test]
async fn a_reset_of_format_1_counts_for_every_stream() {
    let mut world = World::with_http(1).await;
    world.kinesis.create_stream("refunds", 1);
    world.settings["source"]["streams"] = json!(["orders", "refunds"]);
    world.generations_sent().await;
    world.succeeds("state reset --to trim-horizon --yes --stream refunds").await;
    let mut stored = world.stored_generation(1);
    stored["format"] = 1.into();
    stored["streams"]
        .as_array_mut()
        .unwrap()
        .iter_mut()
        .for_each(|start| drop(start.as_object_mut().unwrap().remove("generation")));
    std::fs::write(world.path(&format!("state/generations/{:020}.json", 1)), stored.to_string()).unwrap();
    assert!(world.generations_sent().await.values().eq(["1", "1"]));
}
