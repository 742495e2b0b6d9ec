//! TLS, HTTP/2 and proxies.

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
