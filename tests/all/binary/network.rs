//! TLS, HTTP/2 and proxies.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::World;
use crate::support::ms;
use crate::support::process::Process;
use crate::support::tls::TlsFront;

#[tokio::test]
async fn polls_subscriptions_and_the_sink_work_over_tls() {
    for (flags, by_http2) in [("", None), ("--consumer billing", Some("Kinesis_20131202.SubscribeToShard"))] {
        // Enough shards for both widths of connection, and records that pass an HTTP/2 window.
        let mut world = World::new(60).await;
        world.kinesis.limit(|limits| limits.heartbeat = ms(200));
        for key in (0..120).map(|key| format!("k{key}")) {
            let mut data = world.written.next(&key);
            data["padding"] = "x".repeat(70_000).into();
            world.kinesis.put("orders", &key, data.to_string().as_bytes());
        }
        let kinesis = TlsFront::start(world.kinesis.url().into()).await;
        let sink = TlsFront::start(format!("http://{}", world.http.address)).await;
        std::fs::write(world.path("roots.pem"), kinesis.certificate + &sink.certificate).unwrap();
        let words = format!("run --until-caught-up --endpoint-url {} --sink {}/in {flags}", kinesis.url, sink.url);
        let run = Process::start(world.command(&words).env("SSL_CERT_FILE", "roots.pem")).exits(0).await;
        assert!(!run.stderr().contains("WARN"), "{}", run.stderr());
        world.written.assert_once_in_order(&world.http.accepted());
        assert!(kinesis.http2_calls.lock().iter().eq(by_http2));
    }
}

#[tokio::test]
async fn an_unknown_certificate_and_missing_roots_are_named() {
    let world = World::new(1).await;
    let (kinesis, other) =
        (TlsFront::start(world.kinesis.url().into()).await, TlsFront::start(world.kinesis.url().into()).await);
    let run = |flags: &str| {
        Process::start(world.command(&format!("run --until-caught-up {flags}")).env("SSL_CERT_FILE", "roots.pem"))
    };
    std::fs::write(world.path("roots.pem"), other.certificate).unwrap();
    run(&format!("--endpoint-url {}", kinesis.url)).exits(1).await.saying(&["certificate"]);
    std::fs::write(world.path("roots.pem"), "").unwrap();
    run(&format!("--endpoint-url {}", kinesis.url)).exits(1).await.saying(&["ca-certificates"]);
    run("").exits(0).await;
}

#[tokio::test]
async fn a_proxy_applies_to_a_services_own_endpoint() {
    let mut world = World::new(1).await;
    world.write(3, 3);
    let closed = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let mut command = world.command("run --until-caught-up");
    command.env_remove("AWS_ENDPOINT_URL").env("AWS_ENDPOINT_URL_KINESIS", format!("http://{closed}"));
    let run = Process::start(command.env("HTTP_PROXY", world.kinesis.url())).exits(0).await;
    world.written.assert_once_in_order(&run.pairs());
}

/// Forwards connections to `url`. Once `is_cut` is set, nothing more reaches the server, as on an endless round trip.
async fn one_way_link(url: &str, is_cut: Arc<AtomicBool>) -> String {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let own_url = format!("https://{}", listener.local_addr().unwrap());
    let address = url.trim_start_matches("https://").to_owned();
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            let (mut from_client, mut to_client) = client.into_split();
            let (mut from_server, mut to_server) = tokio::net::TcpStream::connect(&address).await.unwrap().into_split();
            tokio::spawn(async move { tokio::io::copy(&mut from_server, &mut to_client).await });
            let is_cut = is_cut.clone();
            tokio::spawn(async move {
                let mut buffer = [0; 4096];
                while let Ok(length @ 1..) = from_client.read(&mut buffer).await {
                    if !is_cut.load(Relaxed) {
                        to_server.write_all(&buffer[..length]).await.ok();
                    }
                }
            });
        }
    });
    own_url
}

#[tokio::test]
async fn a_subscription_takes_a_third_of_a_second_at_full_speed_in_one_round_trip() {
    let mut world = World::new(1).await;
    let front = TlsFront::start(world.kinesis.url().into()).await;
    std::fs::write(world.path("roots.pem"), &front.certificate).unwrap();
    let is_cut = Arc::new(AtomicBool::new(false));
    let words = format!("run --consumer billing --endpoint-url {}", one_way_link(&front.url, is_cut.clone()).await);
    world.put("first");
    let run = Process::start(world.command(&words).env("SSL_CERT_FILE", "roots.pem"));
    run.until_stdout("first").await;
    is_cut.store(true, Relaxed);
    world.kinesis.put("orders", "large", &vec![b'x'; (2 << 20) / 3]);
    run.until_stdout("large").await;
}

#[tokio::test]
async fn shards_that_are_behind_subscribe_again_for_a_wide_window_and_repeat_nothing() {
    let mut world = World::new(14).await;
    world.kinesis.limit(|limits| limits.page_records = 1);
    let an_hour_ago = jiff::Timestamp::now().as_millisecond() - 3_600_000;
    for shard in (0..14).cycle().take(14 * 20) {
        let key = format!("k{shard}");
        let data = world.written.next(&key).to_string();
        world.kinesis.put_in_shard("orders", shard, Some(&key), data.as_bytes(), Some(an_hour_ago));
    }
    let subscriptions = Arc::new(AtomicUsize::new(0));
    let counter = subscriptions.clone();
    world.kinesis.on_call(move |call| {
        counter.fetch_add(usize::from(call.operation == "SubscribeToShard"), Relaxed);
        (call.operation == "SubscribeToShardEvent").then(|| shardmux::emulator::Fault::Delay(ms(400)))
    });
    let run = world.start("run --consumer billing");
    crate::support::until("all records", || run.pairs().len() >= 14 * 20).await;
    world.written.assert_once_in_order(&run.stop().await.pairs());
    assert_eq!(subscriptions.load(Relaxed), 16, "twelve start wide, and two follow");
}
