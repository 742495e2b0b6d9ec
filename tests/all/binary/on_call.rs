//! Problems that no error announces, the commands that `status` shows, and the way past one bad record.

use serde_json::{Value, json};
use shardmux::emulator::Fault;

use super::World;
use crate::support::children::Plan;
use crate::support::process::Process;
use crate::support::receiver::{Receiver, call};
use crate::support::{until, until_async};

impl World {
    /// Waits until `status` has a problem whose cause has these words, and gives the whole status.
    async fn until_problem(&self, words: &str) -> Value {
        let mut status = Value::Null;
        until_async(words, async || {
            status = self.json("status --json").await;
            status["problems"]
                .as_array()
                .unwrap()
                .iter()
                .any(|problem| problem["cause"].as_str().unwrap().contains(words))
        })
        .await;
        status
    }

    async fn until_well(&self) -> Value {
        let mut status = Value::Null;
        until_async("a job without problems", async || {
            status = self.json("status --json").await;
            status["problems"] == json!([])
        })
        .await;
        status
    }

    async fn with_parked_keys() -> Self {
        let mut world = Self::with_http(1).await;
        world.settings["dmux"] = json!({"sideline": {"sideline_response_codes": [422]}});
        world.http.status(|_, _| 422);
        world.write(6, 2);
        world.succeeds("run --until-caught-up").await;
        world.http.status(|_, _| 200);
        world
    }
}

#[tokio::test]
async fn a_processor_that_gets_records_and_never_checkpoints_is_a_problem() {
    let mut world = World::new(1).await;
    world.settings["sink"] = Plan { only_checkpoints: Some(Vec::new()), ..Plan::default() }.sink("kcl");
    world.settings["sink"]["checkpoint_timeout"] = "500ms".into();
    let (_run, admin) = world.with_admin("127.0.0.1").await;
    until_async("the problem", async || {
        world.put("k");
        world.json("status --json").await["shards"][0]["reason"] == "not_checkpointing"
    })
    .await;
    assert!(world.until_problem("not checkpointing").await["unsettled_seconds"].as_f64() > Some(0.0));
    let metrics = call("GET", &format!("{admin}/metrics"), &[], "").await.1;
    assert!(metrics.contains("shardmux_problems 1") && metrics.contains("shard_unsettled_seconds{"), "{metrics}");
}

#[tokio::test]
async fn lag_is_unknown_before_the_first_read_and_grows_without_one() {
    let world = World::new(1).await;
    assert_eq!(world.json("status --json").await["lag_seconds"], Value::Null);
    let _run = world.start("run");
    until_async("a lag of 0", async || world.json("status --json").await["lag_seconds"] == 0.0).await;
    let throttled = Fault::Error("ProvisionedThroughputExceededException");
    world.kinesis.on_call(move |call| (call.operation == "GetRecords").then(|| throttled.clone()));
    until_async("a lag", async || world.json("status --json").await["lag_seconds"].as_f64() > Some(1.0)).await;
}

#[tokio::test]
async fn a_stream_that_only_the_job_cannot_list_is_a_problem_until_it_can() {
    let world = World::new(1).await;
    let _run = Process::start(world.command("run").env("AWS_ACCESS_KEY_ID", "job"));
    world.until_well().await;
    let is_denied = |call: &shardmux::emulator::Call| call.operation == "ListShards" && call.access_key == "job";
    world.kinesis.on_call(move |call| is_denied(call).then_some(Fault::Error("AccessDeniedException")));
    world.until_problem("cannot be listed").await;
    world.kinesis.on_call(|_| None);
    world.until_well().await;
}

#[tokio::test]
async fn records_near_their_expiry_are_a_problem_even_for_a_status_that_cannot_list() {
    let mut world = World::with_http(1).await;
    world.http.status(|_, _| 500);
    let arrival = jiff::Timestamp::now().as_millisecond() - 20 * 3_600_000;
    world.kinesis.put_in_shard(
        "orders",
        0,
        Some("k"),
        &world.written.next("k").to_string().into_bytes(),
        Some(arrival),
    );
    let _run = world.start("run");
    world.settings["source"]["streams"] = json!(["absent"]);
    world.until_problem("expire in about").await;
}

#[tokio::test]
async fn a_death_is_a_notice_and_three_are_a_problem_but_a_clean_stop_is_neither() {
    let world = World::new(1).await;
    world.catch_up(1).await;
    for deaths in 0..3 {
        let run = world.start("run");
        run.until_stdout("snapshot").await;
        assert_eq!(world.until_well().await["notices"].as_array().unwrap().len(), deaths.min(1));
        run.kill().await;
    }
    let _run = world.start("run");
    world.until_problem("died three or more times").await;
}

#[tokio::test]
async fn only_shards_with_the_same_cause_share_a_problem() {
    let world = World::with_http(3).await;
    world.http.status(|key, _| if key == "k0" { 400 } else { 500 });
    for shard in 0..3 {
        let key = format!("k{shard}");
        world.kinesis.put_in_shard(
            "orders",
            shard,
            Some(&key),
            json!({"key": key, "n": 0}).to_string().as_bytes(),
            None,
        );
    }
    let _run = world.start("run");
    world.until_problem("status 400").await;
    let status = world.until_problem("and 1 other shard: sink failing with status 500").await;
    assert_eq!(status["problems"].as_array().unwrap().len(), 2);
}

#[tokio::test]
async fn of_many_shards_only_the_worst_are_shown_without_all() {
    let world = World::new(64).await;
    let rows = |shown: Process| shown.stdout().lines().filter(|line| line.ends_with("no live owner")).count();
    assert!(rows(world.succeeds("status").await.saying(&["44 more shards", "--all"])) < 25);
    assert!(rows(world.succeeds("status --all").await) >= 64);
}

#[tokio::test]
async fn a_shown_command_works_in_any_folder_and_a_bare_one_is_refused() {
    let world = World::with_parked_keys().await;
    for command in ["replay --all", "drop --all", "skip --key k0"] {
        Process::start(&mut world.bare(&format!("sideline {command} --yes"))).exits(2).await.saying(&["holds no job"]);
    }
    Process::start(&mut world.bare("status --state state")).exits(0).await.saying(&["${SINK:?"]);
    let shown = world.succeeds("status").await.stdout();
    let command = shown[shown.find("shardmux sideline replay").unwrap()..].split("\n\n").next().unwrap();
    let binary = std::path::Path::new(env!("CARGO_BIN_EXE_shardmux"));
    let mut shell = std::process::Command::new("/bin/sh");
    shell.args(["-c", command]).current_dir("/").env_clear().env("PATH", binary.parent().unwrap());
    shell.stdout(std::process::Stdio::piped()).stderr(std::process::Stdio::piped());
    Process::start(&mut shell).exits(0).await;
    world.written.assert_once_in_order(&world.http.accepted());
}

#[tokio::test]
async fn skip_discards_one_record_at_a_time_and_the_last_hands_the_key_back() {
    let world = World::with_parked_keys().await;
    assert!(world.start("sideline skip --key k0").exits(2).await.saying(&["status 422", "--yes"]).stdout().is_empty());
    for n in 0..3 {
        assert_eq!(world.succeeds("sideline skip --key k0 --yes").await.pairs(), [("k0".into(), n)]);
    }
    world.start("sideline skip --key k0 --yes").exits(1).await.saying(&["not parked"]);
    let listed = world.succeeds("sideline list").await.stdout();
    assert!(listed.matches("k1").count() == 1 && !listed.contains("k0"), "{listed}");
    world.succeeds("sideline skip --key k1 --yes").await;
    world.succeeds("sideline replay --all").await;
    assert_eq!(world.http.accepted(), [("k1".into(), 1), ("k1".into(), 2)]);
}

#[tokio::test]
async fn a_missing_route_is_named_without_a_token_in_its_path() {
    let mut world = World::new(1).await;
    world.http.answer(|_| (crate::support::ms(0), http::StatusCode::NOT_FOUND));
    world.write(1, 1);
    let run = world.start(&format!("run --sink http://{}/0123456789abcdefgh/in?hush", world.http.address));
    run.until_stderr("/…/in/orders/0/k0/0; ").await;
    let log = run.kill().await.saying(&["--format json"]).stderr();
    assert!(!log.contains("abcdefgh") && !log.contains("hush"), "{log}");
}

#[tokio::test]
async fn cloudwatch_gets_signed_figures_under_the_namespace() {
    let mut world = World::new(1).await;
    let cloudwatch = Receiver::start().await;
    cloudwatch.answer(|_| (crate::support::ms(0), http::StatusCode::FORBIDDEN));
    world.variables.push(("AWS_ENDPOINT_URL_CLOUDWATCH", format!("http://{}", cloudwatch.address)));
    world.settings["metrics"] = json!({"cloudwatch": "AWS/Kinesis"});
    world.start("run").exits(2).await.saying(&["metrics.cloudwatch"]);
    world.settings["metrics"] = json!({"cloudwatch": "shop/billing"});
    world.write(7, 1);
    let run = world.start("run");
    until("the metrics", || !cloudwatch.requests().is_empty()).await;
    let request = &cloudwatch.requests()[0];
    assert!(request.head.headers["authorization"].to_str().unwrap().contains("/us-east-1/monitoring/"));
    let form = String::from_utf8_lossy(&request.body);
    for part in [
        "Action=PutMetricData&Version=2010-08-01&Namespace=shop%2Fbilling&",
        "Problems&MetricData.member.1.Unit=Count&MetricData.member.1.Value=0&",
        "Records&MetricData.member.5.Unit=Count&MetricData.member.5.Value=7&",
    ] {
        assert!(form.contains(part), "{form}");
    }
    run.until_stderr("cloudwatch:PutMetricData").await;
    run.stop().await;
}
