//! What all shards of one archive share in a process.

use super::batch::Added;
use super::layout::{Layout, Rules};
use super::moved::FormerRules;
use super::template::Template;
use super::{ArchiveSettings, column_types};
use crate::sink::files::FileStore;
use crate::sink::{Counter, Metrics, SinkContext};
use crate::util::{WarningLimit, retry_briefly};
use crate::{Error, Result, StateStore};
use std::sync::Arc;
use std::sync::atomic::AtomicI64;
use std::time::Duration;
use tokio::runtime::Handle;
use tokio::sync::{OnceCell, Semaphore};

const MOST_KNOWN_HEADS: usize = 16_384;

pub(super) struct ArchiveCounts {
    pub files: Counter,
    pub bytes: Counter,
    null_values: Counter,
    late_records: Counter,
}

impl ArchiveCounts {
    fn new(metrics: &Metrics) -> Self {
        Self {
            files: metrics.counter("archive_files", "Files stored in the archive."),
            bytes: metrics.counter("archive_bytes", "Bytes stored in the archive."),
            null_values: metrics.counter("archive_null_values", "Values of sink.columns that are null."),
            late_records: metrics.counter("archive_late_records", "Records for a partition that was complete."),
        }
    }
}

/// What all shards of the process share.
pub(super) struct Archive {
    pub settings: ArchiveSettings,
    pub file_store: FileStore,
    pub layout: Layout,
    /// Only under a layout of format 2.
    pub former_rules: Option<FormerRules>,
    pub template: Template,
    pub encoders: Handle,
    pub room_for_heads: Arc<Semaphore>,
    pub counts: ArchiveCounts,
    /// The partitions that end by this time are complete.
    pub complete_until: AtomicI64,
    /// Those that begin earlier lack records that went to another sink, and get no marker.
    pub marked_from: AtomicI64,
    pub store: StateStore,
    /// Set once the archive knows the types of this process's columns.
    has_column_types: OnceCell<()>,
    pub drain_timeout: Duration,
    pub store_warnings: WarningLimit,
    null_warnings: WarningLimit,
    late_warnings: WarningLimit,
}

impl Archive {
    pub fn count(&self, &Added { null_values, late_records }: &Added) {
        if null_values > 0 {
            let total = self.counts.null_values.add(null_values);
            self.null_warnings
                .warn(format_args!("values that are missing or do not fit sink.columns are null: {total} so far"));
        }
        if late_records > 0 {
            self.counts.late_records.add(late_records);
            self.late_warnings
                .warn(format_args!("{late_records} late records go into partitions that are marked complete"));
        }
    }

    pub async fn record_column_types(&self) -> Result<()> {
        self.has_column_types
            .get_or_try_init(|| column_types::record(&self.file_store, &self.settings.columns))
            .await?;
        Ok(())
    }

    /// Agrees on the layout with what the archive holds.
    pub async fn open(
        settings: &ArchiveSettings,
        file_store: FileStore,
        encoders: Handle,
        job: &SinkContext<'_>,
    ) -> Result<Self> {
        retry_briefly(|| column_types::check(&file_store, &settings.columns)).await?;
        let layout = Layout::agree(&file_store, &job.store, Rules::of(settings, job)).await?;
        let template = Template::new(settings, job).map_err(|cause| Error::setting("sink.columns", cause))?;
        let mut settings = settings.clone();
        settings.partition.letters = layout.letters;
        let mut former_rules = None;
        if layout.is_of_format_2() {
            former_rules = FormerRules::new(&settings.partition, job.watermarks.check()?);
        }
        Ok(Self {
            settings,
            file_store,
            layout,
            former_rules,
            template,
            encoders,
            room_for_heads: Arc::new(Semaphore::new(MOST_KNOWN_HEADS)),
            counts: ArchiveCounts::new(&job.metrics),
            complete_until: AtomicI64::new(i64::MIN),
            marked_from: AtomicI64::new(i64::MAX),
            store: job.store.clone(),
            has_column_types: OnceCell::new(),
            drain_timeout: job.drain_timeout,
            store_warnings: WarningLimit::default(),
            null_warnings: WarningLimit::default(),
            late_warnings: WarningLimit::default(),
        })
    }
}
