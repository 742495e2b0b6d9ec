//! The process among its pipes, signals, limits and files.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::ffi::OsStrExt;
use std::process::Command;

use nix::sys::signal::Signal;
use rustix::fs::{OFlags, fcntl_setfl};
use serde_json::json;

use super::World;
use crate::support::process::Process;
use crate::support::{ms, until, until_async};

#[tokio::test]
async fn a_full_stderr_holds_up_neither_delivery_nor_a_stop() {
    let mut world = World::with_http(1).await;
    let (_unread, mut stderr) = std::io::pipe().unwrap();
    fcntl_setfl(&stderr, OFlags::NONBLOCK).unwrap();
    while stderr.write(b"x").is_ok() {}
    fcntl_setfl(&stderr, OFlags::empty()).unwrap();
    world.write(5, 5);
    let run = Process::start(world.command("run").stderr(stderr));
    world.http.until_accepted(5).await;
    run.stop().await;
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn lines_that_lie_in_a_pipe_come_again_after_its_reader_crashed() {
    let mut world = World::new(1).await;
    world.write(10, 10);
    let (reader, writer) = std::io::pipe().unwrap();
    let run = Process::start(world.command("run").stdout(writer));
    until("the lines", || rustix::io::ioctl_fionread(&reader).unwrap() > 1500).await;
    let newest =
        || std::fs::read_dir(world.path("state/subtasks/0")).unwrap().map(|file| file.unwrap().file_name()).max();
    for _ in 0..3 {
        let before = newest();
        until("a later snapshot", || newest() > before).await;
    }
    drop(reader);
    run.exits(0).await.saying(&["WARN", "pipe"]);
    world.written.assert_once_in_order(&world.catch_up(1).await.concat());
}

#[tokio::test]
async fn no_position_is_stored_once_a_pipes_reader_has_gone() {
    let mut world = World::new(1).await;
    world.settings["snapshots"]["interval"] = "1h".into();
    let (reader, writer) = std::io::pipe().unwrap();
    let run = Process::start(world.command("run").stdout(writer));
    let mut lines = BufReader::new(reader).lines();
    let lines = tokio::task::spawn_blocking(move || {
        lines.find(|line| line.as_ref().unwrap().contains("snapshot")).map(|_| lines)
    });
    let lines = lines.await.unwrap().unwrap();
    world.write(3, 3);
    tokio::task::spawn_blocking(|| lines.filter(|line| line.as_ref().unwrap().contains("record")).take(3).count())
        .await
        .unwrap();
    run.stop().await;
    world.written.assert_once_in_order(&world.catch_up(1).await.concat());
}

#[tokio::test]
async fn a_backfill_that_a_signal_stops_exits_with_5_and_repeats_nothing() {
    let mut world = World::with_http(1).await;
    world.write(10, 1);
    world.http.status(|_, n| if n < 5 { 200 } else { 503 });
    let run = world.start("run --until-caught-up");
    world.http.until_accepted(5).await;
    run.signal(Signal::SIGINT);
    run.exits(5).await.saying(&["before it had reached its goal"]);
    world.http.status(|_, _| 200);
    world.catch_up(1).await;
    world.written.assert_once_in_order(&world.http.accepted());
}

#[tokio::test]
async fn a_hosts_address_is_no_index() {
    let world = World::new(1).await;
    for (host, code) in [("ip-10-0-3-1", 2), ("ip-10-0-3-1.ec2.internal", 2), ("10-0-3-1", 2), ("billing-2026-12-1", 0)]
    {
        let mut command = world.command("run --until-caught-up --subtask-index auto --parallelism 2");
        let run = Process::start(command.env("HOSTNAME", host)).exits(code).await;
        assert_eq!(run.stderr().contains("HOSTNAME"), code == 2, "{host}");
    }
}

#[tokio::test]
async fn a_text_content_type_on_binary_batches_gets_a_warning() {
    let mut world = World::with_http(1).await;
    world.settings["sink"]["headers"] = json!([{"name": "content-type", "value": "application/JSON"}]);
    for (batch_size, is_warned) in [(1, false), (3, true)] {
        world.settings["dmux"] = json!({"batch_size": batch_size});
        assert_eq!(world.succeeds("check").await.stderr().contains("Content-Type"), is_warned);
    }
}

#[tokio::test]
async fn workers_leave_the_store_its_file_handles() {
    let mut world = World::with_http(1).await;
    world.settings["dmux"] = json!({"size": 500});
    world.http.answer(|_| (ms(100), ()));
    world.write(300, 300);
    let plain = world.command("run --until-caught-up");
    let mut limited = Command::new("/bin/sh");
    limited.args(["-c", "ulimit -n 128 && exec \"$@\"", "sh"]).arg(plain.get_program()).args(plain.get_args());
    limited.env_clear().envs(plain.get_envs().map(|(name, value)| (name, value.unwrap()))).current_dir(world.path(""));
    let run =
        Process::start(limited.stderr(std::process::Stdio::piped())).exits(0).await.saying(&["dmux.size", "ulimit"]);
    assert!(!run.stderr().contains("open files"), "{}", run.stderr());
    world.written.assert_once_in_order(&world.http.accepted());
}

#[tokio::test]
async fn what_editors_and_desktops_leave_in_the_state_folder_does_no_harm() {
    let mut world = World::new(1).await;
    world.write(3, 3);
    let mut pairs = world.catch_up(1).await.concat();
    for folder in ["", "subtasks/0", "subtasks/0 copy", "streams/0", "generations", "sideline/New Folder"] {
        let folder = world.path("state").join(folder);
        std::fs::create_dir_all(&folder).unwrap();
        for name in [&b".DS_Store"[..], b"._00000000000000000099.json", b"notes.json", b"Icon\r", b"caf\xe9"] {
            std::fs::write(folder.join(std::ffi::OsStr::from_bytes(name)), b"\0\x05").ok();
        }
        std::os::unix::fs::symlink("someone@host.42", folder.join(".#00000000000000000001.json")).unwrap();
    }
    std::fs::write(world.path("state/sideline/New Folder/00000000000000000001.json"), "").unwrap();
    world.write(3, 3);
    pairs.extend(world.catch_up(1).await.concat());
    world.written.assert_once_in_order(&pairs);
    for command in ["status", "state show", "sideline list", "state reset --to latest --yes"] {
        world.succeeds(command).await;
    }
}

#[tokio::test]
async fn json_escapes_count_against_the_budget() {
    let mut world = World::with_http(1).await;
    world.settings["sink"]["format"] = "json".into();
    world.kinesis.put("orders", "zeros", &[0; 200_000]);
    world.http.answer(|_| (ms(0), http::StatusCode::SERVICE_UNAVAILABLE));
    let (_run, url) = world.with_admin("127.0.0.1").await;
    until("the request", || !world.http.requests().is_empty()).await;
    let body = world.http.requests().remove(0).body;
    assert_eq!(serde_json::from_slice::<serde_json::Value>(&body).unwrap()[0]["data"], "\0".repeat(200_000));
    until_async("the budget to cover the request", async || {
        let (_, status) = crate::support::receiver::call("GET", &format!("{url}/status"), &[], "").await;
        serde_json::from_str::<serde_json::Value>(&status).unwrap()["buffer"]["used"].as_u64() > Some(body.len() as u64)
    })
    .await;
}
