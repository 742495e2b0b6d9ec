use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::conditional::{Found, create_and_verify};
use super::deletions::DeleteMonitor;
use super::format::Stored;
use super::names::{NUMBERED, is_ours, numbered, split_numbered};
use super::series::{ListPage, Naming, list_ends_of_series};
use crate::record::ReportedProblem;
use crate::util::{Error, ErrorKind, Result};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);

/// Named, immutable objects. Reads and listings must show every write that has returned.
///
/// Names are paths with `/` between their parts. A failed call is tried again, and may have taken effect.
#[async_trait]
pub trait Storage: Send + Sync + 'static {
    /// Stores a whole object durably. Gives false, and changes nothing, if the name is taken.
    async fn create(&self, name: &str, body: Vec<u8>) -> anyhow::Result<bool>;

    /// The object, if there is one.
    async fn read(&self, name: &str) -> anyhow::Result<Option<Vec<u8>>>;

    /// The full names of all objects at any depth under `folder`, in any order.
    async fn list(&self, folder: &str) -> anyhow::Result<Vec<String>>;

    /// Removes an object. A missing one is no error.
    async fn delete(&self, name: &str) -> anyhow::Result<()>;
}

/// What folders and S3 can do beyond [`Storage`], so that neither a long listing nor a large object is read whole.
#[async_trait]
pub(super) trait PartialReads: Send + Sync {
    /// The next names under `folder` that sort after `after`. It limits its own time.
    async fn list_after(&self, folder: &str, after: &str) -> anyhow::Result<ListPage<String>>;

    /// The first `limit` bytes of an object, if there is one.
    async fn read_start(&self, name: &str, limit: usize) -> anyhow::Result<Option<ObjectStart>>;
}

pub(super) struct ObjectStart {
    pub bytes: Vec<u8>,
    /// Of the whole object.
    pub size: usize,
}

impl ObjectStart {
    pub fn is_whole(&self) -> bool {
        self.bytes.len() >= self.size
    }
}

/// Where a job keeps its state. All subtasks of the job use the same place.
#[derive(Clone)]
pub struct StateStore {
    storage: Arc<dyn Storage>,
    location: Arc<str>,
    /// None for storage of a library user's own.
    partial_reads: Option<Arc<dyn PartialReads>>,
    deletes: Arc<DeleteMonitor>,
}

#[derive(Serialize)]
struct Versioned<'a, T> {
    format: u32,
    #[serde(flatten)]
    content: &'a T,
}

#[derive(Deserialize)]
struct Version {
    format: u32,
}

#[derive(Serialize, Deserialize)]
struct Probe {}

impl Stored for Probe {}

fn numbers_in(folder: &str, names: &[String]) -> Vec<u64> {
    let inside = names.iter().filter_map(|name| split_numbered(name)).filter(|(parent, _)| *parent == folder);
    inside.map(|(_, number)| number).collect()
}

fn encode<T: Stored + Serialize>(content: &T) -> Vec<u8> {
    let body = serde_json::to_vec_pretty(&Versioned { format: content.format(), content });
    let mut body = body.expect("state holds only text and numbers");
    body.push(b'\n');
    body
}

/// Gives one request to the storage its time.
pub(super) async fn in_time<T>(call: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    let outcome = tokio::time::timeout(REQUEST_TIMEOUT, call).await;
    outcome.unwrap_or_else(|_| Err(anyhow::anyhow!("no answer in {REQUEST_TIMEOUT:?}")))
}

impl StateStore {
    /// A store on storage of your own. `location` names it in messages.
    pub fn new(location: &str, storage: impl Storage) -> Self {
        Self { storage: Arc::new(storage), location: location.into(), partial_reads: None, deletes: Arc::default() }
    }

    pub(super) fn with_partial_reads(location: &str, storage: impl Storage + PartialReads + Clone) -> Self {
        Self { partial_reads: Some(Arc::new(storage.clone())), ..Self::new(location, storage) }
    }

    async fn request<T>(&self, verb: &str, name: &str, call: impl Future<Output = anyhow::Result<T>>) -> Result<T> {
        in_time(call).await.map_err(|cause| self.failed(verb, name, &cause))
    }

    fn failed(&self, verb: &str, name: &str, cause: &anyhow::Error) -> Error {
        let cause = crate::util::chain(cause.as_ref());
        let advice = "check that the place in `state` exists and may be read and written";
        Error::new(ErrorKind::Store, format_args!("cannot {verb} {self}/{name}: {cause}; {advice}"))
    }

    /// True if `name` now holds `content`, and false if it holds something else.
    pub(crate) async fn create<T: Stored + Serialize + Sync>(&self, name: &str, content: &T) -> Result<bool> {
        // A body can be large, so it is made again when needed and never kept.
        let find = || async {
            Ok(match self.request("read", name, self.storage.read(name)).await? {
                None => Found::Nothing,
                Some(stored) if stored == encode(content) => Found::Ours,
                Some(_) => Found::Other,
            })
        };
        create_and_verify(&format!("{self}/{name}"), || self.try_create(name, content), find).await
    }

    /// One request, and the store's own answer to it.
    async fn try_create<T: Stored + Serialize + Sync>(&self, name: &str, content: &T) -> Result<bool> {
        self.request("write", name, self.storage.create(name, encode(content))).await
    }

    /// Stores `proposal` unless `name` is taken, and gives what it holds then.
    pub(super) async fn get_or_create<T>(&self, name: &str, proposal: T) -> Result<T>
    where
        T: Stored + Serialize + DeserializeOwned + Sync,
    {
        if let Some(stored) = self.read(name).await? {
            return Ok(stored);
        }
        if self.create(name, &proposal).await? {
            return Ok(proposal);
        }
        let removed = || Error::new(ErrorKind::Store, format_args!("{self}/{name} has just been removed"));
        self.read(name).await?.ok_or_else(removed)
    }

    /// For a name that no other process writes.
    pub(super) async fn create_own<T: Stored + Serialize + Sync>(&self, name: &str, content: &T) -> Result<()> {
        if self.create(name, content).await? {
            return Ok(());
        }
        Err(Error::new(ErrorKind::Store, format_args!("{self}/{name} was written by another process")))
    }

    pub(crate) async fn read<T: Stored + DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let body = self.request("read", name, self.storage.read(name)).await?;
        body.map(|body| self.decode(name, &body)).transpose()
    }

    /// At least the first `limit` bytes of an object, if there is one.
    pub(super) async fn read_start(&self, name: &str, limit: usize) -> Result<Option<ObjectStart>> {
        if let Some(partial_reads) = &self.partial_reads {
            return self.request("read", name, partial_reads.read_start(name, limit)).await;
        }
        let body = self.request("read", name, self.storage.read(name)).await?;
        Ok(body.map(|bytes| ObjectStart { size: bytes.len(), bytes }))
    }

    pub(super) fn decode<T: Stored + DeserializeOwned>(&self, name: &str, body: &[u8]) -> Result<T> {
        let Version { format } = serde_json::from_slice(body).map_err(|cause| self.damaged(name, cause))?;
        let newer_than = |known: u32| {
            let problem = format!("{self}/{name} has format {format}, which is newer than this release's {known}");
            Error::new(ErrorKind::State, format_args!("{problem}; upgrade shardmux"))
        };
        if format > T::HIGHEST_FORMAT {
            return Err(newer_than(T::HIGHEST_FORMAT));
        }
        let content: T = serde_json::from_slice(body).map_err(|cause| self.damaged(name, cause))?;
        // A format is raised only for a field that must not be ignored. If we find none, it is one that we do not know.
        if format > content.format() { Err(newer_than(content.format())) } else { Ok(content) }
    }

    pub(crate) fn damaged(&self, name: &str, cause: impl fmt::Display) -> Error {
        let advice = "restore it from a backup, or move the state away and start again with `shardmux state import`";
        Error::new(ErrorKind::State, format_args!("{self}/{name} is unreadable ({cause}); {advice}"))
    }

    /// All names under `folder`, ascending.
    pub(crate) async fn list(&self, folder: &str) -> Result<Vec<String>> {
        self.list_ends(folder, Naming { split: |_| None, ..NUMBERED }).await
    }

    /// As [`list`](Self::list), but the middle of a long series may be left out.
    pub(super) async fn list_ends(&self, folder: &str, naming: Naming) -> Result<Vec<String>> {
        let mut names = match &self.partial_reads {
            None => self.request("list", folder, self.storage.list(folder)).await?,
            Some(partial_reads) => {
                let list_after = |after: String| async move {
                    partial_reads.list_after(folder, &after).await.map_err(|cause| self.failed("list", folder, &cause))
                };
                list_ends_of_series(naming, list_after).await?
            }
        };
        names.retain(|name| is_ours(name));
        names.sort();
        Ok(names)
    }

    /// The numbers of the objects directly in `folder`, ascending.
    pub(crate) async fn numbers(&self, folder: &str) -> Result<Vec<u64>> {
        Ok(numbers_in(folder, &self.list(folder).await?))
    }

    /// As [`numbers`](Self::numbers), but of very many only the lowest ones and the highest are sure to be there.
    pub(crate) async fn end_numbers(&self, folder: &str) -> Result<Vec<u64>> {
        Ok(numbers_in(folder, &self.list_ends(folder, NUMBERED).await?))
    }

    pub(crate) async fn delete(&self, name: &str) -> Result<()> {
        let outcome = self.request("delete", name, self.storage.delete(name)).await;
        self.deletes.note(&outcome);
        outcome
    }

    /// Set while the store refuses this process's deletes.
    pub(crate) fn delete_problem(&self) -> Option<ReportedProblem> {
        self.deletes.problem()
    }

    /// Deletes in the given order. What is left after a failure goes with the next pruning.
    pub(crate) async fn prune(&self, folder: &str, numbers: &[u64]) -> Result<()> {
        for number in numbers {
            self.delete(&numbered(folder, *number)).await?;
        }
        Ok(())
    }

    /// Proves that the store can be written, listed and read, and refuses to overwrite.
    pub(crate) async fn probe(&self) -> Result<()> {
        let name = numbered("probes", fastrand::u64(..));
        let content = Probe {};
        let is_conditional = self.create(&name, &content).await? && !self.try_create(&name, &content).await?;
        let is_visible = self.list("probes").await?.contains(&name) && self.read::<Probe>(&name).await?.is_some();
        self.delete(&name).await?;
        let problem = match (is_conditional, is_visible) {
            (true, true) => return Ok(()),
            (false, _) => "ignores If-None-Match, so it cannot fence a replaced process",
            (true, false) => "does not show what was just written",
        };
        Err(Error::new(ErrorKind::Store, format_args!("{self} {problem}; use S3 or a folder")))
    }
}

impl fmt::Display for StateStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.location.trim_end_matches('/'))
    }
}

impl fmt::Debug for StateStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("StateStore").field(&self.location).finish()
    }
}
