//! The stored state of each format after the first, as the release that introduced it wrote it.

use std::fmt::Write;

use shardmux::{Selection, StateStore, StoreSideline};

async fn describe(store: StateStore) -> String {
    let state = store.load().await.unwrap();
    let mut text = format!("generation {}\n", state.generation());
    for shard in state.shards() {
        let sequence = shard.sequence().map(ToString::to_string);
        writeln!(text, "{} {} {sequence:?} {}", shard.stream(), shard.shard(), shard.is_ended()).unwrap();
    }
    let note = |parked: shardmux::ParkedRecord| {
        let data = String::from_utf8_lossy(parked.record.data());
        writeln!(text, "{:?} {data} {}", parked.record.key(), parked.error).unwrap();
    };
    StoreSideline::new(store, &Default::default()).list(&Selection::all(), note).await.unwrap();
    text
}

#[tokio::test]
async fn the_state_of_format_2_opens_whole() {
    let store = StateStore::folder(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/state-format-2")).unwrap();
    assert_eq!(describe(store).await, include_str!("../../fixtures/state-format-2.txt"));
}

#[tokio::test]
async fn the_state_of_a_killed_fleet_that_decodes_opens_whole() {
    let store =
        StateStore::folder(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/fleet-format-2/state")).unwrap();
    assert_eq!(describe(store).await, include_str!("../../fixtures/fleet-format-2.txt"));
}

#[tokio::test]
async fn the_state_of_format_3_opens_whole() {
    let store =
        StateStore::folder(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/archive-format-3/state")).unwrap();
    assert_eq!(describe(store).await, include_str!("../../fixtures/archive-format-3.txt"));
}
