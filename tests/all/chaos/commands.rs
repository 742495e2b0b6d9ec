//! The operator's commands that change a job: resets, and switches between the keyed sink and the archive.

use serde_json::json;
use shardmux::StartFrom;
use shardmux::test_support;
use tokio::time::sleep;

use super::faults::Wiring;
use crate::support::ms;

/// A subtask finds its fence at its next snapshot, and pauses after `snapshots.max_age` without one.
const TIME_TO_NOTICE: i64 = 5000;

/// Rewinds the job. It never skips a record that the present sink lacks, so that none counts as lost.
pub async fn reset(wiring: Wiring) {
    let world = &wiring.world;
    if let Some(table) = &world.table {
        table.discard_backup();
    }
    let listing = world.stream.listing();
    let first_owed = world.checker.lock().first_owed(&world.stream, world.is_archiving());
    let to = first_owed.unwrap_or(listing.time).min(listing.time) - fastrand::i64(0..5000);
    let store = wiring.store();
    until_done(&wiring, || test_support::reset(&store, "orders", &listing, StartFrom::At(to))).await;
}

pub async fn switch_sink(wiring: Wiring) {
    let world = &wiring.world;
    let to_archive = !world.is_archiving();
    let sink = if to_archive { world.lake.sink.clone() } else { json!({"type": "null"}) };
    let store = wiring.store();
    until_done(&wiring, || test_support::switch_sink(&store, &sink, world.stream.now())).await;
    world.switch_sink(to_archive);
}

/// A command that fails is run again, as its message says.
async fn until_done<F: Future<Output = shardmux::Result<()>>>(wiring: &Wiring, command: impl Fn() -> F) {
    wiring.world.checker.lock().fenced_until = i64::MAX;
    while command().await.is_err() {
        sleep(ms(500)).await;
    }
    wiring.world.checker.lock().fenced_until = wiring.world.stream.now() + TIME_TO_NOTICE;
}
