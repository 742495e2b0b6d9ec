//! The KCL and Lambda sinks under chaos. Their children are real processes, so this runs the binary on real time.
//!
//! A seed fixes the disturbances, but not how they fall among the processes.

use std::collections::BTreeSet;

use serde_json::json;
use shardmux::emulator::Emulator;

use crate::support::children::Plan;
use crate::support::orders::{Written, assert_key_order};
use crate::support::process::Site;
use crate::support::{ms, until};

const STEPS: usize = 40;

async fn run(kind: &str, seed: u64) {
    let mut random = fastrand::Rng::with_seed(seed);
    let kinesis = Emulator::start().await.unwrap();
    kinesis.create_stream("orders", 2);
    let mut site = Site::new(kinesis.url(), "orders");
    site.settings["sink"] = Plan { frailty: Some(300), ..Plan::default() }.sink(kind);
    site.settings["subtask"] = json!({"index": "any", "parallelism": 3});
    site.settings["fleet"] = json!({"heartbeat": "500ms"});
    let mut members = vec![site.start("run"), site.start("run")];
    let mut written = Written::default();
    let mut splits = 0;
    for _ in 0..STEPS {
        for (key, data) in written.batch(random.usize(..40), 12).iter() {
            kinesis.put("orders", key, data);
        }
        match random.u8(..20) {
            0..2 => {
                members.remove(0).kill().await;
            }
            2..4 => {
                members[0].until_stderr("its state is in").await;
                members.remove(0).stop().await;
            }
            4..6 => {
                kinesis.split("orders", splits);
                splits += 1;
            }
            _ => {}
        }
        members.resize_with(2, || site.start("run"));
        tokio::time::sleep(ms(random.u64(..200))).await;
    }
    until("all records", || site.handled().into_iter().collect::<BTreeSet<_>>().len() == written.pairs.len()).await;
    written.assert_complete(&site.handled());
    assert_key_order(&site.handled());
}

#[tokio::test]
async fn children_that_die_in_a_fleet_that_is_killed_and_resharded_lose_and_reorder_nothing() {
    for seed in super::seeds().step_by(100) {
        println!("CHAOS_SEEDS={seed}..{}", seed + 1);
        run("kcl", seed).await;
        run("lambda", seed).await;
    }
}
