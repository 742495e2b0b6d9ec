//! A whole job on virtual time, under seeded faults, watched by a checker that shares no code with the product.
//!
//! `CHAOS_SEEDS=17..18` replays one seed, and `CHAOS_SEEDS=0..2000` is a very long run. `CHAOS_STEP=5` takes
//! every fifth, which keeps to one kind of sink. `RUST_LOG=debug` shows what happens.

mod archive;
mod checker;
mod client;
mod commands;
mod faults;
mod handlers;
mod job;
mod scripted;
mod table;

use std::ops::Range;

use self::job::{Bug, Job, SinkKind};
use crate::support::{is_long_run, ms, seeded};

const STEPS: usize = 150;

fn seeds() -> Range<u64> {
    let Ok(range) = std::env::var("CHAOS_SEEDS") else { return 0..if is_long_run() { 60 } else { 10 } };
    let (start, end) = range.split_once("..").expect("CHAOS_SEEDS is like 0..2000");
    start.parse().unwrap()..end.parse().unwrap()
}

/// Gives the order of deliveries, or the first broken promise.
fn run(seed: u64, bug: Option<Bug>) -> Result<Vec<String>, String> {
    seeded(seed, async {
        // Every third seed has no crash, so that any repeat is a fault.
        let is_fleet = match bug {
            Some(bug) => matches!(bug, Bug::DeliversWithoutBeats | Bug::SeesNoPeers),
            None => seed % 4 >= 2,
        };
        let sink = match bug {
            Some(Bug::OverwritesFiles | Bug::TrustsATakenName | Bug::MisreadsEnds | Bug::MarksTooSoon) => {
                SinkKind::Archive
            }
            Some(Bug::ComparesNoPosition | Bug::ComparesNoParent | Bug::CommitsRowsApart | Bug::HidesARestore) => {
                SinkKind::Table
            }
            Some(Bug::KeepsDiscardedRows) => SinkKind::StagingTable,
            None if seed % 5 == 1 => SinkKind::StagingTable,
            None if seed % 5 == 4 => SinkKind::Archive,
            None if seed % 5 == 3 => SinkKind::Table,
            _ => SinkKind::Keyed,
        };
        let crashes = !seed.is_multiple_of(3);
        let mut job = Job::new(crashes, is_fleet, sink, bug);
        // A reset repeats records, and so does a switch while the job runs.
        job.has_commands = match bug {
            Some(bug) => crashes && matches!(bug, Bug::MixesGenerations | Bug::ForgetsTheSwitch),
            None => crashes && seed % 7 < 3,
        };
        if bug == Some(Bug::FencesNobody) {
            job.rescale_past_a_frozen_subtask().await;
            return job.calm_down().await;
        }
        job.world.set_stormy(true);
        for _ in 0..STEPS {
            job.revive();
            for _ in 0..fastrand::usize(..8) {
                job.world.stream.put(&format!("k{}", fastrand::u8(..12)));
            }
            job.disturb();
            tokio::time::sleep(ms(fastrand::u64(..600))).await;
            job.world.checker.lock().verdict()?;
        }
        let trace = job.calm_down().await?;
        if seed % 11 < 3 || bug == Some(Bug::HidesStalls) {
            job.hang().await?;
            return job.deliver_the_rest().await;
        }
        Ok(trace)
    })
}

#[test]
fn the_promises_hold_under_chaos() {
    let filter = tracing_subscriber::EnvFilter::from_default_env();
    let _logs = tracing::subscriber::set_default(
        tracing_subscriber::fmt().with_env_filter(filter).without_time().with_test_writer().finish(),
    );
    let step = std::env::var("CHAOS_STEP").map_or(1, |step| step.parse().unwrap());
    let failures: Vec<_> = seeds()
        .step_by(step)
        .filter_map(|seed| run(seed, None).err().map(|broken| format!("CHAOS_SEEDS={seed}..{}: {broken}", seed + 1)))
        .collect();
    assert!(failures.is_empty(), "{} seeds failed:\n{}", failures.len(), failures.join("\n"));
}

#[test]
fn a_seed_replays_exactly() {
    // A fleet writes seed 2 to a keyed sink and seed 3 to a table. Seed 4 has an archive.
    let traces = [2, 3, 4].map(|seed| run(seed, None).unwrap());
    assert!(traces[0].len() > 300 && traces[0] != traces[1]);
    assert!(traces == [2, 3, 4].map(|seed| run(seed, None).unwrap()));
}

#[test]
#[ignore = "it searches many seeds; CI runs it"]
fn the_checker_catches_planted_bugs() {
    for (bug, expected) in [
        (Bug::StoresFetchedPosition, "lost"),
        (Bug::IgnoresLineage, "order"),
        (Bug::IgnoresKeys, "order"),
        (Bug::WatermarkRunsAhead, "early watermark"),
        (Bug::ForgetsSettledRanges, "repeat"),
        (Bug::SidelineStoresNothing, "lost"),
        (Bug::FencesNobody, "two readers"),
        (Bug::DeliversWithoutBeats, "not the holder"),
        (Bug::SeesNoPeers, "not the holder"),
        (Bug::OverwritesFiles, "changed"),
        (Bug::TrustsATakenName, "early marker"),
        (Bug::MisreadsEnds, "twice"),
        (Bug::MarksTooSoon, "early marker"),
        (Bug::MixesGenerations, "two records"),
        (Bug::ForgetsTheSwitch, "early marker"),
        (Bug::ComparesNoPosition, "twice"),
        (Bug::ComparesNoParent, "order"),
        (Bug::CommitsRowsApart, "twice"),
        (Bug::HidesARestore, "order"),
        (Bug::KeepsDiscardedRows, "twice"),
        (Bug::HidesStalls, "silent"),
    ] {
        let is_caught =
            (0..100).filter_map(|seed| run(seed, Some(bug)).err()).any(|broken| broken.starts_with(expected));
        assert!(is_caught, "{bug:?} was never caught as {expected}");
    }
}

/// The parent's owner dies just before, and just after, each of its store requests from the split until the children run.
#[test]
fn a_kill_at_any_store_request_around_a_shards_end_loses_and_reorders_nothing() {
    let half_requests = (0..90).step_by(if is_long_run() { 1 } else { 11 });
    for (victim, half_request) in half_requests.flat_map(|half_request| [(0, half_request), (1, half_request)]) {
        let outcome = seeded(half_request, async {
            let mut job = Job::steady(2);
            job.world.stream.write(60, 12);
            job.revive();
            tokio::time::sleep(ms(1500)).await;
            job.world.stream.write(60, 12);
            job.world.stream.merge(0, 1);
            job.world.stream.write(60, 12);
            job.world.stream.split(2);
            job.world.stream.write(60, 12);
            let power = job.power(victim);
            power.cut_after(half_request);
            crate::support::until("the kill", || power.is_off()).await;
            job.kill(victim);
            job.calm_down().await
        });
        assert!(outcome.is_ok(), "subtask {victim} killed at half request {half_request}: {outcome:?}");
    }
}
