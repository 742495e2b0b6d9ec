//! Rare orders of events that a long run once found. Each is played step by step, so it depends on no random draw.

use std::sync::Arc;

use shardmux::ErrorKind;
use tokio::time::{Instant, sleep};

use super::job::{Job, SinkKind};
use crate::support::{ms, seeded};

/// One subtask that has taken records into its archive's open files, and cannot store them.
async fn archive_with_open_files(crashes: bool) -> Job {
    let mut job = Job::new(crashes, false, SinkKind::Archive, None);
    job.parallelism = 1;
    let sink = &mut Arc::get_mut(&mut job.world).unwrap().lake.sink;
    sink["roll_size"] = "1MiB".into();
    sink["roll_interval"] = "4s".into();
    job.world.stream.write(20, 12);
    job.revive();
    sleep(ms(2000)).await;
    *job.world.sink_down_until.lock() = Instant::now() + ms(12_000);
    job
}

#[test]
fn a_subtask_whose_archive_is_slow_to_close_is_not_taken_for_dead() {
    seeded(0, async {
        let mut job = archive_with_open_files(false).await;
        // Subtask 1 starts, and would fence a silent subtask 0 to get its shard.
        job.parallelism = 2;
        job.revive();
        let began = Instant::now();
        job.stop(0);
        job.exit_of(0).await.unwrap();
        assert!(began.elapsed() > ms(10_000));
        job.calm_down().await.unwrap();
    });
}

#[test]
fn an_archive_that_is_frozen_past_its_drain_timeout_loses_nothing() {
    seeded(0, async {
        let mut job = archive_with_open_files(true).await;
        job.stop(0);
        job.power(0).freeze(30_000);
        let kind = job.exit_of(0).await.unwrap_err().kind();
        assert_eq!(kind, ErrorKind::DrainTimeout);
        job.calm_down().await.unwrap();
    });
}

#[test]
fn a_replaced_subtask_reads_nothing_while_its_last_deliveries_end() {
    seeded(0, async {
        let mut job = Job::steady(1);
        job.revive();
        *job.world.sink_hangs_until.lock() = Instant::now() + ms(20_000);
        job.world.stream.write(2, 2);
        sleep(ms(2000)).await;
        let power = job.power(0);
        let replaced = job.start(0).unwrap();
        assert_eq!(replaced.task.await.unwrap().unwrap_err().kind(), ErrorKind::Replaced);
        let since_last_read = power.last_read.lock().unwrap().elapsed();
        assert!(since_last_read >= ms(1900), "it read until {since_last_read:?} before its exit");
        job.calm_down().await.unwrap();
    });
}
