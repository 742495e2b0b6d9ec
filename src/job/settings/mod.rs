//! The settings of the binary: a file, then variables, then flags.

mod file;
mod kcl_keys;
mod keys;
mod layers;
mod properties;

use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use serde::Deserialize;

pub(crate) use self::file::syntax_error;
pub(crate) use self::layers::Flags;
use super::server::parse_address;
use crate::dmux::DmuxSettings;
use crate::fetcher::{SnapshotSettings, SourceSettings, WatermarkSettings};
use crate::fleet::FleetSettings;
use crate::record::Subtask;
use crate::sinks::SinkSettings;
use crate::state::{RunIdentity, StreamIdentity, resolve_path};
use crate::util::lenient::{self, Scalar};
use crate::util::schema::Schema;
use crate::util::{Error, ErrorKind, Result, duration};

/// How a process comes by its subtasks.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Role {
    Fixed(Subtask),
    Member,
}

/// Not `Debug`, since it holds secrets.
#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Settings {
    state: Option<String>,
    #[serde(deserialize_with = "duration::deserialize")]
    pub drain_timeout: Duration,
    subtask: SubtaskSettings,
    pub fleet: FleetSettings,
    pub source: SourceSettings,
    pub watermarks: WatermarkSettings,
    pub snapshots: SnapshotSettings,
    pub dmux: DmuxSettings,
    /// Its keys are those of all sinks, so it is read apart.
    #[serde(skip)]
    pub sink: SinkSettings,
    admin: AdminSettings,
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
            sink: SinkSettings::default(),
            admin: AdminSettings::default(),
            application: None,
        }
    }
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct SubtaskSettings {
    index: Option<Scalar>,
    #[serde(deserialize_with = "lenient::some_whole")]
    parallelism: Option<u32>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct AdminSettings {
    listen: Option<Scalar>,
    token: Option<Scalar>,
}

impl Settings {
    pub fn load(file: Option<&Path>, flags: Flags) -> Result<Self> {
        let schema = Schema::of::<Self>().with_table("sink", SinkSettings::schema());
        let file = file.map(file::read).transpose()?.unwrap_or_default();
        let mut tree = layers::layered(&schema, file.table, flags)?;
        let sink = tree.remove("sink").as_ref().map(SinkSettings::read).transpose()?.unwrap_or_default();
        let mut dmux = sink.dmux_defaults();
        if let (Some(defaults), Some(serde_json::Value::Object(given))) = (dmux.as_object_mut(), tree.remove("dmux")) {
            defaults.extend(given);
        }
        tree.insert("dmux".into(), dmux);

        let mut settings = Self { sink, application: file.application, ..lenient::read_table("", &tree.into())? };
        if let Some(reason) = settings.sink.why_no_sideline().filter(|_| settings.dmux.sideline.is_some()) {
            return Err(Error::setting("dmux.sideline", format_args!("does not apply, since {reason}; remove it")));
        }
        settings.source.kinesis_endpoint = settings.application.as_ref().and_then(|kcl| kcl.kinesis_endpoint.clone());
        settings.dmux = settings.dmux.checked()?;
        settings.source.check()?;
        settings.watermarks.check()?;
        settings.snapshots.check()?;
        settings.fleet.check()?;
        settings.fleet.drain_timeout = settings.drain_timeout;

        duration::require_period("drain_timeout", settings.drain_timeout)?;
        Subtask::new(0, settings.parallelism())?;
        Ok(settings)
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

    /// The job that these settings describe. Its streams' regions and accounts are known only once they are listed.
    pub fn identity(&self) -> Result<RunIdentity> {
        let streams = self.source.check()?.into_iter().map(|stream| StreamIdentity::new(&stream.name, None));
        Ok(RunIdentity {
            streams: streams.collect(),
            destination: Some(self.sink.destination_id()?),
            is_default_state: self.state.is_none(),
        })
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
        match self.source.streams.is_empty() {
            true => Err(Error::new(ErrorKind::Settings, "source.streams: names no stream; set it, or pass --stream")),
            false => Ok(()),
        }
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
