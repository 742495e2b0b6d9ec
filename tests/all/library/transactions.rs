//! A user's own transactional sink, through the public interface and on virtual time.

use std::collections::BTreeMap;

use shardmux::sink::{AnySink, Failure};
use shardmux::{Ending, ErrorKind, JobBuilder, StartFrom, test_support};
use tokio::time::{Instant, sleep};

use super::Job;
use crate::support::table::MemoryTable;
use crate::support::{ms, seeded, until_async};

fn builder(job: &Job, table: &MemoryTable, index: u32, parallelism: u32) -> JobBuilder {
    job.builder(index, parallelism).sink(AnySink::transactional(table.clone()))
}

async fn catch_up(job: &Job, table: &MemoryTable) -> shardmux::Result<Ending> {
    let run = async { builder(job, table, 0, 1).until_caught_up(true).start().await?.join().await };
    tokio::time::timeout(ms(600_000), run).await.expect("the job stalled")
}

async fn snapshot_text(running: &shardmux::Job) -> String {
    serde_json::to_string(&*running.fetcher().snapshot().await.unwrap()).unwrap()
}

#[test]
fn records_of_many_shards_share_a_commit_within_the_interval() {
    seeded(1, async {
        let (job, table) = (Job::new(4), MemoryTable::default());
        job.stream.write(100, 20);
        let began = Instant::now();
        let running = builder(&job, &table, 0, 1).start().await.unwrap();
        table.until_rows(100).await;
        assert!(began.elapsed() < ms(1000) && table.0.lock().commits <= 2, "{:?}", began.elapsed());
        running.stop().await.unwrap();
        job.stream.written().assert_once_in_order(&table.pairs());
    });
}

#[test]
fn a_commit_whose_answer_is_lost_is_not_made_again() {
    seeded(1, async {
        let (job, table) = (Job::new(2), MemoryTable::default());
        job.stream.contents.lock().page_records = 7;
        job.stream.write(50, 6);
        job.stream.merge(0, 1);
        job.stream.write(50, 6);
        table.0.lock().answers_to_lose = usize::MAX;
        catch_up(&job, &table).await.unwrap();
        job.stream.written().assert_once_in_order(&table.pairs());
    });
}

#[test]
fn a_job_that_has_lost_its_state_skips_what_the_destination_has() {
    seeded(1, async {
        let (job, table) = (Job::new(2), MemoryTable::default());
        job.stream.write(30, 6);
        job.stream.split(0);
        job.stream.write(30, 6);
        catch_up(&job, &table).await.unwrap();
        job.storage.0.lock().by_name.clear();
        job.stream.write(10, 6);
        job.stream.contents.lock().records_served = 0;
        catch_up(&job, &table).await.unwrap();
        job.stream.written().assert_once_in_order(&table.pairs());
        assert!(job.stream.contents.lock().records_served <= 13);
    });
}

#[test]
fn a_restore_takes_running_subtasks_back_to_ended_parents_even_if_no_record_comes() {
    for seed in 0..4 {
        seeded(seed, async {
            let (job, table) = (Job::new(2), MemoryTable::default());
            job.stream.write(20, 6);
            let mut running = Vec::new();
            for index in 0..3 {
                running.push(builder(&job, &table, index, 3).start().await.unwrap());
            }
            table.until_rows(20).await;
            let backup = table.backup();
            job.stream.write(20, 6);
            job.stream.merge(0, 1);
            job.stream.write(20, 6);
            job.stream.split(2);
            job.stream.write(20, 6);
            table.until_rows(80).await;
            sleep(ms(5000)).await;
            table.restore(backup);
            job.stream.write(seed as usize * 5, 6);
            table.until_rows(job.stream.written().pairs.len()).await;
            job.stream.written().assert_once_in_order(&table.pairs());
        });
    }
}

#[test]
fn a_child_commits_nothing_once_a_restore_has_undone_its_parents_end() {
    seeded(1, async {
        let (job, table) = (Job::new(1), MemoryTable::default());
        let backup = table.backup();
        job.stream.write(10, 2);
        job.stream.split(0);
        let _running = builder(&job, &table, 0, 1).start().await.unwrap();
        table.until_rows(10).await;
        sleep(ms(3000)).await;
        table.restore(backup);
        job.stream.write(10, 2);
        table.until_rows(20).await;
        job.stream.written().assert_once_in_order(&table.pairs());
    });
}

#[test]
fn a_restore_goes_back_no_further_than_the_switch_to_this_destination() {
    seeded(1, async {
        let (job, table) = (Job::new(1), MemoryTable::default());
        job.stream.write(10, 1);
        job.builder(0, 1).sink_url("null").until_caught_up(true).start().await.unwrap().join().await.unwrap();
        builder(&job, &table, 0, 1).switch_sink().await.unwrap();
        job.stream.write(5, 1);
        for _ in 0..2 {
            table.restore(Default::default());
            catch_up(&job, &table).await.unwrap();
            assert_eq!(table.pairs(), job.stream.written().pairs[10..]);
        }
    });
}

#[test]
fn a_restore_to_records_that_have_expired_is_reported_as_a_loss() {
    seeded(1, async {
        let (job, table) = (Job::new(1), MemoryTable::default());
        job.stream.write(10, 2);
        catch_up(&job, &table).await.unwrap();
        let backup = table.backup();
        job.stream.write(10, 2);
        job.stream.split(0);
        job.stream.write(10, 2);
        catch_up(&job, &table).await.unwrap();
        job.stream.expire(0);
        table.restore(backup);
        assert_eq!(catch_up(&job, &table).await.unwrap_err().kind(), ErrorKind::DataLoss);
        assert_eq!(table.pairs().len(), 10);
    });
}

#[test]
fn a_reset_stores_the_records_again_once() {
    seeded(1, async {
        let (job, table) = (Job::new(2), MemoryTable::default());
        job.stream.write(20, 4);
        catch_up(&job, &table).await.unwrap();
        let listing = job.stream.listing();
        test_support::reset(&job.storage.store(), "orders", &listing, StartFrom::TrimHorizon).await.unwrap();
        catch_up(&job, &table).await.unwrap();
        job.storage.0.lock().by_name.clear();
        catch_up(&job, &table).await.unwrap();
        job.stream.written().assert_once_in_order(&table.pairs()[20..]);
    });
}

#[test]
fn a_refused_row_is_named_and_holds_only_its_own_shard() {
    seeded(1, async {
        let (job, table) = (Job::new(2), MemoryTable::default());
        for _ in 0..50 {
            job.stream.put_in(0, "debtor", 0);
            job.stream.put_in(1, "stranger", 0);
        }
        table.0.lock().before_commit = Some(Box::new(|rows| {
            let is_refused = rows.iter().any(|row| row.pair == ("debtor".into(), 17));
            if is_refused { Err(Failure::reject("a negative amount")) } else { Ok(()) }
        }));
        let running = builder(&job, &table, 0, 1).start().await.unwrap();
        table.until_rows(67).await;
        until_async("the cause", async || {
            let text = snapshot_text(&running).await;
            text.contains("a negative amount") && text.contains("debtor")
        })
        .await;
        assert_eq!(table.pairs().len(), 67);
        table.0.lock().before_commit = None;
        table.until_rows(100).await;
        job.stream.written().assert_once_in_order(&table.pairs());
    });
}

#[test]
fn a_job_waits_for_a_destination_that_is_down_at_its_start_and_says_why() {
    seeded(1, async {
        let (job, table) = (Job::new(2), MemoryTable::default());
        job.stream.write(20, 4);
        table.0.lock().is_down = true;
        let running = builder(&job, &table, 0, 1).start().await.unwrap();
        until_async("the cause", async || snapshot_text(&running).await.contains("the table is down")).await;
        table.0.lock().is_down = false;
        table.until_rows(20).await;
        job.stream.written().assert_once_in_order(&table.pairs());
    });
}

#[test]
fn a_job_may_change_its_filter_but_another_job_cannot_take_its_positions() {
    seeded(1, async {
        let (mut job, table) = (Job::new(2), MemoryTable::default());
        job.stream.write(20, 4);
        catch_up(&job, &table).await.unwrap();
        job.source.filter = vec![r#"{"partitionKey": [{"prefix": "k"}]}"#.into()];
        job.stream.write(20, 4);
        catch_up(&job, &table).await.unwrap();
        job.stream.written().assert_once_in_order(&table.pairs());

        let other = Job { stream: job.stream.clone(), ..Job::new(2) };
        for _ in 0..2 {
            let refusal = catch_up(&other, &table).await.unwrap_err();
            assert!(refusal.kind() == ErrorKind::Settings && refusal.to_string().contains("sink.job"), "{refusal}");
        }
    });
}

#[test]
fn commits_shrink_until_they_are_in_time() {
    seeded(1, async {
        let (job, table) = (Job::new(1), MemoryTable::default());
        job.stream.write(200, 4);
        let answer = |rows: &[_]| if rows.len() > 30 { Err(Failure::timeout("too slow")) } else { Ok(()) };
        table.0.lock().before_commit = Some(Box::new(answer));
        catch_up(&job, &table).await.unwrap();
        job.stream.written().assert_once_in_order(&table.pairs());
    });
}

#[derive(serde::Deserialize)]
struct Fixture {
    state: BTreeMap<String, String>,
    positions: BTreeMap<String, String>,
}

/// The fixture's job sent 10 records elsewhere, switched, stored 20 across a split, and changed its filter after 10 of those.
#[test]
fn the_positions_and_the_state_of_format_3_open_whole() {
    seeded(1, async {
        let (mut job, table) = (Job::new(1), MemoryTable::default());
        job.stream.write(10, 2);
        job.stream.write(10, 2);
        job.stream.split(0);
        job.source.filter = vec![r#"{"partitionKey": [{"prefix": "k"}]}"#.into()];
        job.stream.write(10, 2);
        let Fixture { state, positions } =
            serde_json::from_str(include_str!("../../fixtures/table-format-3.json")).unwrap();
        job.storage.0.lock().by_name = state.into_iter().map(|(name, text)| (name, text.into())).collect();
        table.0.lock().contents.positions = positions;
        job.stream.write(4, 2);
        catch_up(&job, &table).await.unwrap();
        assert_eq!(table.pairs().len(), 4);
        table.restore(Default::default());
        catch_up(&job, &table).await.unwrap();
        assert_eq!(table.pairs().len(), 24);
    });
}

#[test]
fn the_position_of_a_shard_that_has_long_expired_is_deleted_and_nothing_is_read_again() {
    seeded(1, async {
        let (job, table) = (Job::new(1), MemoryTable::default());
        job.stream.contents.lock().retention = ms(3_600_000);
        job.stream.write(10, 6);
        job.stream.split(0);
        let has_parent = || table.0.lock().contents.positions.keys().any(|key| key.ends_with("000000000000"));
        for half_hours in 0..53 {
            job.stream.write(6, 6);
            catch_up(&job, &table).await.unwrap();
            assert!(has_parent() || half_hours >= 50);
            sleep(ms(1_800_000)).await;
            job.stream.expire(0);
        }
        assert!(!has_parent());
        job.stream.written().assert_once_in_order(&table.pairs());
    });
}
