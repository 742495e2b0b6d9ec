//! KCL processors and Lambda handlers.

use std::time::Duration;

use axum::response::IntoResponse;
use http::StatusCode;
use serde_json::{Value, json};

use super::World;
use crate::support::children::{Plan, journal};
use crate::support::orders::{Pair, aggregate};
use crate::support::process::Process;
use crate::support::{until, until_async};

fn of_key(key: &str, numbers: impl IntoIterator<Item = u64>) -> Vec<Pair> {
    numbers.into_iter().map(|n| (key.into(), n)).collect()
}

fn is_alive(process: u32) -> bool {
    let stat = std::fs::read_to_string(format!("/proc/{process}/stat"));
    stat.is_ok_and(|stat| !stat.contains(") Z "))
}

#[tokio::test]
async fn a_processor_is_closed_as_kcl_closes_it_and_a_clean_stop_repeats_nothing() {
    let mut world = World::new(1).await;
    world.settings["sink"] = Plan::default().sink("kcl");
    world.write(30, 5);
    world.kinesis.split("orders", 0);
    world.write(30, 5);
    let log = world.succeeds("run --until-caught-up").await.saying(&["stray \\u{1b}[31m output"]).stderr();
    assert!(!log.contains("WARN"), "{log}");
    let actions: Vec<String> = journal(&world.path("journal"), "action");
    assert_eq!(actions[..3], ["initialize", "processRecords", "shardEnded"]);
    assert_eq!(actions.last().unwrap(), "leaseLost");
    let errors: Vec<Option<String>> = journal(&world.path("journal"), "checkpoint");
    assert!(errors.iter().flatten().eq(["InvalidStateException"; 5]), "only those in initialize and leaseLost fail");
    world.write(30, 5);
    world.catch_up(1).await;
    world.written.assert_once_in_order(&world.handled());
}

#[tokio::test]
async fn a_processor_that_dies_or_hangs_goes_on_after_its_checkpoint_inside_an_aggregate() {
    let mut world = World::new(1).await;
    let plan = Plan {
        only_checkpoints: Some(of_key("k0", [2, 5])),
        dies_at: of_key("k0", [4]),
        hangs_at: of_key("k0", [8]),
        ..Plan::default()
    };
    world.settings["sink"] = plan.sink("kcl");
    world.settings["sink"]["timeout"] = "3s".into();
    let parts = world.written.batch(10, 1);
    world.kinesis.put("orders", "k0", &aggregate(&parts));
    world.succeeds("run --until-caught-up").await.saying(&["exit status: 7", "sink.timeout"]);
    assert_eq!(world.handled(), of_key("k0", (0..4).chain(3..8).chain(6..10)));
    assert_eq!(world.json("state show --json").await["shards"][0]["subsequence"], 5);
}

#[tokio::test]
async fn a_shard_does_not_end_without_a_checkpoint_and_status_says_so() {
    let mut world = World::new(1).await;
    world.settings["sink"] = Plan { only_checkpoints: Some(Vec::new()), ..Plan::default() }.sink("kcl");
    world.put("k");
    world.kinesis.split("orders", 0);
    world.put("k");
    let run = world.start("run");
    run.until_stderr("its state is in").await;
    until_async("the cause", async || {
        world.succeeds("status").await.stdout().contains("did not checkpoint in shardEnded")
    })
    .await;
    run.stop().await;
    assert!(world.handled().iter().all(|(_, n)| *n == 0));
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn no_child_or_grandchild_outlives_a_kill() {
    for kind in ["kcl", "lambda"] {
        let mut world = World::new(1).await;
        let mut sink = Plan { hangs_at: of_key("k", [0]), ..Plan::default() }.sink(kind);
        sink["command"].as_array_mut().unwrap().splice(..0, ["sh", "-c", "\"$@\"; exit", "sh"].map(Value::from));
        world.settings["sink"] = sink;
        world.put("k");
        let run = world.start("run");
        let hung = || journal::<u32>(&world.path("journal"), "hung").pop();
        until("the child to hang", || hung().is_some()).await;
        run.kill().await;
        until("the child to end", || !is_alive(hung().unwrap())).await;
    }
}

#[tokio::test]
async fn a_command_that_cannot_start_is_bad_settings() {
    let mut world = World::new(1).await;
    std::fs::write(world.path("app.py"), "").unwrap();
    for (sink, words) in [
        (json!({"type": "kcl", "command": ["app.py"]}), "write ./"),
        (json!({"type": "lambda", "command": "python3 app.py"}), "each word"),
        (json!({"type": "lambda", "command": ["./app.py"]}), "executable"),
        (json!({"type": "lambda", "command": []}), "list of words"),
        (json!({"command": ["sh"]}), "sink.type"),
        (json!({"function": "../x"}), "sink.function"),
    ] {
        world.settings["sink"] = sink;
        world.start("run").exits(2).await.saying(&[words]);
        world.start("check").exits(2).await.saying(&[words]);
    }
}

#[tokio::test]
async fn a_properties_file_runs_as_people_save_it() {
    let mut world = World::new(2).await;
    let sink = Plan::default().sink("kcl");
    let words: Vec<_> = sink["command"].as_array().unwrap().iter().map(|word| word.as_str().unwrap()).collect();
    let text = format!(
        "\u{feff}# Créé dans C:\\users\\\r\nexecutableName = {}\r\nstreamArn=arn:aws:kinesis:us-east-5:000000000000:stream/orders \r\n\
         applicationName:billing\r\nAWSCredentialsProvider = Vault|a-secret\r\ninitialPositionInStream\ttrim_horizon\r\n",
        words.join(" \\\r\n  ")
    );
    std::fs::write(world.path("app.properties"), &text).unwrap();
    world.write(20, 5);
    let run = |flags: &str| Process::start(&mut world.bare(&format!("run --config app.properties {flags}")));
    assert!(!run("").exits(2).await.saying(&["AwsCredentialsProvider"]).stderr().contains("a-secret"));
    world.save_profile("billing", "BILLING");
    run("--until-caught-up --profile billing").exits(0).await.saying(&["state import", "shardmux-state-billing"]);
    world.written.assert_once_in_order(&world.handled());

    std::fs::write(world.path("app.properties"), text + "maxRecords = many").unwrap();
    Process::start(&mut world.bare("run --config app.properties")).exits(2).await.saying(&["maxRecords"]);
}

#[tokio::test]
async fn a_handlers_bad_record_is_parked_and_replayed_and_one_too_large_is_never_sent() {
    let mut world = World::new(2).await;
    let plan = Plan { refuses: of_key("k3", [2]), dies_at: of_key("k5", [1]), ..Plan::default() };
    world.settings["sink"] = plan.sink("lambda");
    world.settings["sink"]["retry_interval"] = "10ms".into();
    world.settings["dmux"] = json!({"sideline": {"retries": 2}});
    world.write(100, 20);
    world.kinesis.put("orders", "large", &vec![b'x'; 5 << 20]);
    world.catch_up(1).await;
    world.succeeds("sideline list").await.saying(&["batchItemFailures", "too large"]);
    assert_eq!(world.succeeds("sideline list --json --key k3").await.pairs(), of_key("k3", 2..5));
    std::fs::write(world.path("cured"), "").unwrap();
    world.succeeds("sideline replay --key k3").await;
    world.written.assert_complete(&world.handled());
    crate::support::orders::assert_key_order(&world.handled());
}

#[tokio::test]
async fn only_a_true_success_of_a_deployed_function_acknowledges() {
    let mut world = World::new(1).await;
    let arn = world.kinesis.create_table_stream("users", 1);
    world.kinesis.put("users", "ann", b"new");
    world.settings["source"]["streams"] = json!([arn]);
    world.settings["sink"] =
        json!({"function": "arn:aws:lambda:eu-west-1:123456789012:function:billing:live", "retry_interval": "5ms"});
    let mut replies = [
        ([("x-amz-function-error", "Unhandled")], r#"{"errorMessage": "out of stock"}"#).into_response(),
        StatusCode::ACCEPTED.into_response(),
        StatusCode::TOO_MANY_REQUESTS.into_response(),
        r#"{"batchItemFailures": [{"itemIdentifier": "1"}]}"#.into_response(),
    ]
    .into_iter();
    world.http.answer(move |_| (Duration::ZERO, replies.next().unwrap_or_else(|| "null".into_response())));
    let mut command = world.command("run --until-caught-up");
    command.env("AWS_ENDPOINT_URL_LAMBDA", format!("http://{}", world.http.address));
    Process::start(&mut command).exits(0).await.saying(&["out of stock"]);

    let requests = world.http.requests();
    assert_eq!(requests.len(), 5);
    let last = &requests[4];
    assert!(last.head.uri.path().ends_with("%3Afunction%3Abilling%3Alive/invocations"));
    assert!(last.head.headers["authorization"].to_str().unwrap().contains("/eu-west-1/lambda/aws4_request"));
    let change = &serde_json::from_slice::<Value>(&last.body).unwrap()["Records"][0];
    assert_eq!((&change["eventSourceARN"], &change["dynamodb"]["Keys"]["id"]["S"]), (&json!(arn), &json!("ann")));
}

#[tokio::test]
async fn a_handler_gets_the_region_and_the_profile_that_flags_choose() {
    let mut world = World::new(1).await;
    world.settings["sink"] = Plan::default().sink("lambda");
    world.save_profile("staging", "STAGING");
    world.put("k");
    world.succeeds("run --until-caught-up --region eu-west-1 --profile staging").await;
    let variables = journal::<Value>(&world.path("journal"), "started").remove(0);
    let names = ["AWS_REGION", "AWS_DEFAULT_REGION", "AWS_PROFILE", "AWS_ACCESS_KEY_ID"];
    assert_eq!(json!(names.map(|name| &variables[name])), json!(["eu-west-1", "eu-west-1", "staging", null]));
}

#[tokio::test]
async fn a_bad_part_of_an_aggregate_is_found_by_halving() {
    let mut world = World::new(1).await;
    let parts = world.written.batch(80, 80);
    world.kinesis.put("orders", "k0", &aggregate(&parts));
    world.settings["sink"] = Plan { refuses: of_key("k60", [0]), ..Plan::default() }.sink("lambda");
    world.settings["sink"]["retry_interval"] = "10ms".into();
    world.settings["dmux"] = json!({"sideline": {"retries": 2}});
    world.catch_up(1).await;
    assert_eq!(world.succeeds("sideline list --json --key k60").await.pairs(), of_key("k60", [0]));
    assert!((79..3 * 80).contains(&world.handled().len()), "{} were handled", world.handled().len());
}

#[tokio::test]
async fn a_processor_that_stays_silent_or_will_not_exit_is_reported() {
    let mut world = World::new(1).await;
    let mut sink = Plan { starts_late: true, ..Plan::default() }.sink("kcl");
    sink["command"].as_array_mut().unwrap().splice(..0, ["sh", "-c", "\"$@\"; /bin/sleep 100", "sh"].map(Value::from));
    world.settings["sink"] = sink;
    world.put("k");
    let run = world.start("run");
    run.until_stderr("has not finished initialize").await;
    until_async("the cause", async || world.succeeds("status").await.stdout().contains("sink.timeout")).await;
    std::fs::write(world.path("go"), "").unwrap();
    until("the record", || !world.handled().is_empty()).await;
    run.stop().await.saying(&["after its stdin was closed"]);
}
