use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::util::lenient::{self, Scalar, choice};
use crate::util::{Error, Result, duration};

const MOST_WORKERS: usize = 65_536;
const LARGEST_BATCH: usize = 100_000;
const LOWEST_RATE: f64 = 0.001;

choice! {
    /// The built-in distributors.
    pub enum DistributorType {
        /// See [`KeyOrdered`](super::KeyOrdered).
        #[default]
        KeyOrdered = "KeyOrdered",
        /// See [`Hash`](struct@super::Hash).
        Hash = "Hash",
        /// See [`RoundRobin`](super::RoundRobin).
        RoundRobin = "RoundRobin",
    }
}

/// The `dmux` settings. It deserializes from the `dmux` object of a go-dmux `conf.json`, where 0 means the default.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct DmuxSettings {
    /// The number of workers.
    #[serde(deserialize_with = "lenient::whole")]
    #[schemars(with = "u64")]
    pub size: usize,
    /// How items are dealt to the workers.
    pub distributor_type: DistributorType,
    /// Batches that are taken from the source ahead of need.
    #[serde(deserialize_with = "lenient::whole")]
    #[schemars(with = "u64")]
    pub source_queue_size: usize,
    /// No more batches enter while this many items per worker are ready to go.
    #[serde(deserialize_with = "lenient::whole")]
    #[schemars(with = "u64")]
    pub sink_queue_size: usize,
    /// The most items in one call of the sink.
    #[serde(deserialize_with = "lenient::whole")]
    #[schemars(with = "u64")]
    pub batch_size: usize,
    /// The most items of one key in one call, in their order. 0 sets no limit.
    #[serde(deserialize_with = "lenient::whole")]
    #[schemars(with = "u64")]
    pub batch_per_key: usize,
    /// The most records a second that the sink is given, retries included.
    #[serde(deserialize_with = "lenient::rate_or_off")]
    #[schemars(with = "serde_json::Value")]
    pub rate_limit: Option<f64>,
    /// How long an item waits for its batch to fill.
    #[serde(deserialize_with = "duration::deserialize")]
    #[schemars(with = "Scalar")]
    pub batch_linger: Duration,
    /// The HTTP sink's batch encoding, 1 or 2.
    #[serde(deserialize_with = "lenient::whole")]
    #[schemars(with = "u64")]
    pub version: u8,
    /// When to park an item.
    pub sideline: Option<SidelineSettings>,
}

impl Default for DmuxSettings {
    fn default() -> Self {
        Self {
            size: 1,
            distributor_type: DistributorType::default(),
            source_queue_size: 1,
            sink_queue_size: 100,
            batch_size: 1,
            batch_per_key: 1,
            rate_limit: None,
            batch_linger: Duration::from_millis(10),
            version: 1,
            sideline: None,
        }
    }
}

impl DmuxSettings {
    /// The defaults, with this many workers.
    pub fn with_size(size: usize) -> Self {
        Self { size, ..Self::default() }
    }

    /// `batch_size`, shrunk to fit the rate limit.
    pub(super) fn largest_batch(&self) -> usize {
        self.batch_size.min(self.largest_call())
    }

    /// The most records in one call that the rate limit allows.
    pub(crate) fn largest_call(&self) -> usize {
        self.rate_limit.map_or(usize::MAX, super::rate::largest_call)
    }

    /// The most items of one key in a batch.
    pub(super) fn largest_run(&self) -> usize {
        if self.batch_per_key == 0 { usize::MAX } else { self.batch_per_key }
    }

    pub(crate) fn checked(mut self) -> Result<Self> {
        check_size(self.size)?;
        if self.batch_size > LARGEST_BATCH {
            return Err(Error::setting("dmux.batch_size", format_args!("must be at most {LARGEST_BATCH}")));
        }
        if self.rate_limit.is_some_and(|rate| !(LOWEST_RATE..=f64::MAX).contains(&rate)) {
            return Err(Error::setting(
                "dmux.rate_limit",
                format_args!("must be at least {LOWEST_RATE} records a second, or \"off\""),
            ));
        }
        if self.version > 2 {
            return Err(Error::setting("dmux.version", "must be 1 or 2"));
        }
        if self.sink_queue_size == 0 {
            self.sink_queue_size = Self::default().sink_queue_size;
        }
        self.batch_size = self.batch_size.max(1);
        self.version = self.version.max(1);
        self.source_queue_size = self.source_queue_size.clamp(1, u32::MAX as usize);
        Ok(self)
    }
}

pub(super) fn check_size(size: usize) -> Result<()> {
    if !(1..=MOST_WORKERS).contains(&size) {
        return Err(Error::setting("dmux.size", format_args!("must be from 1 to {MOST_WORKERS}")));
    }
    Ok(())
}

/// The `dmux.sideline` settings.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct SidelineSettings {
    /// An item that fails more often than this is parked; 0 sets no limit.
    #[serde(deserialize_with = "lenient::whole")]
    #[schemars(with = "u64")]
    pub retries: u32,
    /// The HTTP statuses that park a record at once.
    #[serde(rename = "sideline_response_codes", alias = "sidelineResponseCodes")]
    #[serde(deserialize_with = "lenient::status_codes")]
    #[schemars(with = "Vec<u16>")]
    pub response_codes: Vec<u16>,
    /// With this many keys parked, failing items are tried again instead.
    #[serde(deserialize_with = "lenient::whole")]
    #[schemars(with = "u64")]
    pub max_keys: usize,
    /// Stored with each entry.
    #[serde(alias = "consumerGroupName")]
    pub consumer_group_name: Option<String>,
    /// Stored with each entry.
    #[serde(alias = "clusterName")]
    pub cluster_name: Option<String>,
    /// Stored with each entry, as `type`.
    #[serde(rename = "type")]
    pub connection_type: Option<String>,
    /// Any JSON, stored with each entry.
    #[serde(rename = "sideline_meta", alias = "sidelineMeta")]
    pub(crate) meta: serde_json::Value,
}

impl Default for SidelineSettings {
    fn default() -> Self {
        Self {
            retries: 0,
            response_codes: Vec::new(),
            max_keys: 1000,
            consumer_group_name: None,
            cluster_name: None,
            connection_type: None,
            meta: serde_json::Value::Null,
        }
    }
}
