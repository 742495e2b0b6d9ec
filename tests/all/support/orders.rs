//! Test records are `{"n": N}`, where N counts the records of a key from 0.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};
use shardmux::Record;

pub type Pair = (String, u64);

#[derive(Clone, Debug, Default)]
pub struct Written {
    pub pairs: Vec<Pair>,
    counts: BTreeMap<String, u64>,
}

impl Written {
    pub fn next(&mut self, key: &str) -> Value {
        let count = self.counts.entry(key.into()).or_default();
        self.pairs.push((key.into(), *count));
        *count += 1;
        json!({"n": *count - 1})
    }

    /// The keys and data of `count` records, dealt to `keys` keys in turn.
    pub fn batch(&mut self, count: usize, keys: usize) -> Vec<(String, Vec<u8>)> {
        let keys = (0..count).map(|index| format!("k{}", index % keys));
        keys.map(|key| (key.clone(), self.next(&key).to_string().into_bytes())).collect()
    }

    #[track_caller]
    pub fn assert_complete(&self, delivered: &[Pair]) {
        let (written, came): (BTreeSet<_>, BTreeSet<_>) = (self.pairs.iter().collect(), delivered.iter().collect());
        assert_eq!(written.difference(&came).next(), None, "a record never came");
        assert_eq!(came.difference(&written).next(), None, "a record should not have come");
    }

    #[track_caller]
    pub fn assert_once_each(&self, delivered: &[Pair]) {
        self.assert_complete(delivered);
        assert_eq!(delivered.len(), self.pairs.len(), "records came again");
    }

    #[track_caller]
    pub fn assert_once_in_order(&self, delivered: &[Pair]) {
        self.assert_once_each(delivered);
        assert_key_order(delivered);
    }
}

/// The first deliveries of each key count up without a gap.
#[track_caller]
pub fn assert_key_order(delivered: &[Pair]) {
    let mut due = BTreeMap::<_, u64>::new();
    for (key, n) in delivered {
        let due = due.entry(key).or_default();
        assert!(n <= due, "record {n} of {key} came before record {due}");
        *due += u64::from(n == due);
    }
}

pub fn number(data: &[u8]) -> u64 {
    serde_json::from_slice::<Value>(data).unwrap()["n"].as_u64().unwrap()
}

pub fn pair<T>(record: &Record<T>) -> Pair {
    (record.key().unwrap_or_default().into(), number(record.data()))
}

/// A KPL aggregate of keys and data.
pub fn aggregate(parts: &[(String, Vec<u8>)]) -> Vec<u8> {
    use md5::Digest;
    use prost::encoding::{bytes, string, uint64};

    let mut message = Vec::new();
    for (key, _) in parts.iter() {
        string::encode(1, key, &mut message);
    }
    for (index, (_, data)) in parts.iter().enumerate() {
        let mut part = Vec::new();
        uint64::encode(1, &(index as u64), &mut part);
        bytes::encode(3, data, &mut part);
        bytes::encode(3, &part, &mut message);
    }
    [&[0xf3, 0x89, 0x9a, 0xc2], &message[..], &md5::Md5::digest(&message)[..]].concat()
}
