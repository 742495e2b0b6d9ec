//! How a sink is built from the `sink` table of a job's settings.

use std::sync::Arc;

use async_trait::async_trait;
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::any::AnySink;
use super::context::SinkContext;
use super::sideline::SinkSideline;
use crate::util::Result;
use crate::util::lenient::read_table;

/// The keys of one `sink.type`. [`SinkType::of`] makes it known to a job.
///
/// Its fields are the keys of the `sink` table, but for `type`. A key that it does not have is refused.
pub trait SinkSettings: SinkFactory + DeserializeOwned + JsonSchema {
    /// The value of `sink.type`.
    const TYPE: &'static str;
    /// What `--sink` takes for this type, such as `csv:PATH`, for the message about a wrong one.
    const FLAG_FORMS: &'static [&'static str] = &[];

    /// Refuses wrong values, before anything is opened.
    fn validate(&self) -> Result<()> {
        Ok(())
    }

    /// Whether a `sink` table without a `type` means this sink.
    fn is_implied_by(_table: &Value) -> bool {
        false
    }

    /// The `sink` table that this value of `--sink` stands for, if it is one of [`FLAG_FORMS`](Self::FLAG_FORMS).
    fn table_for_flag(_flag: &str) -> Option<Value> {
        None
    }
}

/// Builds a sink for a job.
#[async_trait]
pub trait SinkFactory: Send + Sync + 'static {
    /// Opens the sink. No shard has been claimed yet.
    async fn build(&self, context: &SinkContext<'_>) -> Result<AnySink>;

    /// The sink for `sideline replay`, which must be [keyed](AnySink::keyed). By default it is that of `build`.
    ///
    /// A shard sink gives a keyed one here, or else says in its profile [why it has no sideline](SinkProfile::why_no_sideline).
    async fn build_for_replay(&self, context: &SinkContext<'_>) -> Result<AnySink> {
        self.build(context).await
    }

    /// For `shardmux check`: tries the destination without delivering anything, and says what holds.
    async fn check(&self, _context: &SinkContext<'_>) -> Result<String> {
        Ok("the settings are valid".into())
    }

    /// The sideline of a transactional sink that [parks](super::TransactionalOptions::can_park) records itself.
    async fn own_sideline(&self, _context: &SinkContext<'_>) -> Result<Option<Arc<dyn SinkSideline>>> {
        Ok(None)
    }

    /// Where the records go. A state records it, and refuses a run that would send them elsewhere.
    fn location(&self) -> Result<Location> {
        Ok(Location::Unnamed)
    }

    /// What the job must know before the sink is built.
    fn profile(&self) -> SinkProfile {
        SinkProfile::default()
    }
}

/// A sink that is already built needs no settings.
#[async_trait]
impl SinkFactory for AnySink {
    async fn build(&self, _context: &SinkContext<'_>) -> Result<AnySink> {
        Ok(self.clone())
    }

    fn profile(&self) -> SinkProfile {
        SinkProfile { why_no_sideline: self.why_no_sideline(), ..SinkProfile::default() }
    }
}

/// Where a sink's records go.
#[derive(Clone, PartialEq, Eq)]
pub enum Location {
    /// The sink's type says it all.
    Unnamed,
    /// An endpoint, file or command, which may change as a service moves. It counts only in the default state folder.
    Address {
        /// The part that holds no secret. Messages show it.
        shown: String,
        /// All of it. Only its digest is stored.
        whole: String,
    },
    /// The path or table of a sink that must have every record of its job. It always counts, and must hold no secret.
    Storage(String),
}

impl Location {
    /// An address that holds no secret.
    pub fn address(address: impl Into<String>) -> Self {
        let shown = address.into();
        Self::Address { whole: shown.clone(), shown }
    }
}

/// What a job must know of a sink before it is built.
#[derive(Clone, Copy, Debug, Default)]
pub struct SinkProfile {
    /// The default of `dmux.size`, where that is not 1.
    pub workers: Option<usize>,
    /// The default of `dmux.batch_size`, where that is not 1. Any number of a batch's records may then have one key.
    pub batch_size: Option<usize>,
    /// The size of a replay's batches, where the job's `dmux.batch_size` should not apply.
    pub replay_batch_size: Option<usize>,
    /// Whether each worker needs a file handle, so that their number must fit the process's limit.
    pub holds_connections: bool,
    /// Why the sink can have no sideline and take no replay, if it cannot. It follows the word "since" in messages.
    pub why_no_sideline: Option<&'static str>,
}

/// One value of `sink.type`, with all that a job needs to read its settings.
#[derive(Clone, Copy, Debug)]
pub struct SinkType {
    pub(crate) name: &'static str,
    pub(crate) flag_forms: &'static [&'static str],
    pub(crate) schema: fn() -> Value,
    pub(crate) is_implied_by: fn(&Value) -> bool,
    pub(crate) table_for_flag: fn(&str) -> Option<Value>,
    pub(crate) read: fn(&Value) -> Result<Box<dyn SinkFactory>>,
}

impl SinkType {
    /// The type whose settings are `S`.
    pub const fn of<S: SinkSettings>() -> Self {
        Self {
            name: S::TYPE,
            flag_forms: S::FLAG_FORMS,
            schema: crate::util::schema::json_schema_of::<S>,
            is_implied_by: S::is_implied_by,
            table_for_flag: S::table_for_flag,
            read: read::<S>,
        }
    }
}

fn read<S: SinkSettings>(table: &Value) -> Result<Box<dyn SinkFactory>> {
    let settings: S = read_table("sink.", table)?;
    settings.validate()?;
    Ok(Box::new(settings))
}
