//! Settings that would send records somewhere else than their author thinks.

use serde_json::json;

use super::World;
use crate::support::process::Process;

#[tokio::test]
async fn a_variable_that_names_no_setting_is_refused_with_the_likely_one() {
    let world = World::new(1).await;
    for (name, meant) in [
        ("SHARDMUX_SINK_ENDPOINT", "SHARDMUX_SINK__ENDPOINT"),
        ("SHARDMUX_SINK", "SHARDMUX_SINK__ENDPOINT"),
        ("SHARDMUX_SOURCE__STREAM", "SHARDMUX_SOURCE__STREAMS"),
        ("SHARDMUX_PROFILE", "AWS_PROFILE"),
    ] {
        let run = Process::start(world.command("run").env(name, "dummy-secret")).exits(2).await.saying(&[name, meant]);
        assert!(!run.stderr().contains("dummy-secret") && !world.path("state").exists());
    }
    let of_a_service =
        ["SHARDMUX_PORT", "SHARDMUX_A_PORT_80_TCP", "SHARDMUX_SERVICE_HOST", "SHARDMUX_SERVICE_PORT_WEB"];
    Process::start(world.command("run --until-caught-up").envs(of_a_service.map(|name| (name, "1")))).exits(0).await;
}

#[tokio::test]
async fn keys_that_the_chosen_sink_would_never_see_are_refused() {
    let mut world = World::new(1).await;
    for (sink, words) in [
        (json!({"endpoint": "http://127.0.0.1:1", "path": "lines"}), "sink.path"),
        (json!({"type": "stdout", "endpoint": "http://127.0.0.1:1"}), "sink.endpoint"),
        (json!({"token_file": "token"}), "no sink is chosen"),
        (json!({"endpoint": "http://127.0.0.1:1", "tls": {"ca": "ca.pem"}}), "nothing would be encrypted"),
        (json!({"endpont": "http://127.0.0.1:1"}), "did you mean `endpoint`"),
    ] {
        world.settings["sink"] = sink;
        world.start("run").exits(2).await.saying(&[words]);
    }
}

#[tokio::test]
async fn the_sink_flag_replaces_only_a_sink_of_another_type() {
    let mut world = World::new(1).await;
    world.put("k");
    world.settings["sink"] = json!({"endpoint": "http://127.0.0.1:1", "headers": [{"name": "x-team", "value": "a"}]});
    assert_eq!(world.succeeds("run --until-caught-up --sink stdout --state look").await.pairs().len(), 1);
    world.succeeds(&format!("run --until-caught-up --sink http://{}/in", world.http.address)).await;
    assert_eq!(world.http.requests()[0].head.headers["x-team"], "a");
}

#[tokio::test]
async fn a_key_may_be_in_either_case_but_not_in_both() {
    let mut world = World::with_http(1).await;
    world.settings["dmux"] = json!({"sideline": {"sidelineResponseCodes": [422], "sideline_response_codes": [400]}});
    world.start("run").exits(2).await.saying(&["given twice"]);
}

#[tokio::test]
async fn a_filter_that_no_record_can_match_is_refused() {
    let mut world = World::new(1).await;
    let table = world.kinesis.create_table_stream("items", 1);
    for (stream, pattern, words) in [
        ("orders", json!({"status": ["paid"]}), "go under \"data\""),
        ("orders", json!({"partitionKey": [5]}), "always text"),
        ("orders", json!({"eventName": ["INSERT"]}), "/eventName"),
        (&table, json!({"data": {"status": ["paid"]}}), "NewImage"),
        (&table, json!({"dynamodb": {"NewImage": {"status": ["paid"]}}}), "needs its type"),
        (&table, json!({"eventName": ["UPDATE"]}), "MODIFY"),
    ] {
        world.settings["source"]["filter"] = json!([pattern]);
        for command in ["run", "check"] {
            world.start(&format!("{command} --stream {stream}")).exits(2).await.saying(&["source.filter", words]);
        }
    }
}

#[tokio::test]
async fn a_column_keeps_its_type_and_takes_no_partitions_name() {
    let column = |name: &str, kind: &str| json!([{"name": name, "pointer": "/n", "type": kind}]);
    let mut world = World::with_archive(1, json!({"format": "parquet", "columns": column("Hour", "int64")})).await;
    world.start("run").exits(2).await.saying(&["hour="]);
    world.settings["sink"]["columns"] = column("n", "int64");
    world.put("k");
    world.catch_up(1).await;
    world.settings["sink"]["columns"] = column("n", "double");
    world.start("run").exits(2).await.saying(&["sink.columns", "int64"]);
    // An archive of an earlier release has no record of its types.
    std::fs::remove_file(world.path("lake/_shardmux/_columns-000001")).unwrap();
    world.start("run").exits(2).await.saying(&["sink.columns", "int64"]);
}
