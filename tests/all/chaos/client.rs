//! The client protocol under chaos, with a fleet of real processes. A seed fixes the disturbances, but not their timing.

use std::collections::BTreeSet;

use serde_json::json;
use shardmux::emulator::Emulator;

use crate::support::client::{Client, failed, handled};
use crate::support::orders::{Pair, Written, assert_key_order};
use crate::support::process::Site;
use crate::support::{ms, until};

/// Handles the start of each batch that waits, and then finishes it, hands it back or fails.
fn answer(client: &mut Client, random: &mut fastrand::Rng, journal: &mut Vec<Pair>) {
    while let Some(batch) = client.try_batch() {
        let count = if random.u8(..4) == 0 { random.usize(..batch.pairs.len()) } else { batch.pairs.len() };
        journal.extend_from_slice(&batch.pairs[..count]);
        client.send(&handled(b'P', batch.call, count / 2));
        let has_failed = count < batch.pairs.len() && random.u8(..3) == 0;
        client.send(&if has_failed { failed(batch.call, count) } else { handled(b'D', batch.call, count) });
    }
}

async fn run(mode: &str, has_kills: bool, seed: u64) {
    let mut random = fastrand::Rng::with_seed(seed);
    let kinesis = Emulator::start().await.unwrap();
    kinesis.create_stream("orders", 2);
    let mut site = Site::new(kinesis.url(), "orders");
    site.settings["sink"] = json!({"type": "client", "mode": mode});
    site.settings["subtask"] = json!({"index": "any", "parallelism": 3});
    site.settings["fleet"] = json!({"heartbeat": "1s"});
    site.settings["dmux"] = json!({"batch_size": 4, "batch_per_key": 2});
    let start = || Client::start(site.command("run"), 1);
    let mut members = vec![start(), start()];
    let (mut written, mut journal, mut splits) = (Written::default(), Vec::new(), 0);
    for _ in 0..100 {
        for (key, data) in written.batch(random.usize(..10), 12) {
            kinesis.put("orders", &key, &data);
        }
        for member in &mut members {
            answer(member, &mut random, &mut journal);
        }
        match random.u8(..60) {
            0..2 if has_kills => drop(members.remove(0)),
            2..5 => drop(members.remove(0).disconnect().await),
            5..7 => {
                kinesis.split("orders", splits);
                splits += 1;
            }
            _ => {}
        }
        members.resize_with(2, start);
        tokio::time::sleep(ms(random.u64(..60))).await;
    }
    until("all records", || {
        for member in &mut members {
            answer(member, &mut random, &mut journal);
        }
        journal.iter().collect::<BTreeSet<_>>().len() == written.pairs.len()
    })
    .await;
    assert_key_order(&journal);
    if has_kills { written.assert_complete(&journal) } else { written.assert_once_each(&journal) }
}

#[tokio::test]
async fn programs_that_hand_back_fail_and_end_lose_and_reorder_nothing_and_repeat_only_after_kills() {
    for seed in super::seeds().step_by(100) {
        println!("CHAOS_SEEDS={seed}..{}", seed + 1);
        tokio::join!(run("shard", false, seed), run("key", false, seed));
        tokio::join!(run("shard", true, seed), run("key", true, seed));
    }
}
