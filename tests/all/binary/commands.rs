use std::sync::Arc;

use parking_lot::Mutex;

use super::World;
use crate::support::orders::aggregate;
use crate::support::process::Process;

#[tokio::test]
async fn check_tries_everything_and_reads_no_record() {
    let (mut world, calls) = (World::with_http(500).await, Arc::<Mutex<Vec<String>>>::default());
    let noted = calls.clone();
    world.kinesis.on_call(move |call| {
        noted.lock().push(call.operation.clone());
        None
    });
    let even = world.succeeds("check --parallelism 32").await.saying(&[
        "500 open shards",
        "conditional writes",
        "takes connections",
    ]);
    assert!(!even.stdout().contains("warning"));
    world.settings["source"]["assigner"] = "flink".into();
    world.succeeds("check --parallelism 32").await.saying(&["warning: skew", "from 0 to"]);
    assert!(calls.lock().iter().all(|operation| !operation.starts_with("Get")));

    let closed = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let failed = world.start(&format!("check --stream orders --stream refunds --sink http://{closed}")).exits(1).await;
    failed.saying(&["ok    stream orders", "FAIL  stream refunds", "FAIL  sink: sink.endpoint"]);
}

#[tokio::test]
async fn tail_starts_at_latest_unpacks_aggregates_and_keeps_no_state() {
    let mut world = World::new(3).await;
    world.kinesis.put_in_shard(
        "orders",
        0,
        Some("old"),
        b"long ago",
        Some(jiff::Timestamp::now().as_millisecond() - 60_000),
    );
    let (polled, is_polled) = std::sync::mpsc::channel();
    world.kinesis.on_call(move |call| (call.operation == "GetRecords").then(|| polled.send(())).and(None));
    let tail = Process::start(&mut world.bare("tail orders --limit 5"));
    crate::support::until("a poll", || is_polled.try_recv().is_ok()).await;
    world.kinesis.put("orders", "a", &aggregate(&world.written.batch(9, 3)));
    assert_eq!(tail.exits(0).await.pairs(), world.written.pairs[..5]);
    let raw = Process::start(&mut world.bare("tail orders --raw --from 5m --until-caught-up")).exits(0).await.stdout();
    assert!(raw.lines().count() == 10 && raw.lines().any(|line| line == "long ago"));
    assert!(!world.path("shardmux-state").exists());
}

#[tokio::test]
async fn help_has_examples_and_completions_know_the_commands() {
    let world = World::new(1).await;
    for (words, expected) in [
        ("--help", "Examples:"),
        ("run --help", "Examples:"),
        ("completions bash", "--until-caught-up"),
        ("completions zsh", "sideline"),
    ] {
        Process::start(&mut world.bare(words)).exits(0).await.saying(&[expected]);
    }
    Process::start(&mut world.bare("sideline drop")).exits(2).await.saying(&["--key", "--all"]);
}

#[tokio::test]
async fn check_looks_for_the_consumer() {
    let world = World::new(1).await;
    world.succeeds("check --consumer billing").await.saying(&["will be registered"]);
    let check = world.start("check --consumer arn:aws:kinesis:us-east-1:123456789012:stream/orders/consumer/billing:1");
    check.exits(1).await.saying(&["FAIL  consumer on orders", "does not exist"]);
}
