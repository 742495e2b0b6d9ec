//! The real SDK against the embedded endpoint.

use std::collections::BTreeSet;
use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::{Value, json};
use shardmux::emulator::{Call, Emulator, Fault};
use shardmux::{
    ErrorKind, Fetched, Fetcher, OnDataLoss, OutOfRange, Record, SnapshotSettings, SourceSettings, StartFrom,
    StateStore,
};
use tokio::task::JoinHandle;

use crate::support::orders::{Pair, Written, aggregate, number, pair};
use crate::support::{ms, until};

struct Rig {
    kinesis: Emulator,
    store: StateStore,
    source: SourceSettings,
    written: Written,
    records: Arc<Mutex<Vec<Record>>>,
    calls: Arc<Mutex<Vec<Call>>>,
}

impl Rig {
    async fn new(shards: usize) -> Self {
        let (kinesis, mut source) = (Emulator::start().await.unwrap(), SourceSettings::for_stream("orders"));
        (source.poll_interval, source.discovery_interval) = (ms(5), ms(200));
        kinesis.create_stream("orders", shards);
        kinesis.limit(|limits| (limits.heartbeat, limits.resubscribe_after) = (ms(100), ms(500)));
        let rig = Self {
            kinesis,
            store: StateStore::memory(),
            source,
            written: Written::default(),
            records: Arc::default(),
            calls: Arc::default(),
        };
        rig.fault(|_| None);
        rig
    }

    async fn fanned_out(shards: usize) -> Self {
        let mut rig = Self::new(shards).await;
        rig.source.consumer = Some("billing".into());
        rig
    }

    fn fault(&self, mut fault: impl FnMut(&Call) -> Option<Fault> + Send + 'static) {
        let calls = self.calls.clone();
        self.kinesis.on_call(move |call| fault(calls.lock().push_mut(call.clone())));
    }

    /// Answers the calls of `operation` with these faults, with one sound call after each.
    fn fault_in_turn(&self, operation: &'static str, faults: Vec<Fault>) {
        let mut turns = faults.into_iter().flat_map(|fault| [None, Some(fault)]);
        self.fault(move |call| if call.operation == operation { turns.next().flatten() } else { None });
    }

    fn count(&self, operation: &str) -> usize {
        self.calls.lock().iter().filter(|call| call.operation == operation).count()
    }

    fn write(&mut self, count: usize) {
        for (key, data) in self.written.batch(count, 20).iter() {
            self.kinesis.put("orders", key, data);
        }
    }

    fn start(&self, until_caught_up: bool) -> JoinHandle<shardmux::Result<()>> {
        let mut snapshots = SnapshotSettings::default();
        snapshots.interval = ms(100);
        let builder = Fetcher::builder(self.store.clone())
            .aws(&self.kinesis.sdk_config())
            .source(self.source.clone())
            .snapshots(snapshots);
        let collected = self.records.clone();
        tokio::spawn(async move {
            let fetcher = builder.until_caught_up(until_caught_up).start().await?;
            while let Some(fetched) = fetcher.next().await? {
                if let Fetched::Records(records) = fetched {
                    fetcher.acknowledge(&records);
                    collected.lock().extend(records);
                }
            }
            Ok(())
        })
    }

    async fn catch_up(&self) -> shardmux::Result<()> {
        tokio::time::timeout(ms(90_000), self.start(true)).await.expect("the fetcher stalled").unwrap()
    }

    async fn until_all_came(&self) {
        until("all records", || self.records.lock().len() >= self.written.pairs.len()).await;
    }

    fn pairs(&self) -> Vec<Pair> {
        self.records.lock().iter().map(pair).collect()
    }

    #[track_caller]
    fn assert_once_in_order(&self) {
        self.written.assert_once_in_order(&self.pairs());
    }
}

#[tokio::test]
async fn faults_of_polling_lose_repeat_and_end_nothing() {
    let mut rig = Rig::new(1).await;
    rig.source.request_timeout = ms(1000);
    rig.kinesis.limit(|limits| limits.page_records = 10);
    rig.write(300);
    let errors = [
        "ProvisionedThroughputExceededException",
        "KMSThrottlingException",
        "InternalFailureException",
        "ExpiredIteratorException",
        "ResourceNotFoundException",
    ];
    let bodies = ["", "{}", "<html>", r#"{"Records":[{"Data":"!"}]}"#].map(|body| Fault::Body(body.into()));
    rig.fault_in_turn(
        "GetRecords",
        errors
            .map(Fault::Error)
            .into_iter()
            .chain(bodies)
            .chain([Fault::Cut, Fault::Hang, Fault::Delay(ms(1500))])
            .collect(),
    );
    rig.catch_up().await.unwrap();
    rig.assert_once_in_order();
    assert!(!rig.store.load().await.unwrap().shards().any(|shard| shard.is_ended()));
}

#[tokio::test]
async fn what_cannot_heal_stops_with_its_cause() {
    for (code, words) in [
        ("AccessDeniedException", "IAM"),
        ("KMSDisabledException", "KMS key"),
        ("KMSAccessDeniedException", "kms:Decrypt"),
    ] {
        for (rig, operation) in [(Rig::new(1).await, "GetRecords"), (Rig::fanned_out(1).await, "SubscribeToShardEvent")]
        {
            rig.fault(move |call| (call.operation == operation).then_some(Fault::Error(code)));
            let error = rig.catch_up().await.unwrap_err();
            assert!(
                error.kind() == ErrorKind::Source
                    && [code, words, "orders"].iter().all(|part| error.to_string().contains(part)),
                "{error}"
            );
        }
    }
}

#[tokio::test]
async fn a_stream_that_is_deleted_or_recreated_while_it_is_read_stops_the_run() {
    for (is_recreated, kind) in [(false, ErrorKind::Source), (true, ErrorKind::StreamRecreated)] {
        let rig = Rig::new(2).await;
        let run = rig.start(false);
        until("a poll", || rig.count("GetRecords") > 0).await;
        if is_recreated {
            drop(rig.kinesis.create_stream("orders", 1))
        } else {
            rig.kinesis.delete_stream("orders")
        }
        assert_eq!(run.await.unwrap().unwrap_err().kind(), kind);
    }
}

#[tokio::test]
async fn a_paged_listing_survives_throttling_and_finds_a_reshard() {
    let mut rig = Rig::new(7).await;
    rig.kinesis.limit(|limits| limits.page_shards = 2);
    rig.fault_in_turn(
        "ListShards",
        vec![Fault::Error("LimitExceededException"), Fault::Error("ExpiredNextTokenException")],
    );
    let _run = rig.start(false);
    rig.write(100);
    rig.until_all_came().await;
    rig.kinesis.merge("orders", 3, 4);
    rig.kinesis.split("orders", 7);
    rig.write(100);
    rig.until_all_came().await;
    rig.assert_once_in_order();
}

#[tokio::test]
async fn polling_fits_its_limit_to_the_shards_quota() {
    let mut rig = Rig::new(1).await;
    rig.source.poll_interval = ms(250);
    rig.source.max_buffer = 8 << 20;
    for _ in 0..64 {
        rig.kinesis.put("orders", "k", &[0; 64 << 10]);
    }
    rig.catch_up().await.unwrap();
    // The first poll asks for 32 records, and the others for a quarter of the 2 MiB that a second gives.
    assert_eq!((rig.records.lock().len(), rig.count("GetRecords") > 4), (64, true));
}

#[tokio::test]
async fn aggregates_are_unpacked_as_aws_does_on_both_paths() {
    let vectors: Value = serde_json::from_str(include_str!("../../vectors/kpl.json")).unwrap();
    let cases = vectors["cases"].as_array().unwrap();
    for rig in [Rig::new(1).await, Rig::fanned_out(1).await] {
        for case in cases {
            rig.kinesis.put(
                "orders",
                "outer",
                &base64_simd::STANDARD.decode_to_vec(case["data_base64"].as_str().unwrap()).unwrap(),
            );
        }
        rig.catch_up().await.unwrap();
        let expected = cases
            .iter()
            .flat_map(|case| case["records"].as_array().unwrap())
            .map(|part| json!([part["key"], part["subsequence"], part["data_hex"]]));
        let got: Vec<_> = rig
            .records
            .lock()
            .iter()
            .map(|part| json!([part.key(), part.raw().subsequence(), hex::encode(part.data())]))
            .collect();
        assert_eq!(got, expected.collect::<Vec<_>>());
    }
}

#[tokio::test]
async fn an_aggregate_with_a_foreign_key_is_kept_or_dropped_whole() {
    for (out_of_range, expected) in [(OutOfRange::Keep, 21), (OutOfRange::Drop, 1)] {
        let mut rig = Rig::new(2).await;
        rig.source.out_of_range = out_of_range;
        rig.kinesis.put_in_shard("orders", 0, Some("a"), &aggregate(&rig.written.batch(20, 20)), None);
        rig.kinesis.put_in_shard("orders", 0, Some("plain"), b"{}", None);
        rig.catch_up().await.unwrap();
        let records = rig.records.lock();
        assert_eq!((records.len(), records.last().unwrap().raw().offset()), (expected, 20));
    }
}

#[tokio::test]
async fn aggregates_and_records_far_beyond_the_budget_pass_in_pieces() {
    for mut rig in [Rig::new(1).await, Rig::fanned_out(1).await] {
        rig.source.max_buffer = 64 << 10;
        rig.kinesis.put("orders", "a", &aggregate(&rig.written.batch(2000, 7)));
        rig.kinesis.put_in_shard("orders", 0, None, &vec![7; 10 << 20], None);
        rig.catch_up().await.unwrap();
        let huge = rig.records.lock().pop().unwrap();
        assert_eq!((huge.key(), huge.data().len(), huge.raw().offset()), (None, 10 << 20, 2000));
        rig.assert_once_in_order();
    }
}

#[tokio::test]
async fn fan_out_survives_faults_renewal_and_a_split_without_polling() {
    let mut rig = Rig::fanned_out(1).await;
    rig.kinesis.limit(|limits| (limits.page_records, limits.subscription) = (10, ms(700)));
    rig.fault_in_turn(
        "SubscribeToShardEvent",
        vec![Fault::Error("InternalFailureException"), Fault::Cut, Fault::Body(b"{".into())],
    );
    rig.write(200);
    let _run = rig.start(false);
    until("a renewal", || rig.count("SubscribeToShard") >= 5).await;
    rig.write(50);
    rig.kinesis.split("orders", 0);
    rig.write(50);
    rig.until_all_came().await;
    rig.assert_once_in_order();
    assert_eq!((rig.count("GetRecords"), rig.count("RegisterStreamConsumer")), (0, 1));
}

#[tokio::test]
async fn a_silent_subscription_is_given_up() {
    let mut rig = Rig::fanned_out(1).await;
    rig.source.request_timeout = ms(1000);
    rig.kinesis.limit(|limits| limits.page_records = 10);
    rig.fault_in_turn("SubscribeToShardEvent", vec![Fault::Hang]);
    rig.write(30);
    rig.catch_up().await.unwrap();
    rig.assert_once_in_order();
}

#[tokio::test]
async fn a_deleted_consumer_is_registered_again_by_name_but_not_by_arn() {
    let mut rig = Rig::fanned_out(2).await;
    let (run, aws, by_name) = (rig.start(false), rig.kinesis.sdk_config(), rig.source.clone());
    until("an event", || rig.count("SubscribeToShardEvent") > 1).await;
    assert_eq!(by_name.deregister_consumer(&aws).await.unwrap(), ["orders"]);
    rig.write(40);
    rig.until_all_came().await;
    assert_eq!(rig.count("RegisterStreamConsumer"), 2);
    run.abort();

    let described = aws_sdk_kinesis::Client::new(&aws).describe_stream_consumer().consumer_name("billing");
    let described = described.stream_arn("arn:aws:kinesis:us-east-1:123456789012:stream/orders").send().await.unwrap();
    (rig.source.consumer, rig.store, rig.records) =
        (Some(described.consumer_description.unwrap().consumer_arn), StateStore::memory(), Arc::default());
    rig.catch_up().await.unwrap();
    rig.assert_once_in_order();
    assert_eq!(by_name.deregister_consumer(&aws).await.unwrap(), ["orders"]);
    assert!(by_name.deregister_consumer(&aws).await.unwrap().is_empty());
    assert!(rig.catch_up().await.unwrap_err().to_string().contains("does not exist"));
}

async fn table() -> Rig {
    let mut rig = Rig::new(1).await;
    rig.source.streams = vec![rig.kinesis.create_table_stream("orders", 3)];
    rig
}

fn change(record: &Record) -> Pair {
    let change: Value = serde_json::from_slice(record.data()).unwrap();
    assert_eq!(record.key().unwrap(), change["dynamodb"]["Keys"].to_string());
    let image = &change["dynamodb"]["NewImage"];
    (image["id"]["S"].as_str().unwrap().into(), number(image["data"]["S"].as_str().unwrap().as_bytes()))
}

#[tokio::test]
async fn a_table_is_read_through_rollovers_with_children_listed_late() {
    let mut rig = table().await;
    rig.kinesis.limit(|limits| (limits.page_shards, limits.page_records) = (2, 5));
    rig.write(100);
    for shard in 0..3 {
        rig.kinesis.roll_over("orders", shard);
    }
    rig.kinesis.set_listed("orders", 3, false);
    rig.write(100);
    let _run = rig.start(false);
    until("several listings", || rig.count("DescribeStream") > 12).await;
    rig.kinesis.set_listed("orders", 3, true);
    rig.until_all_came().await;
    rig.written.assert_once_in_order(&rig.records.lock().iter().map(change).collect::<Vec<_>>());
}

#[tokio::test]
async fn a_table_starts_at_a_time_and_reports_trimmed_changes() {
    let mut rig = table().await;
    rig.kinesis.limit(|limits| limits.page_records = 2);
    for _ in 0..9 {
        rig.kinesis.put_in_shard("orders", 0, Some("old"), b"", Some(1000));
    }
    rig.source.from = StartFrom::Ago(ms(60_000));
    rig.write(40);
    rig.catch_up().await.unwrap();
    rig.kinesis.put_in_shard("orders", 0, Some("trimmed"), b"", None);
    rig.kinesis.trim("orders", 0);
    rig.write(40);
    assert_eq!(rig.catch_up().await.unwrap_err().kind(), ErrorKind::DataLoss);
    rig.source.on_data_loss = OnDataLoss::Continue;
    rig.catch_up().await.unwrap();
    rig.written.assert_once_in_order(&rig.records.lock().iter().map(change).collect::<Vec<_>>());
}

#[tokio::test]
async fn a_role_is_assumed_and_renewed_in_the_region_of_the_streams_arn() {
    let mut rig = Rig::new(1).await;
    rig.source.streams = vec!["arn:aws:kinesis:eu-west-1:123456789012:stream/orders".into()];
    rig.source.role_arn = Some("arn:aws:iam::123456789012:role/reader".into());
    let _run = rig.start(false);
    let signers = || {
        let calls = rig.calls.lock();
        calls
            .iter()
            .filter(|call| call.operation != "AssumeRole")
            .map(|call| (call.access_key.clone(), call.region.clone()))
            .collect::<BTreeSet<_>>()
    };
    until("renewed credentials", || signers().len() > 2 && rig.count("GetRecords") > 0).await;
    assert!(signers().iter().all(|(key, region)| key.starts_with("role") && region == "eu-west-1"), "{:?}", signers());
}
