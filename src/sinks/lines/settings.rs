//! The two sinks of lines, as settings name them.

use std::path::{Path, PathBuf};

use async_trait::async_trait;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use super::output::Output;
use super::sink::{LineSink, ReplayedLines};
use crate::sink::{AnySink, Location, SinkContext, SinkFactory, SinkProfile, SinkSettings};
use crate::{Error, ErrorKind, Result};

/// A replay syncs after each call, so it takes many lines at once whatever `dmux.batch_size` is.
const REPLAYED_AT_ONCE: usize = 1000;

fn profile() -> SinkProfile {
    SinkProfile { replay_batch_size: Some(REPLAYED_AT_ONCE), ..SinkProfile::default() }
}

#[derive(Deserialize, JsonSchema)]
pub(crate) struct StdoutSettings {}

impl SinkSettings for StdoutSettings {
    const TYPE: &'static str = "stdout";
    const FLAG_FORMS: &'static [&'static str] = &["stdout"];

    fn table_for_flag(flag: &str) -> Option<Value> {
        (flag == Self::TYPE).then(|| json!({}))
    }
}

#[async_trait]
impl SinkFactory for StdoutSettings {
    async fn build(&self, _context: &SinkContext<'_>) -> Result<AnySink> {
        Ok(AnySink::per_shard(LineSink::new(Output::stdout()?)))
    }

    async fn build_for_replay(&self, context: &SinkContext<'_>) -> Result<AnySink> {
        Ok(AnySink::keyed(ReplayedLines::new(Output::stdout()?, context.drain_timeout)))
    }

    async fn check(&self, _context: &SinkContext<'_>) -> Result<String> {
        Ok(Self::TYPE.into())
    }

    fn profile(&self) -> SinkProfile {
        profile()
    }
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
pub(crate) struct FileSettings {
    /// The file that lines are appended to.
    path: PathBuf,
}

impl SinkSettings for FileSettings {
    const TYPE: &'static str = "file";
    const FLAG_FORMS: &'static [&'static str] = &["file:PATH"];

    fn validate(&self) -> Result<()> {
        if self.path.as_os_str().is_empty() {
            return Err(Error::setting("sink.path", "is needed for a file sink"));
        }
        Ok(())
    }

    fn is_implied_by(table: &Value) -> bool {
        table.get("path").is_some()
    }

    fn table_for_flag(flag: &str) -> Option<Value> {
        let path = flag.strip_prefix("file:")?;
        Some(json!({"path": path.strip_prefix("//").unwrap_or(path)}))
    }
}

#[async_trait]
impl SinkFactory for FileSettings {
    async fn build(&self, _context: &SinkContext<'_>) -> Result<AnySink> {
        Ok(AnySink::per_shard(LineSink::new(Output::append_to(&self.path).await?)))
    }

    async fn build_for_replay(&self, context: &SinkContext<'_>) -> Result<AnySink> {
        Ok(AnySink::keyed(ReplayedLines::new(Output::append_to(&self.path).await?, context.drain_timeout)))
    }

    async fn check(&self, _context: &SinkContext<'_>) -> Result<String> {
        let path = &self.path;
        try_append(path).map_err(|cause| {
            Error::new(ErrorKind::Sink, format_args!("sink.path: cannot append to {path:?}: {}", cause.kind()))
        })?;
        Ok(format!("{path:?} can be written"))
    }

    /// Links are not followed, since `/dev/stdout` leads somewhere else in each run.
    fn location(&self) -> Result<Location> {
        let path = std::path::absolute(&self.path).unwrap_or_else(|_| self.path.clone());
        Ok(Location::address(path.to_string_lossy()))
    }

    fn profile(&self) -> SinkProfile {
        profile()
    }
}

/// It creates no file at `path`, and opens no pipe, since that would wait for its reader.
fn try_append(path: &Path) -> std::io::Result<()> {
    match path.metadata() {
        Ok(found) if found.is_file() || found.is_dir() => {
            std::fs::File::options().append(true).open(path)?;
        }
        Ok(_) => {}
        Err(_) => {
            let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty());
            tempfile::tempfile_in(folder.unwrap_or(".".as_ref()))?;
        }
    }
    Ok(())
}
