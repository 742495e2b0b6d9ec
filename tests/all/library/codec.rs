//! Our encodings, hashes and assigners against the outputs of go-dmux and Flink.

use proptest::prelude::*;
use serde_json::{Value, json};
use shardmux::codec::{Payload, decode, decode_payload, decode_v2, encode, encode_payload, encode_v2, format_duration};
use shardmux::dmux::{Distributor, DmuxSettings, Fnv1a, Hash, Hasher};
use shardmux::{Assigner, SequenceNumber, Shard, ShardAssigner};

use crate::support::proptest_config;

fn cases(file: &str, name: &str) -> Vec<Value> {
    let text = std::fs::read_to_string(format!("{}/tests/vectors/{file}.json", env!("CARGO_MANIFEST_DIR"))).unwrap();
    serde_json::from_str::<Value>(&text).unwrap()[name].as_array().unwrap().clone()
}

fn bytes(hex: &Value) -> Vec<u8> {
    hex::decode(hex.as_str().unwrap()).unwrap()
}

#[test]
fn batches_are_encoded_as_go_dmux_does() {
    for case in cases("dmux", "encode") {
        let (data, out): (Vec<_>, _) =
            (case["data_hex"].as_array().unwrap().iter().map(bytes).collect(), bytes(&case["out_hex"]));
        assert_eq!(encode(data.iter().map(Vec::as_slice)), out);
        assert_eq!(decode(&out).unwrap(), data);
    }
    for case in cases("dmux", "encode_payload") {
        let (data, out) = (bytes(&case["data_hex"]), bytes(&case["out_hex"]));
        let payload = Payload {
            key: case["key"].as_str().unwrap().as_bytes(),
            offset: case["offset"].as_i64().unwrap(),
            data: &data,
        };
        assert_eq!((encode_payload(payload), decode_payload(&out)), (out.clone(), Ok(payload)));
    }
    for case in cases("dmux", "encode_v2") {
        let (encoded, out): (Vec<_>, _) =
            (case["payloads_hex"].as_array().unwrap().iter().map(bytes).collect(), bytes(&case["out_hex"]));
        let (partition, payloads): (_, Vec<_>) = (
            case["partition"].as_u64().unwrap() as u32,
            encoded.iter().map(|one| decode_payload(one).unwrap()).collect(),
        );
        assert_eq!(encode_v2(partition, payloads.iter().copied()), out);
        assert_eq!(decode_v2(&out), Ok((partition, payloads)));
    }
}

#[test]
fn durations_are_read_and_printed_as_go_does() {
    for case in cases("dmux", "duration") {
        let read = serde_json::from_value::<DmuxSettings>(json!({"batch_linger": case["json"]}))
            .map(|settings| settings.batch_linger);
        let got = read.ok().map(|duration| (duration.as_nanos() as u64, format_duration(duration)));
        assert_eq!(got, case["nanos"].as_u64().zip(case["printed"].as_str().map(Into::into)), "{case}");
    }
}

#[test]
fn keys_are_hashed_as_go_dmux_does() {
    for case in cases("dmux", "hash_distribution") {
        let key = case["key"].as_str().unwrap();
        let got = json!([Fnv1a.hash(key), Hash(Fnv1a).route(Some(key), 10), Hash(Fnv1a).route(Some(key), 250)]);
        assert_eq!(got, json!([case["fnv1a32"], case["size_10"], case["size_250"]]));
    }
}

fn owners(assigner: Assigner, shard: &Shard) -> Value {
    let parallelisms = cases("assigner", "parallelisms").into_iter().map(|n| n.as_u64().unwrap());
    parallelisms.map(|n| assigner.assign(shard, n as u32) % n).collect()
}

#[test]
fn shards_are_assigned_as_flink_does() {
    for case in cases("assigner", "flink") {
        let shard = Shard::new(case["stream"].as_str().unwrap(), case["shard_id"].as_str().unwrap());
        assert_eq!(owners(Assigner::Flink, &shard), case["subtask"], "{shard:?}");
    }
    for case in cases("assigner", "uniform") {
        let bound = |name: &str| case[name].as_str().unwrap().parse().unwrap();
        let shard = Shard::new("orders", "shardId-000000000000").with_hash_range(bound("start")..=bound("end"));
        assert_eq!(owners(Assigner::Uniform, &shard), case["subtask"], "{shard:?}");
    }
}

#[test]
fn the_default_assigner_spreads_kinesis_and_dynamodb_shards_evenly() {
    let spread = |id: fn(u64) -> String| {
        let mut counts = [0; 8];
        (0..4000)
            .for_each(|index| counts[Assigner::Hash.assign(&Shard::new("orders", &id(index)), 8) as usize % 8] += 1);
        counts.iter().max().unwrap() - counts.iter().min().unwrap()
    };
    assert_eq!(spread(|index| format!("shardId-{index:012}")), 0);
    assert!(
        spread(|index| format!(
            "shardId-{:020}-{:08x}",
            1_767_225_600_000 + index * 1000,
            fastrand::Rng::with_seed(index).u32(..)
        )) < 100
    );
}

proptest! {
    #![proptest_config(proptest_config(256))]

    #[test]
    fn a_cut_or_padded_batch_is_refused(data: Vec<Vec<u8>>, cut in 1usize..9) {
        let body = encode(data.iter().map(Vec::as_slice));
        prop_assert!(decode(&body[..body.len().saturating_sub(cut)]).is_err());
        prop_assert!(decode(&[body, vec![0; cut]].concat()).is_err());
    }

    #[test]
    fn sequence_numbers_compare_by_value(left: u128, right: u128, shift in 0u32..128) {
        let number = |value: u128| value.to_string().parse::<SequenceNumber>().unwrap();
        prop_assert_eq!(number(left >> shift).cmp(&number(right)), (left >> shift).cmp(&right));
    }
}
