//! What handlers and deployed functions expect of Lambda.

use std::collections::{BTreeMap, BTreeSet};

use axum::response::IntoResponse;
use serde_json::{Value, json};

use super::World;
use crate::support::children::{Plan, journal};
use crate::support::orders::aggregate;
use crate::support::{ms, until};

impl World {
    /// The receiver stands in for Lambda's Invoke.
    async fn with_function() -> Self {
        let mut world = Self::new(1).await;
        world.settings["sink"] = json!({"function": "billing", "retry_interval": "10ms"});
        let endpoint = format!("http://{}", world.http.address);
        world.variables.push(("AWS_ENDPOINT_URL_LAMBDA", endpoint));
        world
    }
}

#[tokio::test]
async fn each_part_has_its_own_id_and_a_handler_has_a_trace_and_utc() {
    let mut world = World::new(1).await;
    world.settings["sink"] = Plan::default().sink("lambda");
    let parts = world.written.batch(3, 1);
    world.kinesis.put("orders", "k0", &aggregate(&parts));
    world.catch_up(1).await;
    let events: Vec<Value> = journal(&world.path("journal"), "event");
    let records = || events.iter().flat_map(|event| event["Records"].as_array().unwrap());
    assert_eq!(records().map(|record| record["eventID"].as_str()).collect::<BTreeSet<_>>().len(), 3);
    assert!(records().map(|record| record["kinesis"]["subSequenceNumber"].as_u64().unwrap()).eq(0..3));
    let trace: String = journal(&world.path("journal"), "trace").remove(0);
    assert_eq!(trace.split(['=', '-', ';']).map(str::len).collect::<Vec<_>>(), [4, 1, 8, 24, 6, 16, 7, 1], "{trace}");
    let variables: BTreeMap<String, String> = journal(&world.path("journal"), "started").pop().unwrap();
    assert_eq!(variables["TZ"], ":UTC");
}

#[tokio::test]
async fn an_aggregate_can_stay_whole_and_a_change_of_that_reuses_no_offset() {
    let mut world = World::new(1).await;
    let packed = aggregate(&world.written.batch(3, 1));
    world.kinesis.put("orders", "k0", &packed);
    assert_eq!(world.catch_up(1).await.concat().len(), 3);
    world.kinesis.put("orders", "k0", &packed);
    world.settings["source"]["deaggregate"] = false.into();
    let lines = world.succeeds("run --until-caught-up").await.of_type("record");
    assert_eq!(lines.len(), 1);
    assert_eq!(lines[0]["data_base64"], base64_simd::STANDARD.encode_to_string(&packed));
    assert_eq!(lines[0]["offset"], 1_000_000_000_003u64);
}

#[tokio::test]
async fn a_function_that_cannot_load_parks_nothing() {
    let mut world = World::with_function().await;
    world.settings["dmux"] = json!({"sideline": {"retries": 1}});
    let mut failures = 0..6;
    world.http.answer(move |_| {
        let error = json!({"errorType": "Runtime.ImportModuleError", "errorMessage": "Unable to import module"});
        match failures.next() {
            Some(_) => (ms(0), ([("x-amz-function-error", "Unhandled")], error.to_string()).into_response()),
            None => (ms(0), "null".into_response()),
        }
    });
    world.put("k");
    world.catch_up(1).await;
    assert_eq!(world.http.requests().len(), 7);
    assert_eq!(world.json("state show --json").await["parked_keys"], 0);
}

#[tokio::test]
async fn a_function_that_outlasts_the_timeout_is_waited_for_and_not_run_twice() {
    let mut world = World::with_function().await;
    world.settings["sink"]["timeout"] = "100ms".into();
    world.http.answer(|_| (ms(1500), "null"));
    world.put("k");
    world.succeeds("run --until-caught-up").await.saying(&["has not answered within sink.timeout"]);
    assert_eq!(world.http.requests().len(), 1);
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_waiting_invocation_has_tcp_keep_alive() {
    let mut world = World::with_function().await;
    world.http.answer(|_| (ms(600_000), "null"));
    world.put("k");
    let _run = world.start("run");
    let peer = format!("0100007F:{:04X}", world.http.address.port());
    let has_timer = |row: &str| matches!(row.split_whitespace().collect::<Vec<_>>()[..], [_, _, to, _, _, timer, ..] if to == peer && timer.starts_with("02"));
    until("the timer", || std::fs::read_to_string("/proc/net/tcp").unwrap().lines().any(has_timer)).await;
}
