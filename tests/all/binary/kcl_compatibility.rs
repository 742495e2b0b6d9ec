//! Old clients of KCL, and the keys of its daemon.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::World;
use crate::support::children::{Plan, journal};
use crate::support::process::Process;
use crate::support::until;

impl World {
    /// The file is in ISO 8859-1.
    pub(super) fn run_properties(&self, lines: &str, flags: &str) -> Process {
        let sink = Plan::default().sink("kcl");
        let words: Vec<_> = sink["command"].as_array().unwrap().iter().map(|word| word.as_str().unwrap()).collect();
        let text = format!("executableName={}\nstreamName=orders\napplicationName=billing\n{lines}", words.join(" "));
        std::fs::write(self.path("app.properties"), text.chars().map(|letter| letter as u8).collect::<Vec<_>>())
            .unwrap();
        Process::start(&mut self.bare(&format!("run --config app.properties {flags}")))
    }
}

#[tokio::test]
async fn a_client_of_kcl_1_gets_past_reshards_and_exits_only_once() {
    let mut world = World::new(1).await;
    world.settings["sink"] = Plan { is_of_kcl_1: true, ..Plan::default() }.sink("kcl");
    world.write(30, 5);
    world.kinesis.split("orders", 0);
    world.write(30, 5);
    world.kinesis.merge("orders", 1, 2);
    world.write(30, 5);
    let log = world.succeeds("run --until-caught-up").await.stderr();
    world.written.assert_complete(&world.handled());
    crate::support::orders::assert_key_order(&world.handled());
    assert_eq!(log.matches("panicked").count(), 1, "{log}");
}

#[tokio::test]
async fn a_checkpoint_may_be_a_number_of_56_digits() {
    let mut world = World::new(1).await;
    let plan = Plan { is_of_kcl_1: true, only_checkpoints: Some(vec![("k".into(), 0)]), ..Plan::default() };
    world.settings["sink"] = plan.sink("kcl");
    let sequence = world.kinesis.put("orders", "k", br#"{"n": 0}"#);
    world.kinesis.put("orders", "k", br#"{"n": 1}"#);
    world.catch_up(1).await;
    assert_eq!(world.json("state show --json").await["shards"][0]["sequence"], sequence);
}

#[tokio::test]
async fn a_latin_1_file_of_kcl_1_starts_at_its_time() {
    let mut world = World::new(1).await;
    world.put_minutes_ago("early", 90);
    world.put_minutes_ago("late", 30);
    let start = jiff::Timestamp::now().as_second() - 3600;
    let lines = format!("# Gebühren\nmaxRecords=9\ntableName=Gebühren\ntimestampAtInitialPositionInStream={start}");
    world.run_properties(&lines, "--until-caught-up").exits(0).await.saying(&["--table-name Gebühren"]);
    assert_eq!(world.handled(), [("late".into(), 0)]);
}

#[tokio::test]
async fn it_polls_exactly_where_kcl_would() {
    for (line, subscribes) in [
        ("millisBehindLatestThresholdForReducedTps=1000", false),
        ("pollingConfig.retryGetRecordsInSeconds=0", false),
        ("maxRecords=0", true),
    ] {
        let world = World::new(1).await;
        let has_subscribed = Arc::new(AtomicBool::new(false));
        let seen = has_subscribed.clone();
        world.kinesis.limit(|limits| limits.heartbeat = crate::support::ms(100));
        world.kinesis.on_call(move |call| {
            seen.fetch_or(call.operation == "SubscribeToShard", Relaxed);
            None
        });
        world.run_properties(line, "--until-caught-up").exits(0).await;
        assert_eq!(has_subscribed.load(Relaxed), subscribes, "{line}");
    }
}

#[tokio::test]
async fn a_processor_that_asks_for_empty_batches_gets_them() {
    let world = World::new(1).await;
    let lines = "callProcessRecordsEvenForEmptyRecordList=true\nidleTimeBetweenReadsInMillis=200";
    let run = world.run_properties(lines, "");
    let actions = || journal::<String>(&world.path("journal"), "action");
    until("two batches", || actions().iter().filter(|action| *action == "processRecords").count() >= 2).await;
    run.stop().await;
}

#[tokio::test]
async fn a_key_that_cannot_be_followed_is_refused_and_an_unknown_one_is_named() {
    let world = World::new(1).await;
    for (lines, words) in [
        ("kinesisClient.fipsEnabled=true", "fipsenabled"),
        (
            "kinesisCredentialsProvider.class=DefaultCredentialsProvider\nkinesisCredentialsProvider.profileName=a",
            "--profile",
        ),
    ] {
        world.run_properties(lines, "").exits(2).await.saying(&[words]);
    }
    world.run_properties("maxRecords=9\nstreamNmae=a", "--until-caught-up").exits(0).await.saying(&["streamnmae"]);
}
