//! Reaching a real service: tokens, signatures, private CAs, client certificates and proxies.

use std::time::Duration;

use http::StatusCode;
use serde_json::json;
use sha2::{Digest, Sha256};

use super::World;
use crate::support::proxy::Proxy;
use crate::support::receiver::Request;
use crate::support::tls::TlsFront;

impl World {
    /// Puts TLS in front of the receiver, and saves its certificate as `ca.pem`.
    async fn behind_tls(client: Option<&rcgen::Certificate>) -> Self {
        let mut world = Self::with_http(1).await;
        let front = TlsFront::start_for(format!("http://{}", world.http.address), client).await;
        std::fs::write(world.path("ca.pem"), front.certificate.replace('\n', "\r\n")).unwrap();
        world.settings["sink"]["endpoint"] = format!("{}/in", front.url).into();
        world.settings["sink"]["tls"] = json!({"ca": "ca.pem"});
        world
    }
}

fn header<'a>(request: &'a Request, name: &str) -> &'a str {
    request.head.headers.get(name).map_or("", |value| value.to_str().unwrap())
}

#[tokio::test]
async fn an_expired_token_parks_nothing_is_never_shown_and_is_replaced_by_its_file() {
    let mut world = World::behind_tls(None).await;
    world.settings["sink"]["token_file"] = "token".into();
    world.settings["dmux"] = json!({"sideline": {"retries": 3}});
    std::fs::write(world.path("token"), "\u{feff}old-secret\r\n").unwrap();
    world.http.answer(|request| match header(request, "authorization") {
        "Bearer new-secret" => (Duration::ZERO, (StatusCode::OK, String::new())),
        other => (Duration::ZERO, (StatusCode::UNAUTHORIZED, format!("{other} has expired\x1b[0m"))),
    });
    world.write(40, 20);
    let run = world.start("run --until-caught-up");
    run.until_stderr("outage").await;
    let status = async || world.succeeds("status --json").await.stdout();
    crate::support::until_async("the reply in status", async || status().await.contains("has expired")).await;
    assert!(!status().await.contains("old-secret"));
    std::fs::write(world.path("token"), "new-secret").unwrap();
    let log = run.exits(0).await.saying(&["status 401 (Bearer ********** has expired\\u{1b}[0m)"]).stderr();
    assert!(!log.contains("-secret"), "{log}");
    world.written.assert_once_in_order(&world.http.accepted());
}

fn hmac(key: &[u8], message: &str) -> Vec<u8> {
    let padded = |pad: u8| (0..64).map(|index| key.get(index).unwrap_or(&0) ^ pad).collect::<Vec<_>>();
    let inner = Sha256::new().chain_update(padded(0x36)).chain_update(message).finalize();
    Sha256::new().chain_update(padded(0x5c)).chain_update(inner).finalize().to_vec()
}

#[tokio::test]
async fn a_signature_holds_for_the_request_as_it_arrives() {
    let mut world = World::behind_tls(None).await;
    world.settings["sink"]["sigv4"] = "execute-api".into();
    world.put("a key/é");
    world.catch_up(1).await;
    let request = world.http.requests().remove(0);
    let authorization = header(&request, "authorization");
    let field = |name: &str| authorization.split([' ', ',']).find_map(|part| part.strip_prefix(name)).unwrap();
    let scope = field("Credential=test/");
    assert!(scope.ends_with("/us-east-1/execute-api/aws4_request"), "{scope}");
    let signed = field("SignedHeaders=");
    let headers: String = signed.split(';').map(|name| format!("{name}:{}\n", header(&request, name))).collect();
    let path = request.head.uri.path().replace('%', "%25");
    let canonical = format!("POST\n{path}\n\n{headers}\n{signed}\n{}", hex::encode(Sha256::digest(&request.body)));
    let text = format!(
        "AWS4-HMAC-SHA256\n{}\n{scope}\n{}",
        header(&request, "x-amz-date"),
        hex::encode(Sha256::digest(canonical))
    );
    let key = scope.split('/').fold(b"AWS4dummy-secret".to_vec(), |key, part| hmac(&key, part));
    assert_eq!(field("Signature="), hex::encode(hmac(&key, &text)));
}

#[tokio::test]
async fn check_says_what_a_handshake_lacks_and_a_client_certificate_passes() {
    let client = rcgen::generate_simple_self_signed(["billing".into()]).unwrap();
    let mut world = World::behind_tls(Some(&client.cert)).await;
    std::fs::write(world.path("client.pem"), client.cert.pem() + &client.signing_key.serialize_pem()).unwrap();
    world.start("check").exits(1).await.saying(&["sink.tls.cert"]);
    world.settings["sink"]["tls"] = json!({"cert": "client.pem", "key": "client.pem"});
    world.start("check").exits(1).await.saying(&["sink.tls.ca"]);
    world.settings["sink"]["tls"]["ca"] = "ca.pem".into();
    world.succeeds("check").await.saying(&["TLS handshake"]);
    world.write(3, 3);
    world.catch_up(1).await;
    world.written.assert_once_in_order(&world.http.accepted());
}

#[tokio::test]
async fn a_renewed_client_certificate_is_used_once_its_key_fits() {
    let [old, new] = ["old", "new"].map(|name| rcgen::generate_simple_self_signed([name.into()]).unwrap());
    let mut world = World::behind_tls(Some(&new.cert)).await;
    world.settings["sink"]["tls"] = json!({"ca": "ca.pem", "cert": "client.pem", "key": "client.key"});
    std::fs::write(world.path("client.pem"), old.cert.pem()).unwrap();
    std::fs::write(world.path("client.key"), old.signing_key.serialize_pem()).unwrap();
    world.put("k");
    let run = world.start("run");
    run.until_stderr("sink failing").await;
    std::fs::write(world.path("client.pem"), new.cert.pem()).unwrap();
    run.until_stderr("stay in use").await;
    std::fs::write(world.path("client.key"), new.signing_key.serialize_pem()).unwrap();
    world.http.until_accepted(1).await;
}

#[tokio::test]
async fn a_proxy_tunnels_https_and_forwards_http() {
    for (mut world, first_words) in
        [(World::behind_tls(None).await, "CONNECT 127.0.0.1:"), (World::with_http(1).await, "POST http://127.0.0.1:")]
    {
        let proxy = Proxy::start().await;
        world.settings["sink"]["proxy"] = format!("http://ann:p%40ss@{}", proxy.address).into();
        world.write(3, 1);
        world.catch_up(1).await;
        world.written.assert_once_in_order(&world.http.accepted());
        let head = proxy.heads.lock().remove(0);
        assert!(head.starts_with(first_words) && head.contains("Basic YW5uOnBAc3M="), "{head}");
        let is_tunnel = first_words.starts_with("CONNECT");
        assert!(!is_tunnel || header(&world.http.requests()[0], "proxy-authorization").is_empty());
    }
}

#[tokio::test]
async fn a_missing_or_wrong_file_and_two_authorizations_are_refused_by_name() {
    let mut world = World::behind_tls(None).await;
    std::fs::write(world.path("two-lines"), "first-secret\nsecond-secret").unwrap();
    std::fs::write(world.path("other.key"), rcgen::KeyPair::generate().unwrap().serialize_pem()).unwrap();
    for (mut sink, words) in [
        (json!({"token_file": "absent"}), "absent"),
        (json!({"token_file": "two-lines"}), "two-lines"),
        (json!({"tls": {"ca": "two-lines"}}), "two-lines"),
        (json!({"tls": {"cert": "ca.pem", "key": "other.key"}}), "other.key"),
        (json!({"tls": {"cert": "ca.pem"}}), "sink.tls.key"),
        (json!({"token_file": "absent", "sigv4": "lambda"}), "sink.sigv4"),
        (json!({"sigv4": "lambda", "headers": [{"name": "authorization", "value": "third-secret"}]}), "sink.headers"),
        (json!({"proxy": "socks5://ann:fourth-secret@127.0.0.1:1"}), "sink.proxy"),
    ] {
        sink["endpoint"] = world.settings["sink"]["endpoint"].take();
        world.settings["sink"] = sink;
        assert!(!world.start("run").exits(2).await.saying(&[words]).stderr().contains("-secret"));
    }
}

#[tokio::test]
async fn the_rate_limit_holds_for_lines_too() {
    let mut world = World::new(1).await;
    world.settings["dmux"] = json!({"rate_limit": 0.01});
    world.write(5, 5);
    let run = world.start("run");
    run.until_stdout("record").await;
    let snapshots = run.of_type("snapshot").len();
    crate::support::until("later snapshots", || run.of_type("snapshot").len() > snapshots + 2).await;
    assert_eq!(run.stop().await.pairs().len(), 1);
}

#[tokio::test]
async fn a_parked_records_line_has_each_field_once() {
    let mut world = World::with_http(1).await;
    world.settings["dmux"] = json!({"sideline": {"sidelineResponseCodes": [422]}});
    world.http.status(|_, _| 422);
    world.put("bad");
    world.catch_up(1).await;
    let line = world.succeeds("sideline list --json").await.stdout();
    assert!(
        ["shard", "sequence", "generation"].iter().all(|name| line.matches(&format!("\"{name}\":")).count() == 1),
        "{line}"
    );
}

#[tokio::test]
async fn a_refusal_that_quotes_the_request_shows_none_of_its_secrets() {
    let mut world = World::with_http(1).await;
    world.settings["sink"]["endpoint"] = format!("http://{}/hooks/hush1?code=hush2%2Bx", world.http.address).into();
    world.settings["sink"]["headers"] =
        json!([{"name": "cookie", "value": "session=hush3x; lang=en"}, {"name": "x-key", "value": "hush4/x"}]);
    let reply = r"Cannot POST /hooks/hush1 with hush2+x, hush3x and hush4\/x to orders";
    world.http.answer(move |_| (Duration::ZERO, (StatusCode::NOT_FOUND, reply)));
    world.put("k");
    let run = world.start("run");
    run.until_stderr("to orders").await;
    assert!(!run.stderr().contains("hush"), "{}", run.stderr());
}
