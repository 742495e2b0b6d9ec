use std::io::Write;
use std::process::{Command, Stdio};

use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::World;
use crate::support::receiver::call;
use crate::support::until_async;

async fn get(admin: &str, route: &str) -> String {
    call("GET", &format!("{admin}/{route}"), &[], "").await.1
}

async fn status(admin: &str) -> Value {
    serde_json::from_str(&get(admin, "status").await).unwrap()
}

#[tokio::test]
async fn the_post_routes_are_guarded() {
    let mut world = World::new(1).await;
    let bearer = ("authorization", "Bearer dummy-secret");
    let foreign = ("origin", "http://shop.example");
    type HeadersAndStatus<'a> = (&'a [(&'a str, &'a str)], u16);
    let cases: [(_, _, &[HeadersAndStatus<'_>]); 3] = [
        ("127.0.0.1", None, &[(&[], 200), (&[foreign], 403), (&[("host", "rebound.example")], 403)]),
        ("0.0.0.0", None, &[(&[], 403)]),
        (
            "127.0.0.1",
            Some("dummy-secret"),
            &[(&[], 401), (&[("authorization", "Bearer dummy")], 401), (&[bearer], 200), (&[bearer, foreign], 403)],
        ),
    ];
    for (host, token, requests) in cases {
        world.settings["admin"] = json!({"token": token});
        let (_run, admin) = world.with_admin(host).await;
        for ((headers, expected), route) in
            requests.iter().flat_map(|request| ["pause", "resume", "resize"].map(|route| (request, route)))
        {
            assert_eq!(
                call("POST", &format!("{admin}/{route}"), headers, r#"{"size": 3}"#).await.0,
                *expected,
                "{host} {route} {headers:?}"
            );
        }
        assert_eq!(get(&admin, "healthz").await, "ok\n");
    }
}

#[tokio::test]
async fn requests_are_checked_and_bounded() {
    let world = World::new(1).await;
    let (_run, admin) = world.with_admin("127.0.0.1").await;
    let large = " ".repeat(2000);
    for (method, body, expected) in [
        ("POST", r#"{"size": 0}"#, 400),
        ("POST", "7", 400),
        ("POST", &large, 413),
        ("GET", "", 405),
        ("POST", r#"{"size": 5}"#, 200),
    ] {
        assert_eq!(call(method, &format!("{admin}/resize"), &[], body).await.0, expected, "{body}");
    }
    assert_eq!(status(&admin).await["workers"]["size"], 5);
    let mut dawdler = tokio::net::TcpStream::connect(admin.trim_start_matches("http://")).await.unwrap();
    dawdler.write_all(b"GET /healthz HTTP/1.1\r\n").await.unwrap();
    tokio::time::timeout(crate::support::ms(60_000), dawdler.read_to_end(&mut Vec::new()))
        .await
        .expect("the connection stayed open")
        .ok();
}

#[tokio::test]
async fn health_stays_green_while_the_store_fails_and_status_says_so() {
    let mut world = World::new(1).await;
    world.settings["snapshots"]["max_age"] = "300ms".into();
    let (run, admin) = world.with_admin("127.0.0.1").await;
    run.freeze();
    std::fs::rename(world.path("state"), world.path("moved")).unwrap();
    std::fs::write(world.path("state"), "").unwrap();
    run.signal(nix::sys::signal::Signal::SIGCONT);
    until_async("the pause", async || status(&admin).await["shards"][0]["reason"] == "store_failing").await;
    assert!(status(&admin).await["last_error"]["message"].as_str().unwrap().contains("not stored"));
    assert_eq!((get(&admin, "healthz").await, get(&admin, "readyz").await), ("ok\n".into(), "ready\n".into()));
}

#[tokio::test]
async fn a_subtask_that_waits_for_a_handover_is_ready() {
    let mut world = World::new(2).await;
    let old = world.subtask(1, 2, "");
    old.until_stdout("snapshot").await;
    world.settings["snapshots"]["interval"] = "1s".into();
    let (_new, admin) = world.with_admin("127.0.0.1").await;
    assert_eq!(
        status(&admin).await["shards"][0]["detail"],
        "waiting for handover from subtask 1, which runs with parallelism 2"
    );
}

async fn metrics_after_a_split() -> String {
    let mut world = World::with_http(1).await;
    world.settings["watermarks"]["timestamp"] = "/t".into();
    world.settings["dmux"] = json!({"sideline": {"retries": 1}});
    world.http.status(|key, _| if key == "bad" { 500 } else { 200 });
    world.kinesis.split("orders", 0);
    let put = |key: &str, data: Value| {
        (1..3).for_each(|shard| {
            drop(world.kinesis.put_in_shard("orders", shard, Some(key), data.to_string().as_bytes(), None))
        })
    };
    put("a", json!({"n": 0, "t": 60_000}));
    let (_run, admin) = world.with_admin("127.0.0.1").await;
    until_async("a watermark", async || status(&admin).await["watermark"] == 58_999).await;
    put("late", json!({"n": 0, "t": 5}));
    put("bad", json!({"n": 0}));
    until_async("the parking", async || get(&admin, "metrics").await.contains("shardmux_parked_records_total 2")).await;
    until_async("the late ones", async || get(&admin, "metrics").await.contains("shardmux_late_records_total 2")).await;
    get(&admin, "metrics").await
}

#[tokio::test]
async fn metrics_count_what_happened_and_leave_ended_shards_out() {
    let metrics = metrics_after_a_split().await;
    let samples = [
        r#"shardmux_shard_records_total{stream="orders",shard="shardId-000000000001",subtask="0"} 3"#,
        "shardmux_untimed_records_total 2",
        "shardmux_sink_retries_total 1",
        "shardmux_parked_keys 1",
        "shardmux_sink_duration_seconds_count 6",
        r#"shardmux_watermark_timestamp_seconds{subtask="0"} 58.999"#,
    ];
    assert!(
        samples.iter().all(|sample| metrics.contains(sample)) && !metrics.contains("shardId-000000000000"),
        "{metrics}"
    );
    let alerts = include_str!("../../../examples/prometheus/alerts.yaml");
    let mut used =
        alerts.split(|c: char| !c.is_ascii_alphanumeric() && c != '_').filter(|word| word.starts_with("shardmux_"));
    assert_eq!(used.find(|name| !metrics.contains(&format!("# TYPE {name} "))), None);
}

#[tokio::test]
#[ignore = "needs promtool"]
async fn promtool_accepts_the_metrics() {
    let metrics = metrics_after_a_split().await;
    let mut promtool = Command::new("promtool").args(["check", "metrics"]).stdin(Stdio::piped()).spawn().unwrap();
    promtool.stdin.take().unwrap().write_all(metrics.as_bytes()).unwrap();
    assert!(promtool.wait().unwrap().success());
}
