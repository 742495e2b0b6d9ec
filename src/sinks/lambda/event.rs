//! Lambda's events for Kinesis and for DynamoDB Streams.

use std::collections::BTreeMap;
use std::io::Write;

use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};

use crate::RawRecord;
use crate::codec::lines::{LONGEST_ESCAPE, put_text};

/// What a record takes beside its key, data, two sequence numbers and the fields of its source.
const FRAME_BYTES: usize = 240;

/// What the records of one stream have in common.
#[derive(Clone, Debug)]
pub(crate) struct EventSource {
    arn: String,
    is_table: bool,
    /// The fields that end each Kinesis record.
    tail: String,
}

impl EventSource {
    /// `role` is the one that reads the stream, if it is known.
    pub fn new(arn: &str, role: Option<&str>) -> Self {
        let part = |index| arn.split(':').nth(index).unwrap_or_default();
        let role = role.map_or_else(|| format!("arn:{}:iam::{}:role/shardmux", part(1), part(4)), Into::into);
        let common = json!({
            "eventSource": "aws:kinesis",
            "eventVersion": "1.0",
            "eventName": "aws:kinesis:record",
            "invokeIdentityArn": role,
            "awsRegion": part(3),
            "eventSourceARN": arn,
        });
        Self { arn: arn.into(), is_table: part(2) == "dynamodb", tail: common.to_string().replacen('{', ",", 1) }
    }

    /// The most that `write` adds.
    pub fn most_bytes(&self, record: RawRecord<'_>) -> usize {
        let data = if self.is_table { record.data().len() } else { record.data().len().div_ceil(3) * 4 };
        let names =
            2 * record.sequence().len() + record.shard().id().len() + LONGEST_ESCAPE * record.key().map_or(0, str::len);
        FRAME_BYTES + self.tail.len() + names + data
    }

    pub fn write(&self, out: &mut Vec<u8>, record: RawRecord<'_>) -> serde_json::Result<()> {
        if self.is_table {
            return self.write_change(out, record);
        }
        out.extend_from_slice(br#"{"kinesis":{"kinesisSchemaVersion":"1.0","partitionKey":"#);
        put_text(out, record.key().unwrap_or_default());
        out.extend_from_slice(br#","sequenceNumber":""#);
        out.extend_from_slice(record.sequence().as_bytes());
        write!(out, r#"","subSequenceNumber":{},"data":""#, record.subsequence()).ok();
        base64_simd::STANDARD.encode_append(record.data(), out);
        let arrival = record.arrival().max(0);
        write!(out, r#"","approximateArrivalTimestamp":{}.{:03}}},"eventID":"#, arrival / 1000, arrival % 1000).ok();
        put_text(out, record.shard().id());
        out.pop();
        write!(out, ":{}", record.sequence()).ok();
        // Handlers drop repeats by this id. A record of one part keeps the one that Lambda gives it.
        if record.subsequence() > 0 {
            write!(out, ":{}", record.subsequence()).ok();
        }
        write!(out, r#""{}"#, self.tail).ok();
        Ok(())
    }

    /// The service's change record lacks the stream's ARN, and spells the fields of `userIdentity` with capitals.
    fn write_change(&self, out: &mut Vec<u8>, record: RawRecord<'_>) -> serde_json::Result<()> {
        let mut fields: BTreeMap<String, Box<RawValue>> = serde_json::from_slice(record.data())?;
        fields.insert("eventSourceARN".into(), to_raw_value(&self.arn)?);
        if let Some(identity) = fields.get_mut("userIdentity") {
            let given: Value = serde_json::from_str(identity.get())?;
            if let (Some(kind), Some(principal)) = (given.get("Type"), given.get("PrincipalId")) {
                *identity = to_raw_value(&json!({"type": kind, "principalId": principal}))?;
            }
        }
        serde_json::to_writer(out, &fields)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::Shard;
    use crate::record::Page;
    use crate::record::RecordBuffer;
    use crate::record::ShardSession;
    use crate::util::time::LogicalTime;

    fn written(arn: &str, key: &str, data: &[u8]) -> Value {
        let mut records = RecordBuffer::default();
        records.push("42", Some(key), data, 1_700_000_000_012);
        let session = Arc::new(ShardSession::new(Shard::new("orders", "shardId-000000000000"), 0, LogicalTime::now()));
        let page = Page { session, first_offset: 0, records };
        let source = EventSource::new(arn, None);
        let mut out = Vec::new();
        source.write(&mut out, page.record(0)).unwrap();
        assert!(out.len() < source.most_bytes(page.record(0)));
        serde_json::from_slice(&out).unwrap()
    }

    #[test]
    fn a_kinesis_record_has_every_field() {
        let arn = "arn:aws:kinesis:eu-west-1:123456789012:stream/orders";
        let expected = json!({
            "kinesis": {
                "kinesisSchemaVersion": "1.0", "partitionKey": "\u{1}\"", "sequenceNumber": "42", "subSequenceNumber": 0, "data": "aGk=",
                "approximateArrivalTimestamp": 1_700_000_000.012,
            },
            "eventSource": "aws:kinesis", "eventVersion": "1.0", "eventID": "shardId-000000000000:42",
            "eventName": "aws:kinesis:record", "invokeIdentityArn": "arn:aws:iam::123456789012:role/shardmux",
            "awsRegion": "eu-west-1", "eventSourceARN": arn,
        });
        assert_eq!(written(arn, "\u{1}\"", b"hi"), expected);
    }

    #[test]
    fn a_change_gets_its_arn_and_lambdas_spelling_of_who_deleted_it() {
        let arn = "arn:aws:dynamodb:eu-west-1:123456789012:table/orders/stream/2026";
        let change =
            br#"{"eventName":"REMOVE","dynamodb":{"SizeBytes":6},"userIdentity":{"PrincipalId":"p","Type":"Service"}}"#;
        let expected = json!({
            "eventName": "REMOVE", "dynamodb": {"SizeBytes": 6}, "eventSourceARN": arn,
            "userIdentity": {"type": "Service", "principalId": "p"},
        });
        assert_eq!(written(arn, "k", change), expected);
    }
}
