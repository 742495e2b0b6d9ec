//! What the page's server sends, and what a terminal gets. tests/browser has the page itself.

use serde_json::json;
use shardmux::emulator::Fault;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::World;
use crate::support::process::Process;
use crate::support::receiver::call;

impl World {
    /// `status --web`, and its URL.
    async fn with_page(&self) -> (Process, String) {
        let web = self.start("status --web 127.0.0.1:0");
        web.until_stdout("Ctrl-C").await;
        let url =
            web.stdout().split(' ').find(|word| word.starts_with("http")).unwrap().trim_end_matches('/').to_owned();
        (web, url)
    }
}

#[tokio::test]
async fn silent_streams_are_not_blamed_on_the_store() {
    let mut world = World::new(1).await;
    world.kinesis.create_stream("refunds", 1);
    world.settings["source"]["streams"] = json!(["orders", "refunds"]);
    world.catch_up(1).await;
    world.kinesis.on_call(|_| Some(Fault::Hang));
    let (_web, url) = world.with_page().await;
    let job = call("GET", &format!("{url}/job"), &[], "").await.1;
    assert!(job.contains("only stored shards are shown"), "{job}");
}

#[tokio::test]
async fn the_page_has_a_strict_policy_and_refuses_a_foreign_host_on_loopback() {
    let world = World::new(1).await;
    let (_run, admin) = world.with_admin("127.0.0.1").await;
    let (web, web_url) = world.with_page().await;
    for url in [&admin, &web_url] {
        let mut socket = tokio::net::TcpStream::connect(url.trim_start_matches("http://")).await.unwrap();
        let mut reply = String::new();
        socket.write_all(b"GET / HTTP/1.1\r\nhost: localhost:1\r\n\r\n").await.unwrap();
        socket.read_to_string(&mut reply).await.unwrap();
        assert!(reply.contains("content-security-policy: default-src 'none'") && !reply.contains("unsafe-"), "{reply}");
        assert!(call("GET", &format!("{url}/job"), &[], "").await.1.contains("shardId-000000000000"));
        for route in ["", "job"] {
            assert_eq!(call("GET", &format!("{url}/{route}"), &[("host", "rebound.example")], "").await.0, 403);
        }
    }
    assert_eq!(call("POST", &format!("{web_url}/pause"), &[], "").await.0, 404);
    web.stop().await;
    world.start("status --web nowhere").exits(2).await.saying(&["--web"]);
}

#[tokio::test]
async fn tables_and_help_fit_80_columns() {
    let mut world = World::with_http(1).await;
    let stream = "long-".repeat(20);
    world.kinesis.create_stream(&stream, 2);
    world.kinesis.put(&stream, &"key".repeat(80), world.written.next("key").to_string().as_bytes());
    world.settings["source"]["streams"] = json!([stream, "orders"]);
    world.settings["state"] = "folder-".repeat(15).into();
    world.settings["dmux"] = json!({"sideline": {"sidelineResponseCodes": [422]}});
    world.http.answer(|_| (std::time::Duration::ZERO, (http::StatusCode::UNPROCESSABLE_ENTITY, "no".repeat(99))));
    world.succeeds("run --until-caught-up").await;

    let mut outputs = Vec::new();
    for words in ["status", "state show", "sideline list", "state reset --to 1h --yes"] {
        outputs.push(world.succeeds(words).await.stdout());
    }
    for command in ["", "run", "tail", "status", "check", "demo", "state reset", "state import", "sideline replay"] {
        outputs.push(Process::start(&mut world.bare(&format!("{command} --help"))).exits(0).await.stdout());
    }
    for line in outputs.iter().flat_map(|output| output.lines()) {
        assert!(line.chars().count() <= 80, "{line}");
    }
    let status = world.json("status --json").await;
    assert_eq!(status["parked"][0]["key"], "key".repeat(80));
    let help = &outputs[5];
    assert!(help.find("--sink <") < help.find("--parallelism <") && help.find("--config <") < help.find("--region <"));
}

#[tokio::test]
async fn the_endpoint_scales_to_even_shards_and_keeps_key_order() {
    let mut world = World::new(4).await;
    let client = aws_sdk_kinesis::Client::new(&world.kinesis.sdk_config());
    let scale = |count| {
        client
            .update_shard_count()
            .stream_name("orders")
            .scaling_type("UNIFORM_SCALING".into())
            .target_shard_count(count)
    };
    for count in [8, 5, 7, 4, 2, 1] {
        world.write(50, 10);
        scale(count).send().await.unwrap();
        let shards = client.list_shards().stream_name("orders").send().await.unwrap().shards.unwrap();
        let open =
            shards.iter().filter(|shard| shard.sequence_number_range().unwrap().ending_sequence_number().is_none());
        let bounds = open.map(|shard| shard.hash_key_range().unwrap());
        let width = |range: &aws_sdk_kinesis::types::HashKeyRange| {
            range.ending_hash_key().parse::<f64>().unwrap() - range.starting_hash_key().parse::<f64>().unwrap()
        };
        let shares: Vec<_> = bounds.map(|range| (2f64.powi(128) / width(range) * 1000.0).round() as i32).collect();
        assert_eq!(shares, vec![count * 1000; count as usize]);
    }
    assert!(scale(3).send().await.is_err());
    world.written.assert_once_in_order(&world.catch_up(1).await[0]);
}
