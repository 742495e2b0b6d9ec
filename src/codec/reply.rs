//! The body of a GetRecords reply or a SubscribeToShard event, decoded straight into a page's buffers.

use std::borrow::Cow;
use std::fmt;

use serde::Deserialize;
use serde::de::{Deserializer, Error as _, SeqAccess, Visitor};

use crate::record::{RecordBuffer, is_sequence};
use crate::util::time;

#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct Reply {
    /// Required, so that a stray `{}` is not taken for a shard's end.
    #[serde(deserialize_with = "records")]
    pub records: RecordBuffer,
    pub next_shard_iterator: Option<String>,
    pub continuation_sequence_number: Option<String>,
    pub millis_behind_latest: Option<i64>,
    child_shards: Option<Vec<serde::de::IgnoredAny>>,
}

impl Reply {
    pub fn names_children(&self) -> bool {
        self.child_shards.as_ref().is_some_and(|children| !children.is_empty())
    }
}

pub(crate) fn decode(body: &[u8]) -> Result<Reply, serde_json::Error> {
    let Some((records, elements)) = super::scanner::scan(body) else { return serde_json::from_slice(body) };
    let envelope = serde_json::from_slice(&[&body[..elements.start], &body[elements.end..]].concat())?;
    Ok(Reply { records, ..envelope })
}

#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct WireRecord<'a> {
    #[serde(borrow)]
    sequence_number: Text<'a>,
    #[serde(borrow)]
    partition_key: Option<Text<'a>>,
    #[serde(borrow)]
    data: Text<'a>,
    approximate_arrival_timestamp: Option<f64>,
}

fn records<'de, D: Deserializer<'de>>(deserializer: D) -> Result<RecordBuffer, D::Error> {
    struct Collect;

    impl<'de> Visitor<'de> for Collect {
        type Value = RecordBuffer;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("a list of records")
        }

        fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<RecordBuffer, A::Error> {
            let mut records = RecordBuffer::default();
            while let Some(record) = list.next_element::<WireRecord<'de>>()? {
                if !is_sequence(&record.sequence_number.0) {
                    return Err(A::Error::custom("a sequence number is not a decimal"));
                }
                let arrival = record.approximate_arrival_timestamp.map_or_else(time::local_now, time::from_seconds);
                let key = record.partition_key.as_ref().map(|key| &*key.0);
                records
                    .push_base64(&record.sequence_number.0, key, record.data.0.as_bytes(), arrival)
                    .map_err(|_| A::Error::custom("a record's data is not base64"))?;
            }
            Ok(records)
        }
    }

    deserializer.deserialize_seq(Collect)
}
