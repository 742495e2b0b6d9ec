//! The reply decoder against the SDK's, and fuzzing. `FUZZ_SECONDS` lengthens the fuzzing.

use std::sync::Arc;

use fastrand::Rng;
use md5::{Digest, Md5};
use parking_lot::Mutex;
use serde_json::json;

use super::event_time::TimeReader;
use super::kpl::Aggregate;
use super::pointer::Pointer;
use super::reply::{self, Reply};
use super::scanner;
use crate::emulator::{Emulator, Fault};
use crate::testing::{fuzz, mutate};
use crate::util::time;

type Row = (String, Option<String>, Vec<u8>, i64);

fn contents(reply: &Reply) -> (Vec<Row>, Option<String>, Option<i64>) {
    let records = &reply.records;
    let row = |entry| {
        (records.sequence(entry).into(), records.key(entry).map(Into::into), records.data(entry).into(), entry.arrival)
    };
    (records.entries.iter().map(row).collect(), reply.next_shard_iterator.clone(), reply.millis_behind_latest)
}

/// Writes valid replies. The odder it is, the more it varies what JSON leaves free.
struct Author {
    random: Rng,
    oddness: u8,
}

impl Author {
    fn new(seed: u64) -> Self {
        Self { random: Rng::with_seed(seed), oddness: [0, 1, 5, 30][seed as usize % 4] }
    }

    fn is_odd(&mut self) -> bool {
        self.random.u8(..100) < self.oddness
    }

    fn space(&mut self) -> &'static str {
        if self.is_odd() { [" ", "\n", "\t", "\r\n  "][self.random.usize(..4)] } else { "" }
    }

    fn text(&mut self, text: &str) -> String {
        let escapes_freely = self.is_odd();
        let escape = |c: char| match c {
            '/' if escapes_freely => "\\/".into(),
            _ if escapes_freely && self.random.bool() => {
                c.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")).collect()
            }
            _ => json!(c).to_string().strip_prefix('"').and_then(|rest| rest.strip_suffix('"')).unwrap().to_owned(),
        };
        format!("\"{}\"", text.chars().map(escape).collect::<String>())
    }

    fn list(&mut self, (open, close): (char, char), members: Vec<String>) -> String {
        let members: Vec<_> =
            members.iter().map(|member| format!("{}{member}{}", self.space(), self.space())).collect();
        format!("{open}{}{}{close}", self.space(), members.join(","))
    }

    fn object(&mut self, mut fields: Vec<(&str, String)>) -> String {
        if self.is_odd() {
            let unknown =
                [r#""a\"}""#, "null", "-1.5e3", "true", r#"{"Data":"!","Records":[{}]}"#, r#"[1,["]"]]"#, r#""KMS""#];
            fields.push((
                ["Datum", "Record", "é"][self.random.usize(..3)],
                unknown[self.random.usize(..unknown.len())].into(),
            ));
        }
        self.random.shuffle(&mut fields);
        let members = fields
            .iter()
            .map(|(name, value)| format!("{}{}:{}{value}", self.text(name), self.space(), self.space()))
            .collect();
        self.list(('{', '}'), members)
    }

    fn record(&mut self) -> String {
        let length = if self.random.bool() { 56 } else { self.random.usize(1..=129) };
        let sequence: String = (0..length).map(|_| self.random.digit(10)).collect();
        let data: Vec<_> = (0..self.random.usize(..200)).map(|_| self.random.u8(..)).collect();
        let letters = ['k', '7', '/', '"', '\\', '\n', '\0', 'é', '🔑', '}', ' '];
        let key: String = (0..self.random.usize(..12)).map(|_| letters[self.random.usize(..letters.len())]).collect();
        let millis = [1_798_200_000_000, 1_798_200_000_120, self.random.i64(1_000_000_000_000..9_999_999_999_999)]
            [self.random.usize(..3)];
        let arrival = match self.random.u8(..7) {
            0 => format!("{}", millis / 1000),
            1 => format!("{:E}", millis as f64 / 1000.0),
            2 => format!("{millis}e-3"),
            3 => format!("{}.{:03}27", millis / 1000, millis % 1000),
            4 => format!("{}", (millis % 100_000) as f64 / 1000.0),
            5 => format!("{:.12}E+9", millis as f64 / 1e12),
            _ => format!("{}", millis as f64 / 1000.0),
        };
        let data = self.text(&base64_simd::STANDARD.encode_to_string(data));
        let mut fields =
            vec![("SequenceNumber", self.text(&sequence)), ("Data", data), ("ApproximateArrivalTimestamp", arrival)];
        let key = if self.is_odd() { "null".into() } else { self.text(&key) };
        fields.extend((self.random.u8(..5) > 0).then_some(("PartitionKey", key)));
        self.object(fields)
    }

    fn reply(&mut self) -> Vec<u8> {
        let records = (0..self.random.usize(..5)).map(|_| self.record()).collect();
        let mut fields =
            vec![("Records", self.list(('[', ']'), records)), ("MillisBehindLatest", self.random.u32(..).to_string())];
        match self.random.u8(..4) {
            0 => fields.push(("ChildShards", r#"[{"ShardId":"s","ParentShards":["Records"]}]"#.into())),
            1 => fields.push(("NextShardIterator", "null".into())),
            _ => fields.push(("NextShardIterator", self.text("AAA/+=="))),
        }
        format!("{}{}{}", self.space(), self.object(fields), self.space()).into()
    }
}

#[tokio::test]
async fn any_valid_reply_is_decoded_as_the_sdk_decodes_it() {
    let kinesis = Emulator::start().await.unwrap();
    let served = Arc::<Mutex<Vec<u8>>>::default();
    let client = aws_sdk_kinesis::Client::new(&kinesis.sdk_config());
    let to_serve = served.clone();
    let mut scanned = 0;
    kinesis.on_call(move |_| Some(Fault::Body(to_serve.lock().clone())));
    for seed in 0..2000 {
        let body = Author::new(seed).reply();
        served.lock().clone_from(&body);
        let theirs = client.get_records().send().await.unwrap();
        let row = |record: &aws_sdk_kinesis::types::Record| {
            let arrival = time::from_seconds(record.approximate_arrival_timestamp.unwrap().as_secs_f64());
            (record.sequence_number.clone(), record.partition_key.clone(), record.data.clone().into_inner(), arrival)
        };
        let expected =
            (theirs.records.iter().map(row).collect(), theirs.next_shard_iterator, theirs.millis_behind_latest);
        assert_eq!(
            contents(&reply::decode(&body).unwrap()),
            expected,
            "seed {seed}: {}",
            String::from_utf8_lossy(&body)
        );
        assert!(
            reply::decode(&body[..seed as usize % body.trim_ascii_end().len()]).is_err(),
            "seed {seed}: a cut reply passed"
        );
        scanned += usize::from(scanner::scan(&body).is_some());
    }
    assert!((1000..1900).contains(&scanned), "both paths must be tried, but the scanner took {scanned}");
}

#[test]
fn fuzzed_replies_get_from_the_scanner_what_serde_alone_gives() {
    fuzz(|seed| {
        let mut author = Author::new(seed);
        let mut body = author.reply();
        mutate(&mut author.random, &mut body);
        if scanner::scan(&body).is_some() {
            let ours = reply::decode(&body).ok();
            let serdes = serde_json::from_slice::<Reply>(&body).ok();
            assert_eq!(
                ours.as_ref().map(contents),
                serdes.as_ref().map(contents),
                "seed {seed}: {}",
                String::from_utf8_lossy(&body)
            );
        }
    });
}

#[derive(Clone, PartialEq, prost::Message)]
struct Message {
    #[prost(string, repeated, tag = 1)]
    keys: Vec<String>,
    #[prost(string, repeated, tag = 2)]
    hash_keys: Vec<String>,
    #[prost(message, repeated, tag = 3)]
    parts: Vec<Part>,
}

#[derive(Clone, PartialEq, prost::Message)]
struct Part {
    #[prost(uint64, optional, tag = 1)]
    key: Option<u64>,
    #[prost(uint64, optional, tag = 2)]
    hash_key: Option<u64>,
    #[prost(bytes, optional, tag = 3)]
    data: Option<Vec<u8>>,
}

#[test]
fn fuzzed_aggregates_are_unpacked_as_prost_does_or_not_at_all() {
    use prost::Message as _;
    fuzz(|seed| {
        let mut random = Rng::with_seed(seed);
        let part = |_| Part {
            key: Some(random.u64(..2)),
            hash_key: random.bool().then_some(0),
            data: Some(vec![7; random.usize(..9)]),
        };
        let mut bytes = Message {
            keys: vec!["a".into(), "é".into()],
            hash_keys: vec!["1".into()],
            parts: (0..3).map(part).collect(),
        }
        .encode_to_vec();
        mutate(&mut random, &mut bytes);
        let expected = Message::decode(&*bytes).ok().filter(|message| !message.parts.is_empty()).and_then(|message| {
            let is_known = |part: &Part| part.hash_key.is_none_or(|index| index < message.hash_keys.len() as u64);
            let unpack = |part: &Part| {
                if is_known(part) {
                    Some((message.keys.get(part.key? as usize)?.clone(), part.data.clone()?))
                } else {
                    None
                }
            };
            message.parts.iter().map(unpack).collect::<Option<Vec<_>>>()
        });
        // The checksum is made right, or nothing would get past it.
        let mut record = [&[0xf3, 0x89, 0x9a, 0xc2], &bytes[..], &Md5::digest(&bytes)[..]].concat();
        let unpacked = Aggregate::parse(&record)
            .ok()
            .map(|found| found.parts().map(|part| (part.key.to_owned(), part.data.to_vec())).collect());
        assert_eq!(unpacked, expected, "seed {seed}");
        *record.last_mut().unwrap() ^= 1;
        assert!(Aggregate::parse(&record).is_err());
    });
}

#[test]
fn the_last_of_a_parts_repeated_indexes_counts() {
    let hash_key_of = |first: u8, last: u8| {
        let message = [b"\x0a\x01k\x12\x017\x1a\x08\x08\x00\x1a\x00", &[0x10, first, 0x10, last][..]].concat();
        let record = [&[0xf3, 0x89, 0x9a, 0xc2], &message[..], &Md5::digest(&message)[..]].concat();
        Aggregate::parse(&record).ok()?.parts().next()?.explicit_hash_key.map(str::to_owned)
    };
    assert_eq!(hash_key_of(9, 0).as_deref(), Some("7"));
    assert_eq!(hash_key_of(0, 9), None);
}

#[test]
fn a_pointer_finds_what_serde_jsons_does() {
    let data = json!({"a/b": {"~": [0, {"t": 5}]}, "at": "1970-01-01T01:00:01+01:00", "digits": "17", "no": null, "t": 7.9, "deep": {"t": 1}});
    let find = |pointer: &str| {
        TimeReader::default().read(&Pointer::parse(pointer).unwrap().find(data.to_string().as_bytes())?)
    };
    assert_eq!(find("/a~1b/~0/1/t"), data.pointer("/a~1b/~0/1/t").unwrap().as_i64());
    assert_eq!(["/at", "/digits", "/t"].map(find), [1000, 17, 7].map(Some));
    assert_eq!(["/no", "/deep", "/t/0", "/missing", "/a~1b/~0/2"].map(find), [None; 5]);
}

#[test]
fn a_pointer_gets_past_what_producers_add_and_goes_on_into_a_string() {
    let twice = json!({"a": json!({"b": json!([7]).to_string()}).to_string()}).to_string();
    for (pointer, data, expected) in [
        ("/a", "\u{feff}{\"a\": 7}", Some("7")),
        ("/a", r#"{"x": NaN, "a": 7, "y": [-Infinity]}"#, Some("7")),
        ("/x", r#"{"x": NaN}"#, Some("\"NaN\"")),
        ("/message/a", r#"{"message": "{\"a\": 7, \"x\": NaN}"}"#, Some("7")),
        ("/message/a", r#"{"message": "plain"}"#, None),
        ("/a/b/0", &twice, Some("7")),
        ("/a", r#""{\"a\": 7}""#, Some("7")),
    ] {
        assert_eq!(Pointer::parse(pointer).unwrap().find(data.as_bytes()).as_deref(), expected, "{data}");
    }
}
