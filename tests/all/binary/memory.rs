//! Large records and many subtasks keep to `source.max_buffer` + 128 MiB.

use serde_json::json;

use super::World;
use crate::support::process::Process;
use crate::support::{lake, ms, until, until_async};

/// Control characters take six bytes each in JSON.
fn put_expanding(world: &mut World, key: &str, mebibytes: usize) {
    world.settings["source"]["decode"] = json!(["zstd"]);
    world.kinesis.put("orders", key, &zstd::encode_all(&vec![1; mebibytes << 20][..], 1).unwrap());
}

#[track_caller]
fn assert_within_bound(process: &Process, max_buffer: usize) {
    assert!(process.peak_mebibytes() < max_buffer + 128, "{} MiB", process.peak_mebibytes());
}

/// The peak of a command that ends by itself, as last seen before its exit.
async fn peak_of(mut process: Process) -> usize {
    let mut peak = 0;
    until("the exit", || {
        peak = process.try_peak_mebibytes().unwrap_or(peak);
        process.child.try_wait().unwrap().is_some()
    })
    .await;
    process.exits(0).await;
    peak
}

#[tokio::test]
async fn a_record_that_expands_to_the_limit_fits_an_http_batch() {
    for (sink_format, version) in [("json", 1), ("dmux", 2)] {
        let mut world = World::with_http(1).await;
        world.settings["source"]["max_buffer"] = "16MiB".into();
        world.settings["sink"]["format"] = sink_format.into();
        world.settings["sink"]["timeout"] = "60s".into();
        world.settings["sink"]["non_retriable_http_status_codes"] = json!([410]);
        world.settings["dmux"] = json!({"batch_size": 10, "version": version});
        world.http.answer(|_| (ms(0), http::StatusCode::GONE));
        put_expanding(&mut world, "k", 63);
        let run = world.start("run");
        until("the request", || !world.http.requests().is_empty()).await;
        assert!(world.http.requests()[0].body.len() > 63 << 20);
        assert_within_bound(&run, 16);
    }
}

#[tokio::test]
async fn a_record_that_expands_to_the_limit_fits_an_archive_without_compression() {
    let mut world = World::with_archive(1, json!({"compression": "none"})).await;
    world.settings["source"]["max_buffer"] = "128MiB".into();
    put_expanding(&mut world, "k", 63);
    let peak = peak_of(world.start("run --until-caught-up")).await;
    assert!(peak < 128 + 128, "{peak} MiB");
    assert!(lake::all_lines(&world.path("lake"))[0].contains("data_base64"));
}

#[cfg(feature = "parquet")]
#[tokio::test]
async fn a_record_that_expands_to_the_limit_fits_parquet_and_is_read_back_among_small_ones() {
    use parquet::file::reader::{FileReader, SerializedFileReader};
    use parquet::record::RowAccessor;

    let mut world = World::with_archive(1, json!({"format": "parquet", "partition": "all"})).await;
    world.settings["source"]["max_buffer"] = "16MiB".into();
    for mebibytes in [1, 63, 2] {
        put_expanding(&mut world, "k", mebibytes);
    }
    let peak = peak_of(world.start("run --until-caught-up")).await;
    assert!(peak < 16 + 128, "{peak} MiB");
    let mut sizes = Vec::new();
    for file in lake::files(&world.path("lake")).into_values() {
        let reader = SerializedFileReader::new(bytes::Bytes::from(file)).unwrap();
        for row in reader.get_row_iter(None).unwrap() {
            let data = row.unwrap().get_bytes(6).unwrap().clone();
            assert!(data.data() == vec![1; data.len()]);
            sizes.push(data.len() >> 20);
        }
    }
    assert_eq!(sizes, [1, 63, 2]);
}

#[tokio::test]
async fn large_parked_records_are_listed_and_replayed_a_few_at_a_time() {
    let mut world = World::with_http(1).await;
    world.settings["source"]["max_buffer"] = "16MiB".into();
    world.settings["dmux"] = json!({"sideline": {"sideline_response_codes": [422]}});
    world.http.answer(|_| (ms(0), http::StatusCode::UNPROCESSABLE_ENTITY));
    for key in 0..16 {
        put_expanding(&mut world, &format!("k{key}"), 7);
    }
    for command in ["run --until-caught-up", "sideline list", "sideline replay --all --sink file:/dev/null"] {
        let peak = peak_of(world.start(command)).await;
        assert!(peak < 16 + 128, "{command}: {peak} MiB");
    }
    assert_eq!(world.json("state show --json").await["parked_keys"], 0);
}

#[tokio::test]
async fn a_large_record_that_is_stuck_stops_no_other_shard() {
    let mut world = World::with_http(2).await;
    world.settings["source"]["max_buffer"] = "16MiB".into();
    let large = json!({"n": 0, "padding": "x".repeat(7 << 20)}).to_string();
    world.http.status(|key, _| if key == "stuck" { 500 } else { 200 });
    world.settings["sink"]["retry_interval"] = "2s".into();
    world.settings["dmux"] = json!({"batch_size": 10});
    world.kinesis.put_in_shard("orders", 0, Some("stuck"), large.as_bytes(), None);
    let _run = world.start("run");
    until("the stuck record", || !world.http.requests().is_empty()).await;
    world.kinesis.put_in_shard("orders", 1, Some("healthy"), large.as_bytes(), None);
    world.http.until_accepted(1).await;
}

#[tokio::test]
async fn a_member_with_hundreds_of_indexes_keeps_to_the_bound() {
    let mut world = World::new(320).await;
    world.settings["source"] = json!({"streams": ["orders"], "max_buffer": "16MiB", "poll_interval": "30s"});
    world.settings["snapshots"]["interval"] = "30s".into();
    world.settings["watermarks"]["interval"] = "30s".into();
    world.settings["fleet"] = json!({"heartbeat": "10s"});
    let member = world.start("run --subtask-index any --parallelism 320 --sink null");
    until("all claims", || world.path("state/subtasks").read_dir().is_ok_and(|indexes| indexes.count() >= 320)).await;
    let has_owners = async || {
        let shards = world.json("status --json").await["shards"].to_string();
        !shards.contains("no_live_owner")
    };
    until_async("all shards", has_owners).await;
    assert_within_bound(&member, 16);
}
