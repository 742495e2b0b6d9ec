//! A job's settings: a file, then variables, then flags.

mod file;
mod kcl_keys;
mod keys;
mod layers;
mod properties;
mod sink;

use std::net::SocketAddr;
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

pub(crate) use self::file::syntax_error;
pub(crate) use self::layers::Layers;
pub(crate) use self::sink::{ChosenSink, SinkTypes};
use super::cloudwatch::MetricsSettings;
use super::server::parse_address;
use crate::dmux::DmuxSettings;
use crate::fetcher::{OnDataLoss, SnapshotSettings, SourceSettings, WatermarkSettings};
use crate::fleet::FleetSettings;
use crate::job::launch::refuse_sideline;
use crate::record::Subtask;
use crate::sink::AnySink;
use crate::util::lenient::{self, Scalar};
use crate::util::schema::{Keys, json_schema_of};
use crate::util::{Error, ErrorKind, Result, duration, resolve_path};

/// How a process comes by its subtasks.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Role {
    Fixed(Subtask),
    Member,
}

/// Not `Debug`, since it holds secrets.
#[derive(Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Settings {
    /// A folder, or s3://bucket/prefix.
    state: Option<String>,
    /// How long a stop waits for the sink.
    #[serde(deserialize_with = "duration::deserialize")]
    #[schemars(with = "Scalar")]
    pub drain_timeout: Duration,
    subtask: SubtaskSettings,
    pub fleet: FleetSettings,
    pub source: SourceSettings,
    pub watermarks: WatermarkSettings,
    pub snapshots: SnapshotSettings,
    pub dmux: DmuxSettings,
    admin: AdminSettings,
    pub metrics: MetricsSettings,
    #[serde(skip)]
    pub application: Option<properties::Application>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            state: None,
            drain_timeout: Duration::from_secs(25),
            subtask: SubtaskSettings::default(),
            fleet: FleetSettings::default(),
            source: SourceSettings::default(),
            watermarks: WatermarkSettings::default(),
            snapshots: SnapshotSettings::default(),
            dmux: DmuxSettings::default(),
            admin: AdminSettings::default(),
            metrics: MetricsSettings::default(),
            application: None,
        }
    }
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
struct SubtaskSettings {
    /// A number from 0, "auto" for the Kubernetes ordinal, or "any" to join a fleet.
    index: Option<Scalar>,
    #[serde(deserialize_with = "lenient::some_whole")]
    #[schemars(with = "u32")]
    parallelism: Option<u32>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
struct AdminSettings {
    /// The address of the page, health and metrics.
    listen: Option<Scalar>,
    token: Option<Scalar>,
}

impl Settings {
    /// For editors, and the source of the list of keys.
    pub fn json_schema(sink_types: &SinkTypes) -> Value {
        let mut schema = json_schema_of::<Self>();
        schema["title"] = "shardmux settings".into();
        schema["description"] = "The file that --config names.".into();
        schema["properties"]["sink"] = sink_types.json_schema();
        schema
    }

    /// Also gives the sink, whose keys depend on its type.
    pub fn load(layers: &Layers, own_sink: Option<AnySink>) -> Result<(Self, ChosenSink)> {
        let file = layers.file.as_deref().map(|path| file::read(path, layers.is_for_client()));
        let file = file.transpose()?.unwrap_or_default();
        let mut tree = layers.merge(&Keys::of(&Self::json_schema(&layers.sink_types)), file.table)?;
        let sink = match (own_sink, tree.remove("sink")) {
            (Some(_), Some(_)) => return Err(Error::setting("sink", "is set, but the program has its own; remove it")),
            (Some(own), None) => ChosenSink::own(own),
            (None, table) => layers.sink_types.read(&table.unwrap_or_default())?,
        };
        let mut dmux = sink.dmux_defaults();
        if let Some(Value::Object(given)) = tree.remove("dmux") {
            dmux.extend(given);
        }
        tree.insert("dmux".into(), dmux.into());

        let mut settings = Self { application: file.application, ..lenient::read_table("", &tree.into())? };
        if let Some(reason) = sink.factory.profile().why_no_sideline {
            refuse_sideline(&settings.dmux, reason)?;
        }
        settings.source.kinesis_endpoint = settings.application.as_ref().and_then(|kcl| kcl.kinesis_endpoint.clone());
        settings.dmux = settings.dmux.checked()?;
        settings.source.check()?;
        settings.watermarks.check()?;
        settings.snapshots.check()?;
        settings.fleet.check()?;
        settings.metrics.check()?;
        settings.fleet.drain_timeout = settings.drain_timeout;

        duration::require_period("drain_timeout", settings.drain_timeout)?;
        Subtask::new(0, settings.parallelism())?;
        Ok((settings, sink))
    }

    pub fn state(&self) -> Result<String> {
        match self.state.as_deref() {
            Some("") => Err(Error::setting("state", "is empty; give a folder or s3://bucket/prefix")),
            Some(place) if place.starts_with("~/") => {
                Err(Error::setting("state", "~ is only known to a shell; write the full path"))
            }
            Some(place) => Ok(place.into()),
            None if std::env::var_os("KUBERNETES_SERVICE_HOST").is_some() => Err(Error::setting(
                "state",
                "is required on Kubernetes, where a pod's own disk does not last; use s3://bucket/prefix",
            )),
            // Two applications in one folder must not share their positions.
            None => Ok(match &self.application {
                Some(application) => format!("./shardmux-state-{}", application.name),
                None => "./shardmux-state".into(),
            }),
        }
    }

    /// The same for every way to write one state's place.
    pub fn state_address(&self) -> Result<String> {
        let place = self.state()?;
        if place.contains("://") {
            return Ok(place.trim_end_matches('/').into());
        }
        Ok(resolve_path(place.as_ref()).map_or(place, |folder| folder.to_string_lossy().into()))
    }

    /// For reading beside the job that the settings describe, without touching anything of it.
    pub fn leave_job_alone(&mut self) {
        // A subscription under the job's consumer would evict the job's own.
        self.source.consumer = None;
        self.source.on_data_loss = OnDataLoss::Continue;
        self.watermarks.max_lookahead = None;
        self.subtask = SubtaskSettings::default();
        self.admin = AdminSettings::default();
        self.metrics = MetricsSettings::default();
        self.dmux.sideline = None;
    }

    pub fn has_default_state(&self) -> bool {
        self.state.is_none()
    }

    pub fn parallelism(&self) -> u32 {
        self.subtask.parallelism.unwrap_or(1)
    }

    /// None if the settings do not say which subtask this is.
    pub fn given_role(&self) -> Result<Option<Role>> {
        let index = match &self.subtask.index {
            None => (self.parallelism() == 1).then_some(0),
            Some(word) if word.to_string().trim().eq_ignore_ascii_case("auto") => Some(kubernetes_ordinal()?),
            Some(word) if word.to_string().trim().eq_ignore_ascii_case("any") => return Ok(Some(Role::Member)),
            Some(number) => Some(number.whole().map_err(|problem| {
                Error::setting("subtask.index", format_args!("{problem}, nor \"auto\" or \"any\""))
            })?),
        };
        index.map(|index| Subtask::new(index, self.parallelism()).map(Role::Fixed)).transpose()
    }

    pub fn role(&self) -> Result<Role> {
        let missing = || {
            Error::setting(
                "subtask.index",
                "is required where subtask.parallelism is above 1; pass --subtask-index, with a number or \"any\"",
            )
        };
        self.given_role()?.ok_or_else(missing)
    }

    pub fn admin_address(&self) -> Result<Option<SocketAddr>> {
        let text = self.admin.listen.as_ref().map(Scalar::to_string).filter(|text| !text.eq_ignore_ascii_case("off"));
        text.map(|text| parse_address("admin.listen", &text)).transpose()
    }

    pub fn admin_token(&self) -> Result<Option<String>> {
        match self.admin.token.as_ref().map(|token| token.to_string().trim().to_owned()) {
            Some(token) if token.is_empty() => {
                Err(Error::setting("admin.token", "is empty; give a token or leave it out"))
            }
            token => Ok(token),
        }
    }

    pub fn require_streams(&self) -> Result<()> {
        if self.source.streams.is_empty() {
            return Err(Error::new(ErrorKind::Settings, "source.streams: names no stream; set it, or pass --stream"));
        }
        Ok(())
    }
}

/// The index of an Indexed Job's pod, or the number that ends the name of a StatefulSet's.
fn kubernetes_ordinal() -> Result<u32> {
    let variable = |name| std::env::var(name).ok();
    let ordinal = match (variable("JOB_COMPLETION_INDEX"), variable("HOSTNAME")) {
        (None, Some(host)) if spells_an_address(&host) => {
            let problem =
                format!("is \"auto\", but HOSTNAME {host:?} spells an address, not a pod's ordinal; give a number");
            return Err(Error::setting("subtask.index", problem));
        }
        (None, Some(host)) => first_label(&host).rsplit_once('-').map(|(_, ordinal)| ordinal.to_owned()),
        (index, _) => index,
    };
    ordinal.and_then(|ordinal| ordinal.parse().ok()).ok_or_else(|| {
        Error::setting(
            "subtask.index",
            "is \"auto\", but JOB_COMPLETION_INDEX is not set and HOSTNAME does not end in -N; give a number",
        )
    })
}

fn first_label(host: &str) -> &str {
    host.split_once('.').map_or(host, |(label, _)| label)
}

/// As in `ip-10-0-3-1`, the name that EC2 and ECS give a host.
fn spells_an_address(host: &str) -> bool {
    first_label(host).rsplit('-').take_while(|part| part.parse::<u8>().is_ok()).count() >= 4
}
