//! The archive in a folder.

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::World;
use crate::support::receiver::call;
use crate::support::{lake, until, until_async};

impl World {
    pub(super) async fn with_archive(shards: usize, mut sink: Value) -> Self {
        let mut world = Self::new(shards).await;
        sink["type"] = "archive".into();
        sink["path"] = "lake".into();
        world.settings["sink"] = sink;
        world
    }

    pub(super) fn copy_fixture(&self, name: &str) {
        let fixture = format!("{}/tests/fixtures/{name}/.", env!("CARGO_MANIFEST_DIR"));
        assert!(std::process::Command::new("cp").args(["-R", &fixture]).arg(self.path("")).status().unwrap().success());
    }

    fn files(&self) -> usize {
        lake::files(&self.path("lake")).len()
    }

    /// Leaves files that no snapshot knows of.
    pub(super) async fn archive_and_crash(&mut self) {
        let usual = self.settings.clone();
        self.settings["snapshots"]["interval"] = "1h".into();
        self.settings["snapshots"]["max_age"] = "2h".into();
        self.settings["sink"]["roll_interval"] = "50ms".into();
        let before = self.files();
        let run = self.start("run");
        until("a file", || self.files() > before).await;
        run.kill().await;
        self.settings = usual;
    }

    fn assert_archived_once(&self) {
        self.written.assert_once_each(&lake::pairs(&self.path("lake")));
    }

    async fn refuses(&self, words: &[&str]) {
        self.start("run --until-caught-up").exits(2).await.saying(words);
    }
}

#[tokio::test]
async fn every_kind_of_line_file_tells_its_end_after_a_crash() {
    for (format, compression) in
        [("json", "zstd"), ("json", "gzip"), ("json", "none"), ("raw", "zstd"), ("raw", "gzip")]
    {
        let mut world = World::with_archive(1, json!({"format": format, "compression": compression})).await;
        // Data that looks like an end, and a last line that is longer than a frame.
        let long = format!(r#"shardmux-end:9:9;,"sequence":"9","subsequence":9,{}"#, "x".repeat(600_000));
        world.kinesis.put("orders", "k", b"first");
        world.kinesis.put("orders", "k", long.as_bytes());
        world.archive_and_crash().await;
        world.kinesis.put("orders", "k", b"last");
        world.succeeds("run --until-caught-up").await;
        let data = |line: String| match format {
            "json" => serde_json::from_str::<Value>(&line).unwrap()["data"].as_str().unwrap().into(),
            _ => line,
        };
        let found: Vec<String> = lake::all_lines(&world.path("lake")).into_iter().map(data).collect();
        assert!(found == ["first", &long, "last"], "{format} {compression}: {} records", found.len());
    }
}

#[tokio::test]
#[cfg(target_os = "linux")]
async fn a_kill_in_the_middle_of_a_write_leaves_nothing_that_a_pattern_with_an_extension_matches() {
    let world = World::with_archive(1, json!({"compression": "none", "roll_interval": "50ms"})).await;
    let run = world.start("run");
    run.until_stderr("its state is in").await;
    run.die_on_writing_past(64 << 10);
    world.kinesis.put("orders", "k", "x".repeat(100 << 10).as_bytes());
    run.dies().await;

    let left = walkdir::WalkDir::new(world.path("lake")).into_iter().map(Result::unwrap);
    let left: Vec<_> = left.filter(|entry| entry.file_type().is_file()).collect();
    assert!(left.iter().any(|entry| entry.metadata().unwrap().len() == 64 << 10), "no write was cut: {left:?}");
    for name in left.iter().map(|entry| entry.file_name().to_str().unwrap()) {
        assert!(name.starts_with('_') && !name.contains('.'), "a reader could take {name} for data");
    }
    world.succeeds("run --until-caught-up").await;
    assert_eq!(lake::all_lines(&world.path("lake")).len(), 1);
}

#[tokio::test]
async fn a_frozen_writer_that_thaws_adds_no_record_twice() {
    let mut world = World::with_archive(2, json!({"roll_interval": "1h"})).await;
    world.write(100, 10);
    let (frozen, admin) = world.with_admin("127.0.0.1").await;
    until_async("open files", async || !metrics(&admin).await.contains("archive_open_bytes 0")).await;
    frozen.freeze();
    world.write(100, 10);
    world.succeeds("run --until-caught-up").await;
    frozen.signal(Signal::SIGTERM);
    frozen.signal(Signal::SIGCONT);
    frozen.exits(3).await;
    world.assert_archived_once();
}

async fn metrics(admin: &str) -> String {
    call("GET", &format!("{admin}/metrics"), &[], "").await.1
}

#[tokio::test]
async fn a_layout_changes_only_once_no_file_lies_past_the_positions() {
    let mut world = World::with_archive(1, json!({})).await;
    world.write(50, 5);
    world.archive_and_crash().await;
    let old = world.settings.clone();
    world.settings["sink"]["partition"] = "year=%Y".into();
    let new = world.settings.clone();
    world.refuses(&["sink.partition was", "was killed", "--until-caught-up"]).await;

    // This run stops cleanly, but before it has passed the file.
    world.settings = old.clone();
    world.succeeds("run --until 1d").await;
    world.settings = new.clone();
    world.refuses(&["may still write"]).await;
    // Earlier releases did not note a takeover.
    for (name, body) in lake::files(&world.path("state/subtasks/0")) {
        let older = String::from_utf8(body).unwrap().replace("abandoned_at", "unknown");
        std::fs::write(world.path("state/subtasks/0").join(name), older).unwrap();
    }
    world.refuses(&["lies past the stored position"]).await;
    world.start("check").exits(2).await.saying(&["FAIL  sink"]);

    world.settings = old;
    world.succeeds("run --until-caught-up").await;
    world.write(50, 5);
    world.settings = new;
    world.catch_up(2).await;
    world.assert_archived_once();
    assert!(lake::files(&world.path("lake")).keys().any(|path| path.starts_with("year=")));

    world.settings["state"] = "other-state".into();
    world.refuses(&["another job"]).await;
}

#[tokio::test]
async fn a_folder_that_cannot_be_written_shows_in_status_and_loses_nothing() {
    let mut world = World::with_archive(1, json!({"partition": "all", "roll_interval": "50ms"})).await;
    let run = world.start("run");
    run.until_stderr("its state is in").await;
    std::fs::rename(world.path("lake/_shardmux"), world.path("aside")).unwrap();
    std::fs::write(world.path("lake/_shardmux"), "").unwrap();
    world.write(20, 5);
    until_async("the cause", async || {
        let shard = &world.json("status --json").await["shards"][0];
        shard["reason"] == "sink_failing" && shard["detail"].as_str().unwrap().contains(" lake: ")
    })
    .await;
    world.start("check").exits(1).await.saying(&["FAIL  sink"]);
    world.write(20, 5);

    std::fs::remove_file(world.path("lake/_shardmux")).unwrap();
    until("all records", || lake::pairs(&world.path("lake")).len() >= 40).await;
    until_async("good health", async || world.json("status --json").await["problems"] == json!([])).await;
    run.stop().await;
    world.assert_archived_once();
}

#[tokio::test]
async fn a_backfill_marks_what_it_completes_and_a_late_record_is_stored_and_counted() {
    let mut world = World::with_archive(1, json!({"partition": "%Y/r={/r}", "roll_interval": "50ms"})).await;
    world.settings["watermarks"]["timestamp"] = "/t".into();
    let put = |world: &World, year: u32| {
        world.kinesis.put(
            "orders",
            "k",
            json!({"r": "eu", "t": format!("{year}-06-01T00:00:00Z")}).to_string().as_bytes(),
        )
    };
    let is_marked = |world: &World, folder: &str| world.path(&format!("lake/{folder}/_SUCCESS")).exists();
    put(&world, 2001);
    put(&world, 2002);
    world.succeeds("run --until-caught-up").await;
    assert!(is_marked(&world, "2001") && is_marked(&world, "2001/r=eu"));
    assert!(!is_marked(&world, "2002"), "records of 2002 would still be on time");

    world.settings["watermarks"]["idle_after"] = "200ms".into();
    let (run, admin) = world.with_admin("127.0.0.1").await;
    until("the marker of a quiet stream", || is_marked(&world, "2002")).await;
    until_async("a late record", async || {
        put(&world, 1999);
        !metrics(&admin).await.contains("archive_late_records_total 0")
    })
    .await;
    run.stop().await;
    assert!(is_marked(&world, "1999") && is_marked(&world, "1999/r=eu"));
}

#[tokio::test]
async fn files_roll_near_their_size() {
    let mut world = World::new(1).await;
    // These keys alone mean an archive.
    world.settings["sink"] = json!({"path": "lake", "partition": "", "roll_size": "64KiB"});
    for _ in 0..1000 {
        world.kinesis.put("orders", "k", noise(1000).as_bytes());
    }
    world.succeeds("run --until-caught-up").await;
    let mut sizes: Vec<_> = lake::files(&world.path("lake")).values().map(Vec::len).collect();
    sizes.pop();
    assert!(sizes.len() > 5 && sizes.iter().all(|size| (48 << 10..96 << 10).contains(size)), "{sizes:?}");
}

fn noise(length: usize) -> String {
    std::iter::repeat_with(fastrand::alphanumeric).take(length).collect()
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn thousands_of_partitions_and_large_records_make_more_files_within_the_memory_bound() {
    let mut world = World::with_archive(8, json!({"partition": "{/p}", "format": "raw", "compression": "gzip"})).await;
    world.settings["source"]["max_buffer"] = "8MiB".into();
    world.settings["drain_timeout"] = "80s".into();
    let large = noise(100_000);
    for number in 0..3000 {
        let note = if number % 20 == 0 { &large } else { "" };
        world.kinesis.put("orders", &number.to_string(), json!({"p": number, "note": note}).to_string().as_bytes());
    }
    let run = world.start("run");
    until("files before their time", || world.path("lake").read_dir().is_ok_and(|folders| folders.count() > 1500))
        .await;
    assert!(run.peak_mebibytes() < 8 + 128);
    run.stop().await;
    world.succeeds("run --until-caught-up").await;
    assert_eq!(lake::all_lines(&world.path("lake")).len(), 3000);
}

#[tokio::test]
async fn the_layout_of_format_2_is_known_again() {
    let world = World::with_archive(1, json!({"partition": "%Y"})).await;
    world.copy_fixture("fleet-format-2");
    // The fixture is of a fleet that was killed.
    world.succeeds("check --decode json-values").await.saying(&["ok    sink"]);
    world.start("check").exits(2).await.saying(&["source.decode was \"json-values\""]);
    assert_eq!(lake::pairs(&world.path("lake")).len(), 6);
}

#[cfg(feature = "parquet")]
#[tokio::test]
async fn the_job_layout_and_columns_of_format_3_are_known_again() {
    let columns = |kind: &str| json!([{"name": "cents", "pointer": "/cents", "type": kind}]);
    let sink = json!({"format": "parquet", "partition": "%Y", "columns": columns("int64")});
    let mut world = World::with_archive(1, sink).await;
    world.copy_fixture("archive-format-3");
    world.refuses(&["archive (/srv/lake)"]).await;
    world.start("check").exits(2).await.saying(&["ok    sink"]);
    world.settings["sink"]["columns"] = columns("string");
    world.start("check").exits(2).await.saying(&["have it as int64"]);
}

#[tokio::test]
async fn a_new_archive_warns_of_old_positions_and_can_be_handed_to_another_job() {
    let mut world = World::with_archive(1, json!({})).await;
    world.kinesis.put("orders", "early", b"{}");
    world.succeeds("run --until-caught-up --sink null").await;
    world.write(10, 2);
    world.succeeds("state switch-sink --yes").await;
    world.succeeds("run --until-caught-up").await.saying(&["gets only what follows"]);

    std::fs::write(world.path("positions.json"), world.succeeds("state show --json").await.stdout()).unwrap();
    world.settings["state"] = "moved".into();
    world.succeeds("state import positions.json --yes").await;
    world.refuses(&["remove _shardmux/"]).await;
    std::fs::remove_dir_all(world.path("lake/_shardmux")).unwrap();
    world.write(10, 2);
    world.succeeds("run --until-caught-up").await;
    world.assert_archived_once();

    world.settings["sink"] = json!({"path": "other", "format": "parquet", "partition": "key={/n}"});
    world.refuses(&["would hide the column"]).await;
}
