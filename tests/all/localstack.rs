//! The binary on the real LocalStack. `localstack/test.sh` starts it and runs these.

use std::collections::BTreeSet;

use aws_sdk_kinesis::Client;
use aws_sdk_kinesis::types::{PutRecordsRequestEntry, StreamStatus};
use nix::sys::signal::Signal;
use serde_json::{Value, json};
use shardmux::emulator::Emulator;

use crate::support::orders::{Pair, Written, aggregate, assert_key_order};
use crate::support::process::{Process, Site};
use crate::support::receiver::{Receiver, call};
use crate::support::{until, until_async};

const KEYS: usize = 30;

async fn until_active(client: &Client, stream: &str) {
    let status = async || {
        client
            .describe_stream_summary()
            .stream_name(stream)
            .send()
            .await
            .unwrap()
            .stream_description_summary
            .unwrap()
            .stream_status
    };
    until_async("an active stream", async || status().await == StreamStatus::Active).await;
}

pub async fn create_stream(client: &Client, stream: &str, shards: i32) {
    client.create_stream().stream_name(stream).shard_count(shards).send().await.unwrap();
    until_active(client, stream).await;
}

/// One call holds each key once, since PutRecords keeps no order within a call.
pub async fn write(client: &Client, stream: &str, written: &mut Written, count: usize) {
    for chunk in written.batch(count, KEYS).chunks(KEYS) {
        let entries = chunk.iter().map(|(key, data)| {
            PutRecordsRequestEntry::builder().partition_key(key).data(data.clone().into()).build().unwrap()
        });
        let reply = client.put_records().stream_name(stream).set_records(Some(entries.collect())).send().await.unwrap();
        assert_eq!(reply.failed_record_count, Some(0));
    }
}

pub async fn split(client: &Client, stream: &str, index: usize) {
    let shard = client.list_shards().stream_name(stream).send().await.unwrap().shards()[index].clone();
    let range = shard.hash_key_range().unwrap();
    let middle = range.starting_hash_key().parse::<u128>().unwrap().midpoint(range.ending_hash_key().parse().unwrap());
    client
        .split_shard()
        .stream_name(stream)
        .shard_to_split(shard.shard_id())
        .new_starting_hash_key(middle.to_string())
        .send()
        .await
        .unwrap();
    until_active(client, stream).await;
}

struct Stack {
    url: String,
    client: Client,
    name: String,
    site: Site,
    http: Receiver,
    written: Written,
}

impl Stack {
    async fn new(shards: i32) -> Self {
        let url = std::env::var("LOCALSTACK_URL").expect("run these tests with localstack/test.sh");
        assert!(url.starts_with("http://127.0.0.1:"), "LOCALSTACK_URL must be a loopback address");
        let client =
            Client::new(&Emulator::start().await.unwrap().sdk_config().into_builder().endpoint_url(&url).build());
        let name = format!("orders-{}", jiff::Timestamp::now().as_nanosecond());
        create_stream(&client, &name, shards).await;
        let mut site = Site::new(&url, &name);
        (site.settings["source"]["poll_interval"], site.settings["source"]["discovery_interval"]) =
            ("250ms".into(), "1s".into());
        site.settings["snapshots"]["interval"] = "1s".into();
        Self { url, client, name, site, http: Receiver::start().await, written: Written::default() }
    }

    async fn on_s3_with_http(shards: i32) -> Self {
        let mut stack = Self::new(shards).await;
        assert_eq!(stack.aws("s3", "PUT", &stack.name, "", Value::Null).await.0, 200);
        (stack.site.settings["state"], stack.site.settings["sink"]) =
            (format!("s3://{}/jobs/a b", stack.name).into(), stack.http.sink());
        stack
    }

    /// LocalStack checks no signature, which saves building two more SDKs.
    async fn aws(&self, service: &str, method: &str, path: &str, target: &str, body: Value) -> (u16, String) {
        let signature = format!(
            "AWS4-HMAC-SHA256 Credential=test/20260101/us-east-1/{service}/aws4_request, SignedHeaders=host, Signature=0"
        );
        let headers = [
            ("authorization", &*signature),
            ("content-type", "application/x-amz-json-1.0"),
            ("x-amz-target", target),
            ("x-amz-date", "20260101T000000Z"),
        ];
        let (headers, body) =
            if body.is_null() { (&headers[..1], String::new()) } else { (&headers[..], body.to_string()) };
        call(method, &format!("{}/{path}", self.url), headers, &body).await
    }

    async fn write(&mut self, count: usize) {
        write(&self.client, &self.name, &mut self.written, count).await;
    }

    async fn write_and_wait(&mut self, count: usize) {
        self.write(count).await;
        until("all records", || self.http.accepted().iter().collect::<BTreeSet<_>>().len() == self.written.pairs.len())
            .await;
    }
}

#[tokio::test]
#[ignore = "needs LocalStack: run localstack/test.sh"]
async fn subtasks_give_complete_and_disjoint_output() {
    let mut stack = Stack::new(6).await;
    stack.write(300).await;
    let outputs = stack.site.catch_up(3).await;
    assert!(outputs.iter().all(|output| !output.is_empty()));
    stack.written.assert_once_in_order(&outputs.concat());
}

async fn read_through_a_split(consumer: Option<&str>) {
    let mut stack = Stack::new(2).await;
    (stack.site.settings["sink"], stack.site.settings["source"]["consumer"]) = (stack.http.sink(), consumer.into());
    let subtasks = [0, 1].map(|index| stack.site.subtask(index, 2, ""));
    stack.write_and_wait(90).await;
    stack.write(90).await;
    split(&stack.client, &stack.name, 0).await;
    stack.write_and_wait(90).await;
    futures_util::future::join_all(subtasks.map(Process::stop)).await;
    stack.written.assert_once_in_order(&stack.http.accepted());
    assert_eq!(stack.site.json("state show --json").await["shards"][0]["ended"], true);
}

#[tokio::test]
#[ignore = "needs LocalStack: run localstack/test.sh"]
async fn polling_keeps_order_through_a_split() {
    read_through_a_split(None).await;
}

#[tokio::test]
#[ignore = "needs LocalStack: run localstack/test.sh"]
async fn fan_out_keeps_order_through_a_split() {
    read_through_a_split(Some("billing")).await;
}

#[tokio::test]
#[ignore = "needs LocalStack: run localstack/test.sh"]
async fn a_kill_loses_nothing_and_the_restore_starts_at_the_snapshot() {
    let mut stack = Stack::new(2).await;
    stack.site.settings["source"]["max_records"] = 10.into();
    stack.write(300).await;
    let run = stack.site.start("run");
    until("a position", || {
        run.of_type("snapshot").iter().any(|snapshot| snapshot["shards"][0]["sequence"].is_string())
    })
    .await;
    let (before, after) = (run.kill().await.pairs(), stack.site.catch_up(1).await.concat());
    assert!(after.len() < 300);
    stack.written.assert_complete(&[before, after].concat());
}

#[tokio::test]
#[ignore = "needs LocalStack: run localstack/test.sh"]
async fn aggregates_are_unpacked_by_polling_and_by_fan_out() {
    let mut stack = Stack::new(1).await;
    for _ in 0..3 {
        let data = aggregate(&stack.written.batch(100, KEYS));
        stack.client.put_record().stream_name(&stack.name).partition_key("a").data(data.into()).send().await.unwrap();
    }
    for (state, consumer) in [("polled", None), ("pushed", Some("billing"))] {
        (stack.site.settings["state"], stack.site.settings["source"]["consumer"]) = (state.into(), consumer.into());
        stack.written.assert_once_in_order(&stack.site.catch_up(1).await.concat());
    }
}

#[tokio::test]
#[ignore = "needs LocalStack: run localstack/test.sh"]
async fn state_on_s3_serves_two_subtasks_a_takeover_and_a_rescale() {
    let mut stack = Stack::on_s3_with_http(4).await;
    stack.site.succeeds("check").await;
    let [first, second] = [0, 1].map(|index| stack.site.subtask(index, 2, ""));
    stack.write_and_wait(90).await;
    let successor = stack.site.subtask(0, 2, "");
    first.exits(3).await;
    stack.write_and_wait(90).await;
    futures_util::future::join_all([successor, second].map(Process::stop)).await;
    let before = stack.http.accepted().len();
    stack.write(90).await;
    stack.site.catch_up(3).await;
    assert_eq!(stack.http.accepted().len(), before + 90);
    stack.written.assert_complete(&stack.http.accepted());
    assert_key_order(&stack.http.accepted());
    // Two snapshots of each subtask, the job's record and the stream's start.
    let objects = stack.aws("s3", "GET", &stack.name, "", Value::Null).await.1;
    assert!(
        objects.matches("<Key>jobs/a b/subtasks/").count() == 6 && objects.matches("<Key>").count() == 8,
        "{objects}"
    );
}

#[tokio::test]
#[ignore = "needs LocalStack: run localstack/test.sh"]
async fn the_sideline_on_s3_parks_and_replays() {
    let mut stack = Stack::on_s3_with_http(2).await;
    stack.site.settings["dmux"] = json!({"sideline": {"sidelineResponseCodes": [422]}});
    stack.http.status(|key, n| if (key, n) == ("k3", 1) { 422 } else { 200 });
    for parallelism in [1, 2] {
        stack.write(90).await;
        stack.site.catch_up(parallelism).await;
    }
    assert_eq!(
        stack.site.succeeds("sideline list --json").await.pairs(),
        (1..6).map(|n| ("k3".into(), n)).collect::<Vec<Pair>>()
    );
    stack.http.status(|_, _| 200);
    stack.site.succeeds("sideline replay --all").await;
    stack.written.assert_once_in_order(&stack.http.accepted());
}

/// The order in which a StatefulSet goes from 2 to 3 replicas: the new pod first, then the others from the top down.
#[tokio::test]
#[ignore = "needs LocalStack: run localstack/test.sh"]
async fn a_statefulset_rolls_from_2_to_3_subtasks_without_a_repeat() {
    let mut stack = Stack::on_s3_with_http(6).await;
    stack.site.settings["subtask"] = json!({"index": "auto"});
    let pod = async |site: &Site, ordinal: usize, replicas: usize| {
        let kubernetes = [("KUBERNETES_SERVICE_HOST", "127.0.0.1"), ("SHARDMUX_PORT", "tcp://127.0.0.1:9100")];
        let own =
            [("HOSTNAME", format!("shardmux-{ordinal}")), ("SHARDMUX_SUBTASK__PARALLELISM", replicas.to_string())];
        let pod = Process::start(site.command("run").envs(kubernetes).envs(own));
        pod.until_stderr(&format!("subtask {ordinal} of {replicas}")).await;
        pod
    };
    let mut old = vec![pod(&stack.site, 0, 2).await, pod(&stack.site, 1, 2).await];
    let mut new = Vec::new();
    for ordinal in [2, 1, 0] {
        stack.write(90).await;
        if ordinal < 2 {
            old[ordinal].signal(Signal::SIGTERM);
            old.remove(ordinal).exits(0).await;
        }
        new.push(pod(&stack.site, ordinal, 3).await);
        if ordinal == 2 {
            stack.site.succeeds("status").await.saying(&["disagree"]);
        }
    }
    stack.write_and_wait(90).await;
    futures_util::future::join_all(new.into_iter().map(Process::stop)).await;
    stack.written.assert_once_in_order(&stack.http.accepted());
}

#[tokio::test]
#[ignore = "needs LocalStack: run localstack/test.sh"]
async fn a_tables_changes_come_in_order_under_one_key_for_each_item() {
    let mut stack = Stack::new(1).await;
    let dynamodb = async |stack: &Stack, target: &str, mut request: Value| {
        request["TableName"] = stack.name.clone().into();
        let (status, body) = stack.aws("dynamodb", "POST", "", target, request).await;
        assert_eq!(status, 200, "{body}");
        serde_json::from_str::<Value>(&body).unwrap()
    };
    let table = json!({
        "KeySchema": [{"AttributeName": "user", "KeyType": "HASH"}, {"AttributeName": "day", "KeyType": "RANGE"}],
        "AttributeDefinitions": [{"AttributeName": "user", "AttributeType": "S"}, {"AttributeName": "day", "AttributeType": "N"}],
        "BillingMode": "PAY_PER_REQUEST", "StreamSpecification": {"StreamEnabled": true, "StreamViewType": "NEW_IMAGE"},
    });
    dynamodb(&stack, "DynamoDB_20120810.CreateTable", table).await;
    let streams = dynamodb(&stack, "DynamoDBStreams_20120810.ListStreams", json!({})).await;
    let own = streams["Streams"].as_array().unwrap().iter().find(|stream| stream["TableName"] == *stack.name).unwrap();
    stack.site.settings["source"]["streams"] = json!([own["StreamArn"]]);
    until_active(&stack.client, &format!("__ddb_stream_{}", stack.name)).await;

    let mut pairs = Vec::new();
    for _ in 0..2 {
        for user in ["ann", "bo"].repeat(4) {
            let n = stack.written.next(&json!({"day": {"N": "1"}, "user": {"S": user}}).to_string())["n"].to_string();
            dynamodb(
                &stack,
                "DynamoDB_20120810.PutItem",
                json!({"Item": {"user": {"S": user}, "day": {"N": "1"}, "n": {"N": n}}}),
            )
            .await;
        }
        for line in stack.site.succeeds("run --until-caught-up").await.of_type("record") {
            let change: Value = serde_json::from_str(line["data"].as_str().unwrap()).unwrap();
            pairs.push((
                line["key"].as_str().unwrap().to_owned(),
                change["dynamodb"]["NewImage"]["n"]["N"].as_str().unwrap().parse().unwrap(),
            ));
        }
    }
    stack.written.assert_once_in_order(&pairs);
}

#[tokio::test]
#[ignore = "needs LocalStack: run localstack/test.sh"]
async fn a_fleet_of_three_on_s3_goes_on_after_a_kill_and_a_stop() {
    let mut stack = Stack::on_s3_with_http(3).await;
    stack.site.settings["subtask"] = json!({"index": "any", "parallelism": 3});
    let [killed, stopped, last] = [(); 3].map(|()| stack.site.start("run"));
    stack.site.until_shares(&[1, 1, 1]).await;
    stack.write_and_wait(90).await;
    killed.kill().await;
    stack.write_and_wait(90).await;
    stopped.stop().await;
    stack.write_and_wait(90).await;
    last.stop().await;
    assert_key_order(&stack.http.accepted());
}

#[tokio::test]
#[ignore = "needs LocalStack: run localstack/test.sh"]
async fn an_archive_on_s3_has_each_record_once_through_a_kill() {
    use futures_util::TryStreamExt;
    use object_store::{ObjectStore, ObjectStoreExt};

    let mut stack = Stack::on_s3_with_http(2).await;
    let path = format!("s3://{}/lake", stack.name);
    stack.site.settings["sink"] = json!({"path": path, "partition": "%Y/t={/t}", "roll_interval": "200ms"});
    stack.site.settings["watermarks"]["timestamp"] = "/t".into();
    stack.site.settings["snapshots"] = json!({"interval": "1h", "max_age": "2h"});
    let bucket = object_store::aws::AmazonS3Builder::new().with_bucket_name(&stack.name).with_region("us-east-1");
    let bucket = bucket.with_endpoint(&stack.url).with_allow_http(true).with_skip_signature(true).build().unwrap();
    let objects = async || {
        bucket.list(Some(&"lake".into())).map_ok(|object| object.location).try_collect::<Vec<_>>().await.unwrap()
    };
    let archived = async || {
        let mut pairs = Vec::new();
        for location in objects().await.iter().filter(|location| location.as_ref().ends_with(".jsonl.zst")) {
            let packed = bucket.get(location).await.unwrap().bytes().await.unwrap();
            let lines = crate::support::lake::lines(location.as_ref(), &packed);
            pairs.extend(
                lines.iter().map(|line| crate::support::process::pair_of_line(&serde_json::from_str(line).unwrap())),
            );
        }
        pairs
    };

    let mut old = stack.written.next("old");
    old["t"] = "2001-01-01T00:00:00Z".into();
    let put = stack.client.put_record().stream_name(&stack.name).partition_key("old");
    put.data(old.to_string().into_bytes().into()).send().await.unwrap();
    stack.write(120).await;
    stack.site.succeeds("check").await;
    let run = stack.site.start("run");
    until_async("the first files", async || archived().await.len() > 60).await;
    run.kill().await;

    stack.write(120).await;
    stack.site.settings["snapshots"] = json!({"interval": "1s"});
    stack.site.settings["watermarks"]["idle_after"] = "1s".into();
    for key in (0..KEYS).map(|key| format!("new{key}")) {
        let mut new = stack.written.next(&key);
        new["t"] = "2002-06-01T00:00:00Z".into();
        let put = stack.client.put_record().stream_name(&stack.name).partition_key(key);
        put.data(new.to_string().into_bytes().into()).send().await.unwrap();
    }
    stack.site.catch_up(2).await;
    stack.site.catch_up(1).await;
    stack.written.assert_once_each(&archived().await);
    let marker = "lake/2001/t=2001-01-01T00%3A00%3A00Z/_SUCCESS";
    assert!(objects().await.iter().any(|location| location.as_ref() == marker));
}

#[tokio::test]
#[ignore = "needs LocalStack: run localstack/test.sh"]
async fn the_self_test_asks_first_passes_and_leaves_nothing_behind() {
    let stack = Stack::on_s3_with_http(1).await;
    let self_test = |flags: &str| {
        Process::start(&mut stack.site.bare(&format!("self-test --state s3://{}/tmp {flags}", stack.name)))
    };
    self_test("").exits(2).await.saying(&["This test creates", "US dollars", "--yes"]);
    self_test("--yes").exits(0).await;
    let report = std::fs::read_to_string(stack.site.path("shardmux-self-test.txt")).unwrap();
    assert!(
        report.contains("400 records") && report.ends_with("PASSED\n") && !report.contains(&stack.name),
        "{report}"
    );
    assert!(!stack.aws("s3", "GET", &stack.name, "", Value::Null).await.1.contains("<Key>"));
    until_async("the stream's removal", async || {
        stack.client.list_streams().send().await.unwrap().stream_names.iter().all(|name| !name.contains("self-test"))
    })
    .await;
}
