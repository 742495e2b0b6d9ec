//! What the reader of a pipe or socket has not worked through is never settled.

use std::io::{BufRead, BufReader, Read};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::Stdio;

use serde_json::{Value, json};

use super::World;
use crate::support::orders::Pair;
use crate::support::process::{Process, pair_of_line};
use crate::support::until;

struct Channel {
    reader: Box<dyn Read + Send>,
    writer: Stdio,
}

fn channels() -> Vec<Channel> {
    let (reader, writer) = std::io::pipe().unwrap();
    let mut channels = vec![Channel { reader: Box::new(reader), writer: writer.into() }];
    if cfg!(target_os = "linux") {
        let (reader, writer) = UnixStream::pair().unwrap();
        channels.push(Channel { reader: Box::new(reader), writer: OwnedFd::from(writer).into() });
    }
    channels
}

/// Reads through a buffer as far as the `count`th record, and gives the reader back with the rest of that buffer unused.
async fn read_records(reader: Box<dyn Read + Send>, count: usize) -> (Vec<Pair>, impl Read) {
    let read = move || {
        let mut reader = BufReader::new(reader);
        let lines = reader.by_ref().lines().map(|line| serde_json::from_str::<Value>(&line.unwrap()).unwrap());
        let pairs = lines.filter(|line| line["type"] == "record").take(count).map(|line| pair_of_line(&line)).collect();
        (pairs, reader)
    };
    tokio::task::spawn_blocking(read).await.unwrap()
}

async fn until_two_more_snapshots(world: &World) {
    let highest =
        || std::fs::read_dir(world.path("state/subtasks/0")).ok()?.flatten().map(|file| file.file_name()).max();
    for _ in 0..2 {
        let before = highest();
        until("a snapshot", || highest() > before).await;
    }
}

#[tokio::test]
async fn lines_in_the_buffer_of_a_reader_that_fails_come_again() {
    for count in [0, 20] {
        for Channel { reader, writer } in channels() {
            let mut world = World::new(1).await;
            world.write(30, 5);
            let run = Process::start(world.command("run").stdout(writer));
            let (mut handled, reader) = read_records(reader, count).await;
            until_two_more_snapshots(&world).await;
            drop(reader);
            run.exits(0).await.saying(&["the next run repeats"]);
            handled.extend(world.catch_up(1).await.concat());
            world.written.assert_complete(&handled);
        }
    }
}

#[tokio::test]
async fn a_reader_that_reads_to_the_end_gets_nothing_again() {
    for Channel { reader, writer } in channels() {
        let mut world = World::new(2).await;
        world.write(30, 5);
        let run = Process::start(world.command("run --until-caught-up").stdout(writer));
        world.written.assert_once_in_order(&read_records(reader, usize::MAX).await.0);
        run.exits(0).await;
        assert_eq!(world.catch_up(1).await.concat(), []);
    }
}

#[tokio::test]
async fn a_stop_trusts_no_reader_that_stays_away_for_the_drain_timeout() {
    for Channel { reader, writer } in channels() {
        let mut world = World::new(1).await;
        world.settings["drain_timeout"] = "300ms".into();
        world.write(10, 5);
        let run = Process::start(world.command("run").stdout(writer));
        let (_, _stuck) = read_records(reader, 1).await;
        run.signal(nix::sys::signal::Signal::SIGTERM);
        run.exits(1).await.saying(&["drain_timeout"]);
        world.settings["drain_timeout"] = "25s".into();
        world.written.assert_complete(&world.catch_up(1).await.concat());
    }
}

#[tokio::test]
async fn a_replay_keeps_what_its_reader_has_not_worked_through() {
    let mut world = World::with_http(1).await;
    world.settings["dmux"] = json!({"sideline": {"sideline_response_codes": [422]}});
    world.http.status(|_, _| 422);
    world.write(5, 1);
    world.catch_up(1).await;
    for Channel { reader, writer } in channels() {
        let replay = Process::start(world.command("sideline replay --all --sink stdout").stdout(writer));
        drop(read_records(reader, 1).await);
        replay.exits(1).await;
    }
    world.written.assert_once_in_order(&world.succeeds("sideline replay --all --sink stdout").await.pairs());
    assert_eq!(world.json("state show --json").await["parked_keys"], 0);
}
