use std::sync::Arc;
use std::time::Duration;

use aws_config::SdkConfig;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::codec::event_time::{TimePointer, TimeReader};
use crate::codec::pointer::Pointer;
use crate::fetcher::shard::loss::OnDataLoss;
use crate::fetcher::shard::stall::StallLimits;
use crate::fetcher::subtask::assigner::Assigner;
use crate::fetcher::subtask::lineage::Lineage;
use crate::memory::MemoryCost;
use crate::record::StartFrom;
use crate::source::RecordPublisher;
use crate::source::aws::{self, Access, Registration, Service, StreamName};
use crate::source::decode::{DecodeStep, Filter, Subject};
use crate::util::duration::{self, require_period};
use crate::util::lenient::{self, Scalar, choice};
use crate::util::{Error, Result};

const MOST_RECORDS: usize = 10_000;
const SMALLEST_BUFFER: usize = 1024;

choice! {
    /// What to do with a KPL aggregate that has a key outside its shard's range.
    pub enum OutOfRange {
        /// Deliver it.
        #[default]
        Keep = "keep",
        /// Drop all of it, as KCL does, since the KPL sends it again.
        Drop = "drop",
    }
}

/// The `source` settings.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct SourceSettings {
    /// Names or ARNs of Kinesis streams, or ARNs of DynamoDB streams.
    #[serde(deserialize_with = "lenient::list")]
    #[schemars(with = "Vec<String>")]
    pub streams: Vec<String>,
    /// Where a new job starts.
    pub from: StartFrom,
    /// How shards are dealt to subtasks.
    pub assigner: Assigner,
    /// Whether a shard waits for its parents.
    pub lineage: Lineage,
    /// The name or ARN of an enhanced fan-out consumer. A name is registered if absent.
    pub consumer: Option<String>,
    /// A role to assume for the streams alone.
    pub role_arn: Option<String>,
    /// The external id that the role's trust policy asks for.
    #[serde(deserialize_with = "lenient::some_text")]
    #[schemars(with = "Scalar")]
    pub external_id: Option<String>,
    /// From a KCL properties file. It is not sent to STS, as the endpoint of an `SdkConfig` would be.
    #[serde(skip)]
    pub(crate) kinesis_endpoint: Option<String>,
    /// The time between the starts of two polls of a shard.
    #[serde(deserialize_with = "duration::deserialize")]
    #[schemars(with = "Scalar")]
    pub poll_interval: Duration,
    /// The most records in one poll.
    #[serde(deserialize_with = "lenient::whole")]
    #[schemars(with = "u64")]
    pub max_records: usize,
    /// The time between two listings of a stream.
    #[serde(deserialize_with = "duration::deserialize")]
    #[schemars(with = "Scalar")]
    pub discovery_interval: Duration,
    /// The limit for one call, its body included.
    #[serde(deserialize_with = "duration::deserialize")]
    #[schemars(with = "Scalar")]
    pub request_timeout: Duration,
    /// The bytes that records may take from when they are fetched until they are settled.
    #[serde(deserialize_with = "lenient::bytes")]
    #[schemars(with = "Scalar")]
    pub max_buffer: usize,
    /// What to do when records may have expired unread.
    pub on_data_loss: OnDataLoss,
    /// Whether KPL aggregates are unpacked.
    #[serde(deserialize_with = "lenient::flag")]
    #[schemars(with = "bool")]
    pub deaggregate: bool,
    /// What to do with a KPL aggregate that has a key outside its shard's range.
    pub out_of_range: OutOfRange,
    /// The steps that turn each record into those that are delivered, after KPL unpacking.
    #[serde(deserialize_with = "lenient::choices")]
    #[schemars(with = "Vec<DecodeStep>")]
    pub decode: Vec<DecodeStep>,
    /// Lambda's filter patterns, as JSON. If there are any, a record that matches none is settled unsent.
    #[serde(deserialize_with = "lenient::documents")]
    #[schemars(with = "serde_json::Value")]
    pub filter: Vec<String>,
    /// The fetcher stops once all that arrived before this time is settled, and gives nothing later.
    pub until: Option<StartFrom>,
}

impl Default for SourceSettings {
    fn default() -> Self {
        Self {
            streams: Vec::new(),
            from: StartFrom::default(),
            assigner: Assigner::default(),
            lineage: Lineage::default(),
            consumer: None,
            role_arn: None,
            external_id: None,
            kinesis_endpoint: None,
            deaggregate: true,
            poll_interval: Duration::from_millis(250),
            max_records: MOST_RECORDS,
            discovery_interval: Duration::from_secs(10),
            request_timeout: Duration::from_secs(30),
            max_buffer: 256 << 20,
            on_data_loss: OnDataLoss::default(),
            out_of_range: OutOfRange::default(),
            decode: Vec::new(),
            filter: Vec::new(),
            until: None,
        }
    }
}

impl SourceSettings {
    /// The defaults, reading one stream.
    pub fn for_stream(stream: &str) -> Self {
        Self { streams: vec![stream.into()], ..Self::default() }
    }

    /// Checks the settings, and gives each stream once.
    pub(crate) fn check(&self) -> Result<Vec<StreamName>> {
        require_period("source.discovery_interval", self.discovery_interval)?;
        require_period("source.request_timeout", self.request_timeout)?;
        if !(1..=MOST_RECORDS).contains(&self.max_records) {
            return Err(Error::setting("source.max_records", format_args!("must be from 1 to {MOST_RECORDS}")));
        }
        if self.max_buffer < SMALLEST_BUFFER {
            return Err(Error::setting(
                "source.max_buffer",
                "is under 1KiB (a bare number counts bytes); write a unit, as in \"256MiB\"",
            ));
        }
        if self.role_arn.as_ref().is_some_and(|role| !role.starts_with("arn:") || !role.contains(":role/")) {
            return Err(Error::setting("source.role_arn", "must look like arn:aws:iam::123456789012:role/reader"));
        }
        if self.external_id.is_some() && self.role_arn.is_none() {
            return Err(Error::setting("source.external_id", "needs source.role_arn"));
        }
        if !self.deaggregate && self.out_of_range == OutOfRange::Drop {
            return Err(Error::setting("source.out_of_range", "cannot be \"drop\" while source.deaggregate is false"));
        }
        Filter::parse(&self.filter)?;
        self.until_at(0)?;
        let mut streams = Vec::<StreamName>::new();
        for text in &self.streams {
            let stream = StreamName::parse(text)?;
            match streams.iter().find(|known| known.name == stream.name) {
                None => streams.push(stream),
                Some(known) if *known == stream => {}
                Some(_) => {
                    let problem =
                        format!("{:?} is there twice, and state knows a stream by its name; give it once", stream.name);
                    return Err(Error::setting("source.streams", problem));
                }
            }
        }
        if let Some(consumer) = &self.consumer
            && !streams.is_empty()
        {
            aws::check_consumer(consumer, &streams)?;
        }
        Ok(streams)
    }

    /// `until` as one time, for a run that starts at the service's time `now`.
    pub(crate) fn until_at(&self, now: i64) -> Result<Option<i64>> {
        match self.until {
            None => Ok(None),
            Some(StartFrom::At(at)) => Ok(Some(at)),
            Some(relative) => relative
                .resolve(now)
                .ok()
                .flatten()
                .map(Some)
                .ok_or_else(|| Error::setting("source.until", "must be a time")),
        }
    }

    /// All that decides a record's parts, as state names it.
    pub fn decode_names(&self) -> Arc<str> {
        let packed = (!self.deaggregate).then(|| "whole-aggregates".into());
        packed.into_iter().chain(self.decode.iter().map(DecodeStep::to_string)).collect::<Vec<_>>().join(",").into()
    }

    /// The filter, unless no record of one of the `streams` could pass it.
    pub(crate) fn filter_for<'a>(&self, streams: impl Iterator<Item = &'a str>) -> Result<Option<Filter>> {
        let filter = Filter::parse(&self.filter)?;
        if let Some(filter) = &filter {
            let streams: Vec<_> = streams.map(|stream| (stream, self.subject_of(stream))).collect();
            filter.check(&streams, !self.decode.is_empty())?;
        }
        Ok(filter)
    }

    pub(crate) fn dynamodb_streams(&self) -> std::collections::BTreeSet<String> {
        let named = self.streams.iter().flat_map(|text| StreamName::parse(text));
        named.filter(|named| named.service == Service::DynamoDb).map(|named| named.name).collect()
    }

    /// What the records of `stream` are to a filter.
    pub(crate) fn subject_of(&self, stream: &str) -> Subject {
        let named = self.streams.iter().flat_map(|text| StreamName::parse(text)).find(|named| named.name == stream);
        named
            .filter(|named| named.service == Service::DynamoDb)
            .and_then(|named| named.arn)
            .map_or(Subject::Kinesis, Subject::Table)
    }

    fn access(&self) -> Access {
        Access {
            role_arn: self.role_arn.clone(),
            external_id: self.external_id.clone(),
            kinesis_endpoint: self.kinesis_endpoint.clone(),
            consumer: self.consumer.clone(),
            request_timeout: self.request_timeout,
        }
    }

    pub(crate) async fn publishers(&self, config: &SdkConfig) -> Result<Vec<Arc<dyn RecordPublisher>>> {
        aws::publishers(config, &self.check()?, &self.access()).await
    }

    /// The streams that can have an enhanced fan-out consumer.
    pub(crate) fn kinesis_streams(&self) -> Result<Vec<StreamName>> {
        Ok(self.check()?.into_iter().filter(|stream| stream.service == Service::Kinesis).collect())
    }

    pub(crate) fn require_consumer(&self) -> Result<&str> {
        self.consumer
            .as_deref()
            .ok_or_else(|| Error::setting("source.consumer", "is not set; give a name or an ARN (--consumer)"))
    }

    pub(crate) async fn registration(&self, config: &SdkConfig, stream: &StreamName) -> Result<Registration> {
        Registration::find(config, stream, self.require_consumer()?, &self.access()).await
    }

    /// Removes the enhanced fan-out consumer from each stream, and gives the names of the streams that had it.
    ///
    /// A subtask that still reads under the consumer's name registers it again.
    pub async fn deregister_consumer(&self, config: &SdkConfig) -> Result<Vec<String>> {
        let mut removed_from = Vec::new();
        for stream in self.kinesis_streams()? {
            if self.registration(config, &stream).await?.remove().await? {
                removed_from.push(stream.name);
            }
        }
        Ok(removed_from)
    }
}

/// The `watermarks` settings.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct WatermarkSettings {
    /// How often the watermark is worked out.
    #[serde(deserialize_with = "duration::deserialize")]
    #[schemars(with = "Scalar")]
    pub interval: Duration,
    /// `arrival`, or a JSON pointer to a number or an RFC 3339 time in the data.
    pub timestamp: String,
    /// The zone of times that name none, such as `Europe/Paris` or `+09:00`. The default is UTC.
    pub time_zone: Option<String>,
    /// How far a record's time may lie before the highest one of its shard.
    #[serde(deserialize_with = "duration::deserialize")]
    #[schemars(with = "Scalar")]
    pub out_of_orderness: Duration,
    /// An event time further past its record's arrival does not move the watermark.
    #[serde(deserialize_with = "duration::deserialize")]
    #[schemars(with = "Scalar")]
    pub max_future: Duration,
    /// How long a shard must be caught up and without a record before it stops holding the watermark.
    #[serde(deserialize_with = "duration::deserialize_or_off")]
    #[schemars(with = "Scalar")]
    pub idle_after: Option<Duration>,
    /// How far in event time a shard may run ahead of the whole job.
    #[serde(deserialize_with = "duration::deserialize_or_off")]
    #[schemars(with = "Scalar")]
    pub max_lookahead: Option<Duration>,
}

impl Default for WatermarkSettings {
    fn default() -> Self {
        Self {
            interval: Duration::from_secs(1),
            timestamp: "arrival".into(),
            time_zone: None,
            out_of_orderness: Duration::from_secs(1),
            max_future: Duration::from_hours(1),
            idle_after: Some(Duration::from_secs(30)),
            max_lookahead: None,
        }
    }
}

impl WatermarkSettings {
    /// Whether `timestamp` points into the records, and does not stand for their arrival.
    pub fn has_event_time(&self) -> bool {
        self.timestamp.starts_with('/')
    }

    /// Reads times in `time_zone`.
    pub fn time_reader(&self) -> Result<TimeReader> {
        let Some(zone) = &self.time_zone else { return Ok(TimeReader::default()) };
        let problem =
            || format!("{zone:?} is neither a zone such as \"Europe/Paris\" nor an offset such as \"+09:00\"");
        TimeReader::in_zone(zone).ok_or_else(|| Error::setting("watermarks.time_zone", problem()))
    }

    /// Checks the settings, and gives the pointer if there is one.
    /// Refuses wrong values, and gives the pointer to a record's event time if there is one.
    pub fn check(&self) -> Result<Option<TimePointer>> {
        require_period("watermarks.interval", self.interval)?;
        let reader = self.time_reader()?;
        if self.timestamp.eq_ignore_ascii_case("arrival") {
            return Ok(None);
        }
        Pointer::parse(&self.timestamp).map(|pointer| Some(TimePointer { pointer, reader })).ok_or_else(|| {
            let problem =
                format!("{:?} is neither \"arrival\" nor a JSON pointer such as \"/order/time\"", self.timestamp);
            Error::setting("watermarks.timestamp", problem)
        })
    }
}

/// The `snapshots` settings.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct SnapshotSettings {
    /// The time between two snapshots, which are also the subtask's heartbeat.
    #[serde(deserialize_with = "duration::deserialize")]
    #[schemars(with = "Scalar")]
    pub interval: Duration,
    /// How long delivery goes on while the store fails.
    #[serde(deserialize_with = "duration::deserialize")]
    #[schemars(with = "Scalar")]
    pub max_age: Duration,
}

impl Default for SnapshotSettings {
    fn default() -> Self {
        Self { interval: Duration::from_secs(5), max_age: Duration::from_mins(5) }
    }
}

impl SnapshotSettings {
    pub(crate) fn check(&self) -> Result<()> {
        require_period("snapshots.interval", self.interval)?;
        require_period("snapshots.max_age", self.max_age)
    }
}

/// What is fixed from a fetcher's start.
#[derive(Debug)]
pub(crate) struct FetcherSettings {
    pub source: SourceSettings,
    pub watermarks: WatermarkSettings,
    pub snapshots: SnapshotSettings,
    pub memory_cost: MemoryCost,
    pub stall_limits: StallLimits,
}
