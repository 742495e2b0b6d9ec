//! The archive as settings name it.

use async_trait::async_trait;
use serde_json::{Value, json};
use tokio::runtime::Handle;

use super::column_types;
use super::layout::{Layout, Rules};
use super::settings::ArchiveSettings;
use super::shared::Archive;
use super::sink::ArchiveSink;
use crate::Result;
use crate::sink::files::FileStore;
use crate::sink::{AnySink, Location, SinkContext, SinkFactory, SinkProfile, SinkSettings};
use crate::sinks::encoders::encoders;
use crate::util::resolve_path;

/// A worker waits while a file is stored.
const WORKERS: usize = 32;
/// Fetched records and open files each get at least this much, whatever `source.max_buffer` is.
const LEAST_SHARE: usize = 8 << 20;

impl SinkSettings for ArchiveSettings {
    const TYPE: &'static str = "archive";
    const FLAG_FORMS: &'static [&'static str] = &["archive:FOLDER", "s3://bucket/prefix"];

    fn validate(&self) -> Result<()> {
        self.check_values()
    }

    /// It has a path that cannot be meant as a file of lines.
    fn is_implied_by(table: &Value) -> bool {
        let Some(path) = table.get("path") else { return false };
        let own_keys = ["compression", "partition", "roll_size", "roll_interval", "columns"];
        path.as_str().is_some_and(|path| path.starts_with("s3://"))
            || matches!(table["format"].as_str(), Some("raw" | "parquet"))
            || own_keys.iter().any(|key| table.get(key).is_some())
    }

    fn table_for_flag(flag: &str) -> Option<Value> {
        match flag.split_once(':')? {
            ("archive", path) => Some(json!({"path": path})),
            ("s3", _) => Some(json!({"path": flag})),
            _ => None,
        }
    }
}

impl ArchiveSettings {
    async fn file_store(&self, context: &SinkContext<'_>) -> Result<FileStore> {
        if self.path.contains("://") {
            return FileStore::at_url(&self.path, context.aws().await?);
        }
        Ok(FileStore::in_folder(&self.path))
    }

    /// Opens the archive in `files`, whatever `path` says. Files are compressed on the blocking threads of `encoders`.
    pub async fn build_on(&self, files: FileStore, encoders: Handle, context: &SinkContext<'_>) -> Result<AnySink> {
        let budget = context.source.max_buffer;
        // The rest of the budget is for what encoding takes and frees, which the allocator gives back late.
        let for_files = (budget / 2).max(LEAST_SHARE);
        let for_fetching = (budget / 8).max(LEAST_SHARE).min(budget);
        let sink = ArchiveSink::new(Archive::open(self, files, encoders, context).await?, for_files, context);
        Ok(AnySink::per_shard(sink).with_fetch_budget(for_fetching).settling_within(self.roll_interval))
    }
}

#[async_trait]
impl SinkFactory for ArchiveSettings {
    async fn build(&self, context: &SinkContext<'_>) -> Result<AnySink> {
        self.build_on(self.file_store(context).await?, encoders(), context).await
    }

    /// Tries the path and the layout, and stores no layout.
    async fn check(&self, context: &SinkContext<'_>) -> Result<String> {
        let files = self.file_store(context).await?;
        files.probe().await?;
        Layout::propose(&files, &context.store, &Rules::of(self, context)).await?;
        column_types::check(&files, &self.columns).await?;
        Ok(format!("the archive {} supports conditional writes, and its layout matches the settings", files.name))
    }

    fn location(&self) -> Result<Location> {
        if self.path.contains("://") {
            return Ok(Location::Storage(self.path.trim_end_matches('/').into()));
        }
        let folder = resolve_path(self.path.as_ref()).or_else(|_| std::path::absolute(&self.path));
        Ok(Location::Storage(folder.map_or_else(|_| self.path.clone(), |folder| folder.to_string_lossy().into())))
    }

    fn profile(&self) -> SinkProfile {
        SinkProfile {
            workers: Some(WORKERS),
            why_no_sideline: Some("an archive takes each shard in order, and refuses no record"),
            ..SinkProfile::default()
        }
    }
}
