use nix::sys::signal::Signal;
use serde_json::json;
use shardmux::emulator::Fault;

use super::World;
use crate::support::orders::{aggregate, assert_key_order};
use crate::support::process::Process;
use crate::support::{ms, until};

#[tokio::test]
async fn the_demo_counts_what_was_delivered() {
    let demo = Process::start(&mut World::new(1).await.bare("demo")).exits(0).await;
    let counts = demo.stdout().lines().skip_while(|line| !line.starts_with("written")).nth(1).unwrap().to_owned();
    assert_eq!(counts.split_whitespace().collect::<Vec<_>>(), ["6000", "6000", "0", "0", "0"]);
}

#[tokio::test]
async fn the_served_demo_takes_the_sdks_calls() {
    let mut world = World::new(1).await;
    let demo = Process::start(&mut world.bare("demo --serve"));
    demo.until_stdout("list-shards").await;
    let url = demo.stdout().split("AWS_ENDPOINT_URL=").nth(1).unwrap().split(' ').next().unwrap().to_owned();
    let client = aws_sdk_kinesis::Client::new(&world.kinesis.sdk_config().into_builder().endpoint_url(&url).build());
    world.site = crate::support::process::Site::new(&url, "made");
    crate::localstack::create_stream(&client, "made", 2).await;
    crate::localstack::write(&client, "made", &mut world.written, 50).await;
    crate::localstack::split(&client, "made", 0).await;
    crate::localstack::write(&client, "made", &mut world.written, 50).await;
    world.written.assert_once_in_order(&world.catch_up(1).await.concat());
    assert_eq!(world.succeeds("tail orders -n 205 --from trim-horizon").await.lines().len(), 205);
    demo.stop().await;
}

#[tokio::test]
async fn lines_hold_the_records_exactly() {
    let world = World::new(1).await;
    let arrival = jiff::Timestamp::now().as_second() * 1000 - 9999;
    let text =
        world.kinesis.put_in_shard("orders", 0, Some("ключ \"\n"), "größe\t\\\0\u{1b}".as_bytes(), Some(arrival));
    let binary = world.kinesis.put_in_shard("orders", 0, None, b"\xff\0", Some(arrival + 3));
    let run = world.succeeds("run --until-caught-up").await;
    let (shard, stream) = ("shardId-000000000000", "orders");
    let expected = [
        json!({"type": "record", "stream": stream, "shard": shard, "sequence": text, "subsequence": 0, "offset": 0, "key": "ключ \"\n", "timestamp": arrival, "data": "größe\t\\\0\u{1b}"}),
        json!({"type": "record", "stream": stream, "shard": shard, "sequence": binary, "subsequence": 0, "offset": 1, "key": null, "timestamp": arrival + 3, "data_base64": "/wA="}),
    ];
    assert_eq!(run.of_type("record"), expected);
    assert_eq!(
        run.of_type("watermark").pop().unwrap(),
        json!({"type": "watermark", "subtask": 0, "parallelism": 1, "timestamp": arrival + 3 - 1001})
    );
    let shards = json!([{"stream": stream, "shard": shard, "sequence": binary, "subsequence": 0, "ended": false}]);
    assert_eq!(
        (&run.lines().pop().unwrap()["shards"], &world.json("state show --json").await["shards"]),
        (&shards, &shards)
    );
}

#[tokio::test]
async fn sigterm_repeats_nothing_and_sigkill_loses_nothing() {
    for signal in [Signal::SIGTERM, Signal::SIGINT, Signal::SIGKILL] {
        let (mut world, mut pairs) = (World::new(3).await, Vec::new());
        world.kinesis.limit(|limits| limits.page_records = 10);
        world.write(3000, 50);
        for _ in 0..2 {
            let run = world.start("run");
            until("a second snapshot", || run.of_type("snapshot").len() > 1).await;
            run.signal(signal);
            pairs.extend(if signal == Signal::SIGKILL { run.kill().await } else { run.exits(0).await }.pairs());
        }
        pairs.extend(world.catch_up(1).await.concat());
        assert_key_order(&pairs);
        world.written.assert_complete(&pairs);
        assert!(signal == Signal::SIGKILL || pairs.len() == 3000);
    }
}

#[tokio::test]
async fn a_second_signal_ends_a_drain() {
    let mut world = World::with_http(1).await;
    world.http.answer(|_| (ms(600_000), ()));
    (world.settings["sink"]["timeout"], world.settings["drain_timeout"]) = ("10m".into(), "10m".into());
    world.write(1, 1);
    let run = world.start("run");
    until("the request", || !world.http.requests().is_empty()).await;
    run.signal(Signal::SIGTERM);
    run.until_stderr("stopping").await;
    run.signal(Signal::SIGTERM);
    run.exits(1).await.saying(&["second signal"]);
}

#[tokio::test]
async fn mistakes_about_aws_are_named() {
    let world = World::new(1).await;
    world.start("run --stream ordres").exits(1).await.saying(&["\"ordres\"", "source.streams"]);
    Process::start(world.command("run").env_remove("AWS_REGION")).exits(2).await.saying(&["AWS_REGION"]);
    Process::start(world.command("run").env_remove("AWS_ACCESS_KEY_ID")).exits(1).await.saying(&["no AWS credentials"]);
    let closed = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    world.start(&format!("run --endpoint-url http://{closed}")).exits(1).await.saying(&["did not reach the endpoint"]);
    assert!(!world.path("state").exists());
}

#[tokio::test]
async fn subtasks_that_start_together_share_one_consumer() {
    let mut world = World::new(4).await;
    world.kinesis.limit(|limits| limits.heartbeat = ms(100));
    world.kinesis.on_call(|call| (call.operation == "RegisterStreamConsumer").then_some(Fault::Delay(ms(500))));
    world.settings["source"]["consumer"] = "billing".into();
    world.write(100, 30);
    world.written.assert_once_each(&world.catch_up(4).await.concat());
    world.succeeds("consumer deregister --yes").await.saying(&["is deregistered"]);
    world.succeeds("consumer deregister --yes").await.saying(&["was not registered"]);
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn memory_keeps_to_the_budget_with_the_sink_down() {
    let tiny_parts = aggregate(&crate::support::orders::Written::default().batch(40_000, 40_000));
    let large = json!({"n": 0, "padding": "x".repeat(400_000)}).to_string().into_bytes();
    for (shards, records, data) in [(4, 40, tiny_parts), (400, 400, large)] {
        let (mut world, reads) = (World::with_http(shards).await, std::sync::Arc::new(parking_lot::Mutex::new(0)));
        world.http.answer(|_| (ms(600_000), ()));
        (world.settings["source"]["max_buffer"], world.settings["source"]["poll_interval"]) =
            ("32MiB".into(), "1s".into());
        (0..records)
            .for_each(|index| drop(world.kinesis.put_in_shard("orders", index % shards, Some("a"), &data, None)));
        let counted = reads.clone();
        world.kinesis.on_call(move |call| (call.operation == "GetRecords").then(|| *counted.lock() += 1).and(None));
        let (run, admin) = world.with_admin("127.0.0.1").await;
        let is_full = async || {
            // Serving the replies stalls this thread for longer than the admin server waits for a request.
            let url = format!("{admin}/status");
            let ask = move || {
                let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
                runtime.block_on(crate::support::receiver::call("GET", &url, &[], "")).1
            };
            let status = tokio::task::spawn_blocking(ask).await.unwrap();
            *reads.lock() >= shards && status.matches("budget_full").count() >= shards * 3 / 4
        };
        crate::support::until_async("a full budget", is_full).await;
        assert!(run.peak_mebibytes() < 32 + 128, "{} MiB with {shards} shards", run.peak_mebibytes());
    }
}
