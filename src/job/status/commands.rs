//! The commands that `status` shows. Each carries the job's own flags, so that it works wherever it is pasted.

use std::net::{Ipv4Addr, SocketAddr};

use serde_json::Value;

use crate::job::settings::{Layers, Settings};
use crate::sinks::Endpoint;

/// The flags of `sideline replay` too, beside `--sink`.
const SINK_FLAGS: [(&str, &str); 3] =
    [("--table", "sink.table"), ("--format", "sink.format"), ("--batch-size", "dmux.batch_size")];
const SOURCE_FLAGS: [(&str, &str); 4] = [
    ("--consumer", "source.consumer"),
    ("--decode", "source.decode"),
    ("--filter", "source.filter"),
    ("--until", "source.until"),
];

/// Each part is a row of flags, with a space before each.
#[derive(Clone, Debug, Default)]
pub(crate) struct Commands {
    job: String,
    sink: String,
    source: String,
    streams: String,
    admin: Option<SocketAddr>,
}

fn flag(name: &str, value: &str) -> String {
    format!(" {name} {}", shlex::try_quote(value).unwrap_or_default())
}

/// A URL that may hold a secret is left to a variable of the shell.
fn address_flag(name: &str, variable: &str, value: &str) -> String {
    let is_plain = match Endpoint::parse(name, value) {
        Ok(endpoint) => endpoint.shown_url(&endpoint.path).trim_end_matches('/') == value.trim_end_matches('/'),
        Err(_) => !value.contains("://") || !value.contains(['@', '?']),
    };
    if is_plain { flag(name, value) } else { format!(" {name} \"${{{variable}:?}}\"") }
}

fn given_flags(layers: &Layers, names: &[(&str, &str)]) -> String {
    let mut row = String::new();
    for (key, value) in &layers.flags {
        let Some((name, _)) = names.iter().find(|(_, known)| known == key) else { continue };
        let values = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        row.extend(values.iter().filter_map(Value::as_str).map(|text| flag(name, text)));
    }
    row
}

impl Commands {
    pub fn new(layers: &Layers, settings: &Settings) -> Self {
        let file = layers.file.as_ref().and_then(|file| std::path::absolute(file).ok());
        let mut job: String = file.iter().map(|file| flag("--config", &file.to_string_lossy())).collect();
        // A relative path would name another state in another folder.
        job.extend(settings.state_address().map(|state| flag("--state", &state)));
        let sink_flag = layers.sink_flag.as_ref().filter(|_| !layers.is_for_client());
        let sink: String = sink_flag.map(|sink| address_flag("--sink", "SINK", sink)).unwrap_or_default();
        Self {
            job,
            sink: sink + &given_flags(layers, &SINK_FLAGS),
            source: given_flags(layers, &SOURCE_FLAGS),
            streams: given_flags(layers, &[("--stream", "source.streams")]),
            admin: settings.admin_address().ok().flatten().filter(|address| address.port() != 0),
        }
    }

    pub fn add_aws_flags(&mut self, region: Option<&str>, profile: Option<&str>, endpoint_url: Option<&str>) {
        self.job.extend(region.map(|region| flag("--region", region)));
        self.job.extend(profile.map(|profile| flag("--profile", profile)));
        self.job.extend(endpoint_url.map(|url| address_flag("--endpoint-url", "AWS_ENDPOINT_URL", url)));
    }

    /// For settings that name no stream, as those of `status --state` do.
    pub fn name_streams(&mut self, streams: &[String]) {
        self.streams = streams.iter().map(|stream| flag("--stream", stream)).collect();
    }

    /// For settings that lack the job's sink. Without one, a command would print the records.
    pub fn ask_for_sink(&mut self) {
        self.sink = r#" --sink "${SINK:?set it to the sink of the job, and add any --format}""#.into();
    }

    pub fn set_admin(&mut self, address: SocketAddr) {
        self.admin = Some(address);
    }

    /// `words` name a command that takes the flags of `run`.
    pub fn with_all_flags(&self, words: &str) -> String {
        format!("shardmux {words}{}{}{}{}", self.job, self.streams, self.sink, self.source)
    }

    pub fn check(&self) -> String {
        self.with_all_flags("check")
    }

    pub fn status(&self) -> String {
        format!("shardmux status --all{}", self.job)
    }

    pub fn replay(&self) -> String {
        format!("shardmux sideline replay --all{}{}", self.job, self.sink)
    }

    pub fn resume(&self) -> String {
        let Some(mut address) = self.admin else { return "curl -X POST \"http://${ADMIN_ADDRESS:?}/resume\"".into() };
        if address.ip().is_unspecified() {
            address.set_ip(Ipv4Addr::LOCALHOST.into());
        }
        format!("curl -X POST -H \"Authorization: Bearer $SHARDMUX_ADMIN__TOKEN\" 'http://{address}/resume'")
    }
}
