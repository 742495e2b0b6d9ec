use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use super::{EVENTS, pairs, start, until_all_stored_once};
use crate::support::postgres::{Postgres, psql, url_at};
use crate::support::until;

#[derive(Clone, Copy)]
enum Trouble {
    LosesTheAnswer,
    /// The client says nothing more, after so many bytes of what it was sending.
    FreezesAfter(usize),
}

/// Passes connections on. The first time that a client sends `words`, `trouble` follows.
async fn troubled_link(database: &Postgres, words: &'static str, trouble: Trouble) -> (String, Arc<AtomicBool>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = url_at(listener.local_addr().unwrap().port());
    let (port, has_happened) = (database.port, Arc::<AtomicBool>::default());
    let flag = has_happened.clone();
    let pass_on = move |client: TcpStream, flag: Arc<AtomicBool>| async move {
        let (mut from_client, mut to_client) = client.into_split();
        let (mut from_server, mut to_server) = TcpStream::connect(("127.0.0.1", port)).await?.into_split();
        let answers = tokio::spawn(async move { tokio::io::copy(&mut from_server, &mut to_client).await });
        let mut buffer = vec![0; 1 << 20];
        while let length @ 1.. = from_client.read(&mut buffer).await? {
            let found = memchr::memmem::find(&buffer[..length], words.as_bytes());
            if found.is_none() || flag.swap(true, SeqCst) {
                to_server.write_all(&buffer[..length]).await?;
                continue;
            }
            answers.abort();
            let Trouble::FreezesAfter(bytes) = trouble else { return to_server.write_all(&buffer[..length]).await };
            to_server.write_all(&buffer[..found.unwrap() + bytes]).await?;
            std::future::pending::<()>().await;
        }
        std::io::Result::Ok(())
    };
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            tokio::spawn(pass_on(client, flag.clone()));
        }
    });
    (url, has_happened)
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_commit_whose_answer_is_lost_counts_once() {
    let (mut world, database) = start(2, EVENTS).await;
    let (url, has_happened) = troubled_link(&database, "COMMIT\0", Trouble::LosesTheAnswer).await;
    world.settings["sink"]["url"] = url.into();
    world.write(100, 10);
    world.catch_up(1).await;
    assert!(has_happened.load(SeqCst));
    world.written.assert_once_in_order(&pairs(&database));
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_writer_that_freezes_between_statements_or_within_one_does_not_block_its_successor() {
    for (words, bytes) in [("COMMIT\0", 0), ("frozen-key", 3)] {
        let (mut world, database) = start(1, EVENTS).await;
        let (url, has_happened) = troubled_link(&database, words, Trouble::FreezesAfter(bytes)).await;
        world.settings["sink"]["url"] = url.into();
        world.settings["sink"]["timeout"] = "1h".into();
        world.put("frozen-key");
        let frozen = world.start("run");
        until("the transaction", || has_happened.load(SeqCst)).await;
        frozen.freeze();
        world.write(20, 4);
        world.catch_up(1).await;
        world.written.assert_once_in_order(&pairs(&database));
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_fleet_behind_pgbouncer_goes_back_when_the_database_is_restored() {
    let (mut world, mut database) = start(4, EVENTS).await;
    world.settings["sink"]["url"] = database.start_pooler().into();
    world.settings["subtask"] = json!({"index": "any", "parallelism": 4});
    world.settings["fleet"] = json!({"heartbeat": "500ms"});
    let mut members = vec![world.start("run"), world.start("run"), world.start("run")];
    world.write(200, 20);
    until_all_stored_once(&world, &database).await;
    database.sql("CREATE TABLE old_events AS TABLE events; CREATE TABLE old_positions AS TABLE shardmux_positions");
    world.write(200, 20);
    world.kinesis.split("orders", 0);
    world.write(200, 20);
    members.remove(0).kill().await;
    until_all_stored_once(&world, &database).await;

    database.sql(
        "BEGIN; TRUNCATE shardmux_positions, events;
         INSERT INTO events TABLE old_events; INSERT INTO shardmux_positions TABLE old_positions; COMMIT",
    );
    world.write(200, 20);
    until_all_stored_once(&world, &database).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_statement_with_its_own_with_keeps_a_sum_and_another_job_is_refused() {
    let (mut world, database) = start(2, "CREATE TABLE events (customer text PRIMARY KEY, total bigint)").await;
    let statement = "-- Sums.\nWITH sums AS (SELECT _key, sum(myCount) AS n FROM batch GROUP BY _key)
        INSERT INTO events TABLE sums ON CONFLICT (customer) DO UPDATE SET total = events.total + excluded.total;";
    world.settings["sink"]["columns"] = json!([{"name": "myCount", "pointer": "/n", "type": "int64"}]);
    for (statement, loses_state) in [(statement.to_owned(), false), (statement.replace("Sums", "Totals"), true)] {
        world.settings["sink"]["statement"] = statement.into();
        world.write(20, 2);
        world.catch_up(1).await;
        if loses_state {
            std::fs::remove_dir_all(world.path("state")).unwrap();
            world.catch_up(1).await;
        }
    }
    world.write(2, 2);
    world.catch_up(1).await;
    world.settings["sink"]["job"] = "renamed".into();
    world.start("run").exits(1).await.saying(&["sink.job"]);
    assert_eq!(database.sql("SELECT total FROM events"), "210\n210");
    world.settings["sink"]["job"] = "".into();
    world.settings["state"] = "another".into();
    world.settings["sink"]["statement"] = statement.replace("sum(", "max(").into();
    world.start("run").exits(2).await.saying(&["sink.job"]);
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn replays_that_race_each_other_and_live_traffic_store_each_row_once_in_order() {
    let (mut world, database) =
        start(1, &format!("{EVENTS}; ALTER TABLE events ADD CONSTRAINT odd CHECK (n <> 3)")).await;
    world.settings["dmux"] = json!({"sideline": {"max_keys": 2}});
    world.write(4000, 2);
    let _run = world.start("run");
    until("the parked records", || {
        psql(&database.url(), "SELECT count(*) FROM shardmux_sideline").is_ok_and(|count| count == "3994")
    })
    .await;
    assert_eq!(world.json("status --json").await["parked_keys"], 2);
    world.start("sideline replay --all").exits(1).await.saying(&["odd", "1 more"]);
    database.sql("ALTER TABLE events DROP CONSTRAINT odd");
    let mut replays = [world.start("sideline replay --all"), world.start("sideline replay --all")];
    until("the replays", || {
        world.write(2, 2);
        replays.iter_mut().all(|replay| replay.child.try_wait().unwrap().is_some())
    })
    .await;
    for replay in replays {
        replay.exits(0).await;
    }
    until_all_stored_once(&world, &database).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn the_sideline_table_of_format_3_is_replayed_whole() {
    let (world, database) = start(1, EVENTS).await;
    database.sql(include_str!("../../../fixtures/postgres-format-3.sql"));
    world.succeeds("sideline replay --all").await;
    assert_eq!(pairs(&database), [0, 1, 2].map(|n| ("k0".to_owned(), n)));
}
