//! Iterators and pages.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::streams::{RETENTION_HOURS, Shard, Stored, Stream, World, now};
use super::wire::{Answer, Refusal, Request, pack, seconds, unpack};

const PAGE_BYTES: usize = 10 << 20;
const ITERATOR_LIFETIME_MS: i64 = 5 * 60_000;
const POLLS_PER_SECOND: usize = 5;
const BYTES_PER_SECOND: f64 = 2.0 * 1024.0 * 1024.0;

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Iterator {
    stream: String,
    created: i64,
    pub shard: String,
    next: usize,
    empty_pages: u32,
    epoch: u64,
    issued: i64,
}

pub(super) struct Page {
    pub reply: Value,
    pub next: usize,
    pub bytes: usize,
    pub is_end: bool,
}

impl World {
    pub fn get_shard_iterator(&mut self, request: &Request) -> Answer {
        let epoch = self.iterator_epoch;
        let strands_expired = self.limits.strands_expired_positions;
        let stream = self.stream(&request.stream_name()?)?;
        let shard = &stream.shards[stream.find(&request.required::<String>("ShardId")?)?];
        let sequence: Option<String> =
            request.optional("StartingSequenceNumber")?.or(request.optional("SequenceNumber")?);
        let is_expired = |number| shard.records[..shard.trimmed].iter().any(|record| record.number == number);
        let is_stuck =
            strands_expired && sequence.as_ref().and_then(|sequence| stream.number(sequence)).is_some_and(is_expired);
        let next = stream.seek(
            shard,
            &request.required::<String>("ShardIteratorType")?,
            sequence,
            request.optional("Timestamp")?,
        )?;
        let iterator = Iterator {
            stream: stream.name.clone(),
            created: stream.created,
            shard: shard.id.clone(),
            next,
            empty_pages: if is_stuck { u32::MAX } else { shard.empty_pages },
            epoch,
            issued: now(),
        };
        Ok(json!({"ShardIterator": pack(&iterator)}))
    }

    pub fn get_records(&mut self, request: &Request) -> Answer {
        let iterator = unpack::<Iterator>(&request.required::<String>("ShardIterator")?)?;
        let limits = self.limits;
        if iterator.epoch != self.iterator_epoch || now() - iterator.issued > ITERATOR_LIFETIME_MS {
            return Err(Refusal::new("ExpiredIteratorException", "Iterator expired."));
        }
        let stream = self.stream(&iterator.stream)?;
        if stream.created != iterator.created {
            return Err(Refusal::not_found("The iterator's stream"));
        }
        let index = stream.find(&iterator.shard)?;
        let limit = request.bounded("Limit", if stream.is_table { 1000 } else { 10_000 })?;
        stream.check_untrimmed(&stream.shards[index], iterator.next)?;
        if let Some(empty_pages) = iterator.empty_pages.checked_sub(1) {
            let lag = (!stream.is_table).then_some(RETENTION_HOURS * 3_600_000);
            let next = pack(&Iterator { empty_pages, issued: now(), ..iterator });
            return Ok(json!({"Records": [], "MillisBehindLatest": lag, "NextShardIterator": next}));
        }
        let mut page = stream.page(&stream.shards[index], iterator.next, limit.min(limits.page_records));
        if limits.enforces_quotas {
            stream.shards[index].charge(page.bytes)?;
        }
        if !page.is_end {
            page.reply["NextShardIterator"] = pack(&Iterator { next: page.next, issued: now(), ..iterator }).into();
        }
        Ok(page.reply)
    }
}

impl Stream {
    /// Kinesis skips what has expired without a word.
    fn check_untrimmed(&self, shard: &Shard, next: usize) -> Answer<usize> {
        if self.is_table && next < shard.trimmed {
            Err(Refusal::new("TrimmedDataAccessException", "The data has been trimmed."))
        } else {
            Ok(next)
        }
    }

    pub fn seek(&self, shard: &Shard, kind: &str, sequence: Option<String>, timestamp: Option<f64>) -> Answer<usize> {
        let number = || {
            let highest =
                shard.last.unwrap_or_else(|| shard.records.last().map_or(shard.first, |last| last.number) + 1);
            let number = sequence
                .as_ref()
                .and_then(|sequence| self.number(sequence))
                .filter(|number| (shard.first..=highest).contains(number));
            number.ok_or_else(|| {
                Refusal::invalid(format!("StartingSequenceNumber {sequence:?} is invalid for {}", shard.id))
            })
        };
        let from =
            |number: u64| self.check_untrimmed(shard, shard.records.partition_point(|record| record.number < number));
        match (kind, timestamp.map(|seconds| (seconds * 1000.0).round() as i64)) {
            ("TRIM_HORIZON", _) => Ok(shard.trimmed),
            ("LATEST", _) => Ok(shard.records.len()),
            ("AT_SEQUENCE_NUMBER", _) => from(number()?),
            ("AFTER_SEQUENCE_NUMBER", _) => from(number()? + 1),
            ("AT_TIMESTAMP", Some(at)) if at <= now() => {
                Ok(shard.records.iter().take_while(|record| record.arrival < at).count().max(shard.trimmed))
            }
            _ => Err(Refusal::invalid("The iterator type is unknown, or its timestamp is missing or in the future")),
        }
    }

    pub fn page(&self, shard: &Shard, next: usize, limit: usize) -> Page {
        let start = next.clamp(shard.trimmed, shard.records.len());
        let mut bytes = 0;
        let fitting = shard.records[start..].iter().take(limit).take_while(|record| {
            let fits = bytes + record.data.len() <= PAGE_BYTES;
            bytes += if fits { record.data.len() } else { 0 };
            fits
        });
        let records: Vec<_> = fitting.map(|record| self.record(record)).collect();
        let next = start + records.len();
        let mut reply = json!({"Records": records});
        let is_end = shard.last.is_some() && next == shard.records.len();
        if !self.is_table {
            reply["MillisBehindLatest"] =
                shard.records.get(next).map_or(0, |unread| (now() - unread.arrival).max(1)).into();
        }
        if is_end && !self.is_table {
            let children = self.shards.iter().filter(|child| child.parents.contains(&shard.id));
            let describe = |child: &Shard| json!({"ShardId": child.id, "ParentShards": child.parents, "HashKeyRange": child.hash_key_range()});
            reply["ChildShards"] = children.map(describe).collect();
        }
        Page { reply, next, bytes, is_end }
    }

    fn record(&self, record: &Stored) -> Value {
        let sequence = self.sequence(record.number);
        if !self.is_table {
            return json!({"SequenceNumber": sequence, "ApproximateArrivalTimestamp": seconds(record.arrival),
                "Data": base64_simd::STANDARD.encode_to_string(&record.data), "PartitionKey": record.key});
        }
        let id = json!({"S": record.key});
        let data = json!({"S": String::from_utf8_lossy(&record.data)});
        let change = json!({"ApproximateCreationDateTime": record.arrival / 1000, "Keys": {"id": id}, "NewImage": {"id": id, "data": data},
            "SequenceNumber": sequence, "SizeBytes": record.data.len(), "StreamViewType": "NEW_IMAGE"});
        json!({"eventID": format!("{:032x}", record.number), "eventName": "MODIFY", "eventVersion": "1.1",
            "eventSource": "aws:dynamodb", "awsRegion": "us-east-1", "dynamodb": change})
    }
}

impl Shard {
    fn charge(&mut self, bytes: usize) -> Answer<()> {
        let now = Instant::now();
        let second = Duration::from_secs(1);
        self.polls.retain(|poll| now - *poll < second);
        if self.polls.len() >= POLLS_PER_SECOND || self.in_debt_until > now + second {
            return Err(Refusal::new(
                "ProvisionedThroughputExceededException",
                format!("Rate exceeded for shard {}", self.id),
            ));
        }
        self.polls.push_back(now);
        self.in_debt_until = self.in_debt_until.max(now) + Duration::from_secs_f64(bytes as f64 / BYTES_PER_SECOND);
        Ok(())
    }
}
