//! Files and pipes as the sink.

use std::fs::File;
use std::io::{BufRead, Read};

use rustix::fs::{OFlags, fcntl_setfl};
use serde_json::Value;

use super::World;
use crate::support::orders::Pair;
use crate::support::process::{Process, pair_of_line};
use crate::support::until;

fn pairs_in(text: &str) -> Vec<Pair> {
    let lines = text.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    lines.filter(|line| line["type"] == "record").map(|line| pair_of_line(&line)).collect()
}

#[tokio::test]
async fn a_closed_pipe_ends_the_run_quietly_and_acknowledges_nothing_unwritten() {
    let mut world = World::new(1).await;
    world.write(5000, 10);
    let (reader, writer) = std::io::pipe().unwrap();
    let run = Process::start(world.command("run").stdout(writer));
    tokio::task::spawn_blocking(|| std::io::BufReader::new(reader).lines().take(3).count()).await.unwrap();
    assert!(!run.exits(0).await.stderr().to_lowercase().contains("error"));
    assert!(world.catch_up(1).await.concat().len() > 4000);
}

#[tokio::test]
async fn a_file_sink_mends_its_own_torn_line_and_keeps_anyone_elses() {
    let theirs = r#"{"type":"order","theirs":1}"#;
    let torn = [r#"{"ty"#, r#"{"type":"record","stream":"or"#, r#"{"type":"snapshot","subtask":0,"#];
    for before in torn.map(|torn| format!("{theirs}\n{torn}")).into_iter().chain([theirs.into()]) {
        let mut world = World::new(2).await;
        world.write(20, 5);
        std::fs::write(world.path("out.jsonl"), before).unwrap();
        world.succeeds("run --until-caught-up --sink file:out.jsonl").await;
        let text = std::fs::read_to_string(world.path("out.jsonl")).unwrap();
        world.written.assert_once_in_order(&pairs_in(text.strip_prefix(&format!("{theirs}\n")).unwrap()));
    }
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_file_sink_that_cannot_write_fails_and_moves_nothing() {
    let mut world = World::new(1).await;
    world.write(5, 5);
    world.start("run --sink file:/dev/full").exits(1).await.saying(&["/dev/full"]);
    world.start("run --sink file:no/such/folder").exits(1).await.saying(&["sink.path"]);
    world.succeeds("state switch-sink --yes").await;
    world.written.assert_once_in_order(&world.catch_up(1).await.concat());
}

#[tokio::test]
async fn a_line_that_a_peer_tore_in_a_shared_file_spoils_no_record() {
    let mut world = World::new(1).await;
    (world.settings["snapshots"]["interval"], world.settings["watermarks"]["interval"]) = ("1h".into(), "1h".into());
    let (run, path) = (world.start("run --sink file:out.jsonl"), world.path("out.jsonl"));
    let text = || std::fs::read_to_string(&path).unwrap_or_default();
    until("the first snapshot", || text().ends_with('\n')).await;
    std::fs::write(&path, text() + r#"{"type":"record","str"#).unwrap();
    world.write(1, 1);
    until("the record", || text().contains("k0")).await;
    run.stop().await;
    assert!(text().lines().all(|line| serde_json::from_str::<Value>(line).is_ok()), "{}", text());
}

#[tokio::test]
async fn a_torn_line_spoils_no_record_that_stdout_appends() {
    let (mut world, torn) = (World::new(1).await, r#"{"type":"record","str"#);
    world.write(3, 3);
    std::fs::write(world.path("out.jsonl"), torn).unwrap();
    let appending = File::options().append(true).open(world.path("out.jsonl")).unwrap();
    Process::start(world.command("run --until-caught-up").stdout(appending)).exits(0).await;
    let text = std::fs::read_to_string(world.path("out.jsonl")).unwrap();
    world.written.assert_once_in_order(&pairs_in(text.strip_prefix(&format!("{torn}\n")).unwrap()));
}

#[tokio::test]
async fn subtasks_share_a_pipe_that_fills_whether_or_not_it_blocks() {
    for flags in [OFlags::empty(), OFlags::NONBLOCK] {
        let mut world = World::new(4).await;
        world.write(12_000, 40);
        let (reader, writer) = std::io::pipe().unwrap();
        fcntl_setfl(&writer, flags).unwrap();
        let subtasks = [0, 1].map(|index| {
            let words = format!("run --until-caught-up --parallelism 2 --subtask-index {index}");
            Process::start(world.command(&words).stdout(writer.try_clone().unwrap()))
        });
        drop(writer);
        // Such small reads keep the pipe full.
        let read = || std::io::BufReader::with_capacity(8, reader).bytes().map(Result::unwrap).collect();
        let text = String::from_utf8(tokio::task::spawn_blocking(read).await.unwrap()).unwrap();
        futures_util::future::join_all(subtasks.map(|subtask| subtask.exits(0))).await;
        world.written.assert_once_in_order(&pairs_in(&text));
    }
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_run_that_waits_for_a_named_pipes_reader_says_so_and_can_be_stopped() {
    use rustix::fs::{CWD, FileType, Mode, mknodat};

    let world = World::new(1).await;
    mknodat(CWD, world.path("pipe"), FileType::Fifo, Mode::RWXU, 0).unwrap();
    let run = world.start("run --sink file:pipe");
    run.until_stderr("waiting for its reader").await;
    run.stop().await;
}

#[tokio::test]
async fn subtasks_that_share_a_widened_pipe_keep_their_lines_whole() {
    use std::io::BufRead;

    let mut world = World::new(2).await;
    for number in 0..2400 {
        let key = format!("k{}", number % 40);
        let mut order = world.written.next(&key);
        order["note"] = "x".repeat(if number % 500 == 0 { 70_000 } else { 12_000 }).into();
        world.kinesis.put("orders", &key, order.to_string().as_bytes());
    }
    let (reader, writer) = std::io::pipe().unwrap();
    let start = |index| {
        let mut command = world.command(&format!("run --until-caught-up --subtask-index {index} --parallelism 2"));
        crate::support::process::Process::start(command.stdout(writer.try_clone().unwrap()))
    };
    let subtasks = [start(0), start(1)];
    drop(writer);
    let read = tokio::task::spawn_blocking(|| std::io::BufReader::new(reader).lines().collect::<Result<Vec<_>, _>>());
    for subtask in subtasks {
        subtask.exits(0).await;
    }
    let lines =
        read.await.unwrap().unwrap().into_iter().map(|line| serde_json::from_str::<serde_json::Value>(&line).unwrap());
    let records = lines.filter(|line| line["type"] == "record");
    world
        .written
        .assert_once_in_order(&records.map(|line| crate::support::process::pair_of_line(&line)).collect::<Vec<_>>());
}
