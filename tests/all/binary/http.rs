use axum::body::Body;
use http::StatusCode;
use serde_json::{Value, json};

use super::World;
use crate::support::{ms, until};

const AWKWARD_KEYS: [&str; 11] =
    ["a/b", "a b", "..", ".", "a?x=1#y", "100%", "%2F", "a,b~c", "a+b&c=d", "ключ🔑", "x\r\nEvil: 1"];

#[tokio::test]
async fn keys_stay_text_in_every_format() {
    for (format, batch_size, version) in
        [("dmux", 1, 1), ("dmux", 4, 1), ("dmux", 4, 2), ("dmux", 1, 2), ("json", 4, 1)]
    {
        let mut world = World::with_http(3).await;
        (world.settings["sink"]["format"], world.settings["dmux"]) =
            (format.into(), json!({"size": 2, "batch_size": batch_size, "version": version}));
        for key in AWKWARD_KEYS.repeat(3) {
            world.put(key);
        }
        world.catch_up(1).await;
        world.written.assert_once_in_order(&world.http.accepted());
        let requests = world.http.requests();
        assert!(
            requests.iter().all(|request| request
                .head
                .uri
                .path()
                .split('/')
                .all(|segment| !matches!(segment, "." | "..")))
        );
        assert_eq!(requests.iter().map(|request| request.pairs().len()).max().unwrap() > 1, batch_size > 1);
        assert!(world.http.received.lock().connections <= 4, "connections were not kept alive");
    }
}

#[tokio::test]
async fn a_request_has_the_method_headers_query_and_place() {
    let mut world = World::with_http(1).await;
    world.settings["sink"] = json!({
        "endpoint": format!("http://user:p%40ss@{}/in/?team=1", world.http.address),
        "events_endpoint": format!("http://{}/events", world.http.address),
        "method": "put",
        "headers": [{"name": "Content-Type", "value": "text/plain"}, {"name": "X-Retries", "value": 3}],
    });
    let sequence = world.kinesis.put("orders", "k", br#"{"n":0}"#);
    world.succeeds("state reset --to trim-horizon --yes").await;
    world.catch_up(1).await;
    let (events, records): (Vec<_>, Vec<_>) =
        world.http.requests().into_iter().partition(|request| request.head.uri == "/events");
    let head = &records[0].head;
    assert_eq!(format!("{} {}", head.method, head.uri), "PUT /in/orders/0/k/0?team=1");
    let names = [
        "content-type",
        "x-retries",
        "authorization",
        "x-shardmux-generation",
        "x-kinesis-shard-id",
        "x-kinesis-sequence-number",
        "x-kinesis-subsequence-number",
    ];
    assert_eq!(
        names.map(|name| head.headers[name].to_str().unwrap()),
        ["text/plain", "3", "Basic dXNlcjpwQHNz", "1", "shardId-000000000000", &sequence, "0"]
    );
    let last: Value = serde_json::from_slice(&events.last().unwrap().body).unwrap();
    assert_eq!((&last["type"], &last["shards"][0]["sequence"]), (&"snapshot".into(), &sequence.into()));
}

#[tokio::test]
async fn statuses_acknowledge_or_are_retried_and_retry_after_is_kept() {
    let mut world = World::with_http(1).await;
    world.settings["sink"]["nonRetriableHttpStatusCodes"] = json!([409]);
    world.write(2, 1);
    let mut answers =
        [(302, "location", "/elsewhere"), (429, "retry-after", "1"), (400, "x", ""), (409, "x", ""), (204, "x", "")]
            .into_iter();
    world.http.answer(move |_| {
        answers
            .next()
            .map(|(status, name, value)| (ms(0), (StatusCode::from_u16(status).unwrap(), [(name, value)])))
            .unwrap()
    });
    world.catch_up(1).await;
    let requests = world.http.requests();
    assert_eq!(requests.iter().map(|request| request.pairs()[0].1).collect::<Vec<_>>(), [0, 0, 0, 0, 1]);
    assert!(requests[2].time - requests[1].time >= ms(1000));
}

#[tokio::test]
async fn a_slow_answer_is_retried_and_an_endless_body_is_not_read() {
    let mut world = World::with_http(1).await;
    world.settings["sink"]["timeout"] = "1s".into();
    world.write(3, 1);
    let mut delay = ms(600_000);
    let endless = || Body::from_stream(futures_util::stream::repeat_with(|| std::io::Result::Ok(vec![0; 4096])));
    world.http.answer(move |_| (std::mem::take(&mut delay), endless()));
    world.catch_up(1).await;
    world.written.assert_once_in_order(&world.http.accepted());
}

#[tokio::test]
async fn a_batchs_url_and_body_are_bounded() {
    let mut world = World::with_http(1).await;
    world.settings["dmux"] = json!({"batch_size": 1000, "batch_linger": "200ms"});
    for index in 0..60 {
        world.put(&format!("{index}{}", "я".repeat(200)));
    }
    for index in 0..12 {
        let mut data = world.written.next(&index.to_string());
        data["padding"] = "x".repeat(1_000_000).into();
        world.kinesis.put("orders", &index.to_string(), data.to_string().as_bytes());
    }
    world.catch_up(1).await;
    world.written.assert_once_each(&world.http.accepted());
    assert!(
        world
            .http
            .requests()
            .iter()
            .all(|request| request.head.uri.to_string().len() < 7100 && request.body.len() <= 4 << 20)
    );
}

#[tokio::test]
async fn secrets_reach_no_log_status_or_state() {
    let mut world = World::with_http(1).await;
    world.settings["sink"]["endpoint"] =
        format!("http://user:dummy-secret@{}/in?key=dummy-secret", world.http.address).into();
    world.settings["sink"]["headers"] = json!([{"name": "X-Key", "value": "dummy-secret"}]);
    (world.settings["admin"], world.settings["dmux"]) =
        (json!({"token": "dummy-secret"}), json!({"sideline": {"retries": 2}}));
    world.http.status(|_, _| 500);
    world.write(1, 1);
    let run = crate::support::process::Process::start(
        world.command("run --until-caught-up --log-format json").env("RUST_LOG", "trace"),
    )
    .exits(0)
    .await;
    assert!(run.stderr().lines().all(|line| serde_json::from_str::<Value>(line).unwrap()["message"].is_string()));
    let mut output = run.stderr();
    for words in ["check", "status", "sideline list --json"] {
        output += &world.succeeds(words).await.stdout();
    }
    assert!(output.contains("status 500") && !output.contains("dummy-secret"), "{output}");
}

#[tokio::test]
async fn a_hung_sink_ends_at_the_drain_timeout_with_only_settled_positions() {
    let mut world = World::with_http(1).await;
    world.settings["drain_timeout"] = "300ms".into();
    world.http.answer(|request| (ms(if request.pairs()[0].1 == 1 { 600_000 } else { 0 }), ()));
    world.write(15, 5);
    let run = world.start("run");
    until("the hung requests", || world.http.requests().len() == 10).await;
    run.signal(nix::sys::signal::Signal::SIGTERM);
    run.exits(1).await.saying(&["drain_timeout"]);
    world.http.status(|_, _| 200);
    world.catch_up(1).await;
    world.written.assert_once_in_order(&world.http.accepted());
}

#[tokio::test]
async fn parked_records_are_listed_replayed_and_dropped_by_any_key() {
    let mut world = World::with_http(2).await;
    let sideline = json!({"sidelineResponseCodes": [422], "consumerGroupName": "billing", "type": "kinesis", "sidelineMeta": {"Team": 7}});
    world.settings["dmux"] = json!({"batch_size": 5, "sideline": sideline});
    for key in ["../x", "good", "\u{1b}[2J"].repeat(3) {
        world.put(key);
    }
    (0..2).for_each(|n| {
        drop(world.kinesis.put_in_shard("orders", 0, None, json!({"n": n}).to_string().as_bytes(), None))
    });
    world.http.status(|key, n| if key != "good" && n == 0 { 422 } else { 200 });
    let run = world.start("run");
    crate::support::until_async("the parking", async || {
        world.succeeds("sideline list --json").await.lines().len() == 7
    })
    .await;
    world.http.until_accepted(4).await;

    let first = world.json("sideline list --json --key ../x").await;
    let fields = ["type", "offset", "error", "consumerGroupName", "sidelineType", "sidelineMeta"]
        .map(|name| first[name].clone());
    assert_eq!(json!(fields[2..]), json!(["status 422", "billing", "kinesis", {"Team": 7}]));
    assert!(fields[0] == "record" && fields[1].is_u64());
    assert!(!world.succeeds("sideline list").await.saying(&["\\u{1b}[2J"]).stdout().contains('\u{1b}'));
    world.succeeds("status").await.saying(&["3 keys parked"]);
    world.start("sideline replay --key ../x").exits(1).await.saying(&["stopped at key \"../x\"", "status 422"]);
    world.start("sideline drop --all").exits(2).await.saying(&["Discard 7 parked records", "--yes"]);

    world.http.status(|_, _| 200);
    world.succeeds("sideline replay --key ../x").await.saying(&["replayed 3 records"]);
    world.succeeds("sideline drop --all --yes").await.saying(&["dropped 4 records"]);
    world.put("../x");
    world.http.until_accepted(8).await;
    run.stop().await;
    assert_eq!(
        world.http.accepted().into_iter().filter(|(key, _)| key == "../x").map(|(_, n)| n).collect::<Vec<_>>(),
        [0, 1, 2, 3]
    );
    world.succeeds("sideline list").await.saying(&["Nothing is parked"]);
}

#[tokio::test]
async fn a_replay_does_not_read_the_whole_sideline_before_it_sends() {
    let mut world = World::with_http(1).await;
    world.settings["dmux"] = json!({"sideline": {"sidelineResponseCodes": [422]}});
    world.http.status(|_, _| 422);
    world.put("sound");
    world.put("torn");
    world.catch_up(1).await;
    for file in walkdir::WalkDir::new(world.path("state/sideline")).min_depth(2) {
        let path = file.unwrap().into_path();
        let text = std::fs::read_to_string(&path).unwrap();
        if text.contains("torn") {
            std::fs::write(path, text.replace("\"data_base64\": \"", "\"data_base64\": \"?")).unwrap();
        }
    }
    world.http.status(|_, _| 200);
    world.start("sideline replay --all").until_stderr("not base64").await;
    assert_eq!(world.http.accepted(), [("sound".into(), 0)]);
}

#[tokio::test]
async fn nothing_leaves_the_sideline_unasked_and_nothing_enters_it_unsaid() {
    let mut world = World::with_http(1).await;
    world.settings["dmux"] = json!({"sideline": {"sidelineResponseCodes": [422]}});
    world.http.status(|_, _| 422);
    for words in ["parking key \"a\"", "key \"a\" is parked, and 1 more"] {
        world.put("a");
        world.succeeds("run --until-caught-up").await.saying(&[words]);
    }
    let without_sink = crate::support::process::Process::start(&mut world.bare("sideline replay --all --state state"));
    without_sink.exits(2).await.saying(&["No sink is set"]);

    let (question, stderr) = (world.path("question"), std::fs::File::create(world.path("question")).unwrap());
    let mut asking = crate::support::process::Process::start(
        world.command("sideline drop --all").stdin(std::process::Stdio::piped()).stderr(stderr),
    );
    until("the question", || std::fs::read_to_string(&question).unwrap().contains("2 parked records of 1 key")).await;
    world.put("b");
    world.catch_up(1).await;
    std::io::Write::write_all(&mut asking.child.stdin.take().unwrap(), b"y\n").unwrap();
    asking.exits(0).await;
    assert_eq!(world.succeeds("sideline list --json").await.pairs(), [("b".into(), 0)]);
}

#[tokio::test]
async fn a_service_that_answers_before_it_reads_still_gets_the_whole_body() {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    let world = World::new(1).await;
    let length = 9 << 20;
    world.kinesis.put("orders", "k", &vec![b'x'; length]);
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let run = world.start(&format!("run --until-caught-up --sink http://{}/in", listener.local_addr().unwrap()));
    let (mut socket, _) = listener.accept().await.unwrap();
    socket.read_u8().await.unwrap();
    socket.write_all(b"HTTP/1.1 202 Accepted\r\ncontent-length: 0\r\n\r\n").await.unwrap();
    let mut request = Vec::new();
    socket.read_to_end(&mut request).await.unwrap();
    assert!(request.len() > length, "only {} bytes came", request.len());
    run.exits(0).await;
}
