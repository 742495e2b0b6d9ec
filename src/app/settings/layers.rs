//! Lays variables and flags over the file.

use std::env::VarError;

use serde_json::Value;

use crate::model::{Error, Result};

/// Only these are looked up, so an unknown variable, such as Kubernetes' `SHARDMUX_PORT`, is no error.
const KEYS: &str = "state drain_timeout subtask.index subtask.parallelism \
    source.streams source.from source.assigner source.lineage source.consumer source.role_arn source.poll_interval \
    source.max_records source.discovery_interval source.request_timeout source.max_buffer source.on_data_loss \
    source.out_of_range watermarks.interval watermarks.timestamp watermarks.out_of_orderness watermarks.max_future \
    watermarks.idle_after watermarks.max_lookahead snapshots.interval snapshots.max_age \
    dmux.size dmux.distributor_type dmux.source_queue_size dmux.sink_queue_size dmux.batch_size dmux.batch_linger \
    dmux.version dmux.sideline.retries dmux.sideline.sidelineResponseCodes dmux.sideline.max_keys \
    dmux.sideline.consumerGroupName dmux.sideline.clusterName dmux.sideline.type dmux.sideline.sidelineMeta \
    sink.type sink.path sink.endpoint sink.method sink.timeout sink.retry_interval sink.headers \
    sink.nonRetriableHttpStatusCodes sink.format sink.events_endpoint admin.listen admin.token";

#[derive(Debug, Default)]
pub(in crate::app) struct Flags(Vec<(&'static str, Value)>);

impl Flags {
    pub fn with(mut self, key: &'static str, value: &Option<String>) -> Self {
        self.0.extend(value.clone().map(|value| (key, value.into())));
        self
    }

    pub fn with_streams(mut self, streams: &[String]) -> Self {
        self.0.extend((!streams.is_empty()).then(|| ("source.streams", streams.into())));
        self
    }

    pub fn with_sink(mut self, sink: &Option<String>) -> Result<Self> {
        let Some(sink) = sink.as_deref() else { return Ok(self) };
        let (kind, place) = match sink.split_once(':') {
            None if matches!(sink, "stdout" | "null") => (sink, None),
            Some(("file", path)) => ("file", Some(("sink.path", path.strip_prefix("//").unwrap_or(path)))),
            Some(("http" | "https", _)) => ("http", Some(("sink.endpoint", sink))),
            _ => {
                return Err(Error::setting(
                    "sink.type",
                    "--sink takes stdout, null, file:PATH, or a URL that starts with http:// or https://",
                ));
            }
        };
        self.0.extend(place.into_iter().chain([("sink.type", kind)]).map(|(key, value)| (key, value.into())));
        Ok(self)
    }
}

pub(super) fn overlay(tree: &mut Value, flags: Flags) -> Result<()> {
    for key in KEYS.split_whitespace() {
        let name = format!("SHARDMUX_{}", key.replace('.', "__").to_uppercase());
        match std::env::var(&name) {
            Ok(text) if !text.is_empty() => set(tree, key, text.into())?,
            Err(VarError::NotUnicode(_)) => return Err(Error::setting(key, format_args!("{name} is not UTF-8 text"))),
            Ok(_) | Err(VarError::NotPresent) => {}
        }
    }
    flags.0.into_iter().try_for_each(|(key, value)| set(tree, key, value))
}

fn set(tree: &mut Value, key: &str, value: Value) -> Result<()> {
    let mut place = tree;
    for step in key.split('.') {
        if !place.is_object() && !place.is_null() {
            return Err(Error::setting(
                key.rsplit_once('.').map_or(key, |(table, _)| table),
                "must be a table of settings",
            ));
        }
        place = &mut place[step];
    }
    *place = value;
    Ok(())
}
