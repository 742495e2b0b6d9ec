//! The Iceberg sink without a catalog. `tests/iceberg/` has the catalog, and readers that we did not write.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use nix::sys::signal::Signal;
use parquet::record::Field;
use serde_json::json;

use super::World;
use crate::support::iceberg::IcebergTable;
use crate::support::s3::{Fault, S3};
use crate::support::{ms, until};

impl World {
    async fn with_iceberg(shards: usize) -> (Self, IcebergTable) {
        let mut world = Self::new(shards).await;
        world.settings["sink"] = json!({"type": "iceberg", "path": "lake", "commit_interval": "0s"});
        let table = IcebergTable::in_folder(&world.path("lake"));
        (world, table)
    }

    async fn with_iceberg_on_s3(shards: usize) -> (Self, IcebergTable, S3) {
        let (mut world, _) = Self::with_iceberg(shards).await;
        world.settings["sink"]["path"] = "s3://lake/orders".into();
        let s3 = world.use_s3().await;
        let buckets = s3.buckets.clone();
        let read = move |file: &str| buckets.lock().objects.get(&file["s3://".len()..]).cloned();
        (world, IcebergTable::new("s3://lake/orders", read), s3)
    }

    async fn until_table_has_all(&self, table: &IcebergTable) {
        until("all rows", || table.count() >= self.written.pairs.len()).await;
    }

    /// A job must be running.
    async fn make_commits(&mut self, table: &IcebergTable, count: usize) {
        for _ in 0..count {
            self.put("k0");
            self.until_table_has_all(table).await;
        }
    }

    fn metadata_files(&self, start: &str) -> BTreeSet<String> {
        let names = std::fs::read_dir(self.path("lake/metadata")).unwrap().map(|entry| entry.unwrap().path());
        names
            .map(|path| path.display().to_string())
            .filter(|path| path.contains(&format!("metadata/{start}")))
            .collect()
    }
}

#[tokio::test]
async fn a_backfill_of_many_shards_shares_one_file_for_each_hour() {
    let (mut world, table) = World::with_iceberg(16).await;
    world.settings["sink"]["commit_interval"] = "1m".into();
    let now = jiff::Timestamp::now().as_millisecond();
    for (hour, shard) in (1..=5).rev().flat_map(|hour| (0..16).map(move |shard| (hour, shard))) {
        let data = world.written.next(&shard.to_string()).to_string();
        world.kinesis.put_in_shard(
            "orders",
            shard,
            Some(&shard.to_string()),
            data.as_bytes(),
            Some(now - hour * 3_600_000),
        );
    }
    world.succeeds("run --until-caught-up").await;
    world.written.assert_once_each(&table.pairs());
    assert!(table.data_files().len() <= 10, "{:?}", table.data_files());
}

#[tokio::test]
async fn a_shards_end_and_a_stop_commit_without_waiting_for_the_interval() {
    let (mut world, table) = World::with_iceberg(1).await;
    world.settings["sink"]["commit_interval"] = "1h".into();
    world.write(10, 4);
    world.kinesis.split("orders", 0);
    world.settings["sink"]["columns"] = json!([{"name": "n", "type": "int64"}]);
    let run = world.start("run");
    world.until_table_has_all(&table).await;
    // The warning shows that the record is staged.
    world.kinesis.put("orders", "k0", br#"{"n": "many"}"#);
    run.until_stderr("is not a number").await;
    assert_eq!(table.count(), 10);
    run.stop().await;
    assert_eq!(table.count(), 11);
}

#[tokio::test]
async fn answers_that_are_lost_store_nothing_twice_and_delete_nothing_that_counts() {
    let (mut world, table, s3) = World::with_iceberg_on_s3(2).await;
    let run = world.start("run");
    world.make_commits(&table, 1).await;
    let mut random = fastrand::Rng::with_seed(1);
    s3.on_request(move |request| match random.u8(..10) {
        0..3 if request.verb == "PUT" => Some(Fault::LoseAnswer),
        0 => Some(Fault::status(403)),
        _ => None,
    });
    world.make_commits(&table, 6).await;
    s3.on_request(|_| None);
    run.stop().await;
    world.written.assert_once_each(&table.pairs());
}

/// The first writer is frozen after its last look at the table, so only the name of its metadata file can stop it.
async fn wake_a_frozen_writer(meanwhile: impl FnOnce(&S3)) -> (IcebergTable, S3) {
    let (mut world, table, s3) = World::with_iceberg_on_s3(1).await;
    world.settings["source"]["poll_interval"] = "5ms".into();
    let frozen = world.start("run");
    world.make_commits(&table, 1).await;
    let is_committing = Arc::new(AtomicBool::new(false));
    let flag = is_committing.clone();
    s3.on_request(move |request| {
        let is_first_list = request.verb == "PUT" && request.path.contains("-list-") && !flag.swap(true, Relaxed);
        is_first_list.then_some(Fault::Delay(ms(1000)))
    });
    world.write(5, 1);
    until("the commit", || is_committing.load(Relaxed)).await;
    frozen.freeze();
    world.settings["state"] = "other-state".into();
    let successor = world.start("run");
    world.make_commits(&table, 2).await;
    successor.stop().await;
    meanwhile(&s3);
    frozen.signal(Signal::SIGCONT);
    world.make_commits(&table, 1).await;
    frozen.stop().await;
    world.written.assert_once_each(&table.pairs());
    (table, s3)
}

#[tokio::test]
async fn a_frozen_writer_that_wakes_stores_nothing_and_removes_its_files() {
    let (table, s3) = wake_a_frozen_writer(|_| {}).await;
    assert_eq!(s3.paths(|path| path.ends_with(".parquet")).len(), table.data_files().len());
    assert_eq!(s3.paths(|path| path.contains("-list-")).len(), table.snapshots().len());
}

#[tokio::test]
async fn a_frozen_writer_cannot_fork_the_table_under_a_name_that_was_deleted() {
    let (table, s3) = wake_a_frozen_writer(|s3| {
        let objects = &mut s3.buckets.lock().objects;
        let versions = objects.extract_if(.., |path, _| path.ends_with(".metadata.json"));
        let (_, newest) = versions.last().unwrap();
        objects.insert("lake/orders/metadata/v200.metadata.json".into(), newest);
    })
    .await;
    assert_eq!(s3.count(|request| request.verb == "PUT" && request.path.ends_with("/v3.metadata.json")), 2);
    assert_eq!(table.version(), 201);
}

#[tokio::test]
async fn a_table_that_is_rolled_back_gets_its_rows_again() {
    let (mut world, table) = World::with_iceberg(1).await;
    world.write(10, 3);
    world.succeeds("run --until-caught-up").await;
    let earlier = table.head().unwrap()["snapshot-id"].clone();
    world.write(10, 3);
    world.kinesis.split("orders", 0);
    world.write(10, 3);
    world.succeeds("run --until-caught-up").await;
    table.commit(|metadata| {
        metadata["current-snapshot-id"] = earlier.clone();
        metadata["refs"]["main"]["snapshot-id"] = earlier;
    });
    assert_eq!(table.count(), 10);
    world.succeeds("run --until-caught-up").await;
    world.written.assert_once_each(&table.pairs());
}

#[tokio::test]
async fn files_go_an_hour_after_their_snapshot_has_expired_unless_a_tag_needs_them() {
    let (mut world, table) = World::with_iceberg(1).await;
    world.settings["source"]["poll_interval"] = "5ms".into();
    world.settings["sink"]["keep_snapshots"] = 3.into();
    let run = world.start("run");
    world.make_commits(&table, 2).await;
    run.stop().await;
    let tagged = table.head().unwrap();
    table.commit(|metadata| metadata["refs"]["audit"] = json!({"type": "tag", "snapshot-id": tagged["snapshot-id"]}));
    let run = world.start("run");
    world.make_commits(&table, 110).await;
    assert_eq!(table.snapshots().len(), 4);
    assert!(table.manifests_of(&table.head().unwrap()).len() < 20);
    assert!(world.metadata_files("v").len() <= 105);
    assert_eq!(world.metadata_files("shardmux-list").len(), 112);

    let within_the_hour = table.snapshots();
    run.stop().await;
    for file in world.metadata_files("") {
        std::fs::File::open(file).unwrap().set_modified(SystemTime::now() - Duration::from_hours(2)).unwrap();
    }
    world.put("k0");
    world.succeeds("run --until-caught-up").await;
    let readable: Vec<_> = within_the_hour.into_iter().chain(table.head()).collect();
    let lists = readable.iter().map(|snapshot| snapshot["manifest-list"].as_str().unwrap().to_owned());
    assert_eq!(world.metadata_files("shardmux-list"), lists.collect());
    let manifests = readable.iter().flat_map(|snapshot| table.manifests_of(snapshot));
    assert_eq!(world.metadata_files("shardmux-manifest"), manifests.collect());
    assert_eq!(table.data_files_of(&tagged).len(), 2);
    world.written.assert_once_each(&table.pairs());
}

#[tokio::test]
async fn a_table_that_we_cannot_write_is_refused_by_name_and_stays_as_it_is() {
    let column = |required, kind| json!({"id": 50, "name": "extra", "required": required, "type": kind});
    let by_int = json!({"type": "map", "key-id": 51, "key": "int", "value-id": 52, "value": "int"});
    for (pointer, value, words) in [
        ("/format-version", json!(3), "format version 3"),
        ("/schemas/0/fields/0", column(true, json!("long")), "\"extra\" is required"),
        ("/schemas/0/fields/0", column(true, json!("variant")), "\"variant\""),
        ("/schemas/0/fields/0", column(true, by_int), "keys are not strings"),
        ("/partition-specs/0/fields/0/transform", json!("zorder"), "\"zorder\" of \"_time\""),
        ("/location", json!("/elsewhere"), "cannot be moved"),
    ] {
        let (mut world, table) = World::with_iceberg(1).await;
        world.succeeds("run --until-caught-up").await;
        table.commit(|metadata| *metadata.pointer_mut(pointer).unwrap() = value);
        world.settings["sink"]["columns"] = json!([{"name": "cents", "type": "int64"}]);
        world.start("run").exits(2).await.saying(&[words]);
        assert_eq!(table.version(), 2);
    }
}

#[tokio::test]
async fn a_misfit_is_counted_and_its_record_is_kept_whole() {
    let (mut world, table) = World::with_iceberg(1).await;
    world.settings["sink"]["columns"] = json!([{"name": "at", "type": "timestamp"}]);
    let records = [r#"{"at": "1970-01-01T00:00:00.000001Z"}"#, r#"{"at": "1970-01-01T00:00:00.0000001Z"}"#, "[]"];
    for record in records {
        world.kinesis.put("orders", "k", record.as_bytes());
    }
    let (run, admin) = world.with_admin("127.0.0.1").await;
    until("the rows", || table.count() == 3).await;
    assert_eq!(table.column("at"), [Field::TimestampMicros(1), Field::Null, Field::Null]);
    assert_eq!(
        table.column("_rescued"),
        [Field::Null, Field::Bytes(records[1].into()), Field::Bytes(records[2].into())]
    );
    let metrics = crate::support::receiver::call("GET", &format!("{admin}/metrics"), &[], "").await.1;
    assert!(metrics.contains("shardmux_misfit_values_total{column=\"at\"} 1"), "{metrics}");
    run.stop().await.saying(&["\"at\" is finer than a microsecond"]);
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_huge_record_and_thousands_of_partitions_keep_to_the_memory_bound() {
    let (mut world, table) = World::with_iceberg(1).await;
    world.settings["source"]["max_buffer"] = "16MiB".into();
    world.settings["source"]["decode"] = json!(["zstd"]);
    world.settings["sink"]["partition_by"] = json!(["_key"]);
    world.kinesis.put("orders", "huge", &zstd::encode_all(&vec![b'x'; 60 << 20][..], 1).unwrap());
    for key in 0..2100 {
        world.kinesis.put("orders", &format!("../{key}"), &zstd::encode_all(&b"{}"[..], 1).unwrap());
    }
    let run = world.start("run");
    until("the rows", || table.count() == 2101).await;
    assert!(run.peak_mebibytes() < 16 + 128, "{} MiB", run.peak_mebibytes());
    assert_eq!(table.texts("_data").iter().map(String::len).sum::<usize>(), (60 << 20) + 4200);
}

/// The fixture has ten rows of an earlier stream with the same name.
#[tokio::test]
async fn a_table_of_format_3_opens_whole() {
    let (mut world, table, s3) = World::with_iceberg_on_s3(1).await;
    let fixture = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/iceberg-format-3/");
    for file in walkdir::WalkDir::new(fixture).into_iter().flatten().filter(|entry| entry.file_type().is_file()) {
        let name = &file.path().to_str().unwrap()[fixture.len()..];
        s3.buckets.lock().objects.insert(name.into(), std::fs::read(file.path()).unwrap().into());
    }
    world.written.batch(10, 3);
    world.write(10, 3);
    world.succeeds("run --until-caught-up").await;
    world.written.assert_once_each(&table.pairs());
    assert_eq!(table.metadata()["properties"]["shardmux.first-sequence-number"], "1");
    world.settings["state"] = "lost".into();
    world.settings["source"]["filter"] = json!([{"partitionKey": ["k0"]}]);
    world.start("run").exits(2).await.saying(&["sink.job"]);
}
