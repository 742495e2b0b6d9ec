use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::conditional::{Found, create_and_verify};
use super::format::Stored;
use super::names::{is_ours, numbered, split_numbered};
use crate::model::{Error, ErrorKind, Result};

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

/// Where a job keeps its state. All subtasks of the job use the same place.
#[derive(Clone)]
pub struct StateStore {
    storage: Arc<dyn Storage>,
    location: Arc<str>,
    /// The storage limits the wait for each page of a listing itself, so a long listing may take as long as it needs.
    pub(super) lists_by_page: bool,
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
        Self { storage: Arc::new(storage), location: location.into(), lists_by_page: false }
    }

    async fn request<T>(&self, verb: &str, name: &str, call: impl Future<Output = anyhow::Result<T>>) -> Result<T> {
        in_time(call).await.map_err(|cause| self.failed(verb, name, &cause))
    }

    fn failed(&self, verb: &str, name: &str, cause: &anyhow::Error) -> Error {
        let cause = crate::model::chain(cause.as_ref());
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
        let Some(body) = self.request("read", name, self.storage.read(name)).await? else { return Ok(None) };
        let Version { format } = serde_json::from_slice(&body).map_err(|cause| self.damaged(name, cause))?;
        let newer_than = |known: u32| {
            let problem = format!("{self}/{name} has format {format}, which is newer than this release's {known}");
            Error::new(ErrorKind::State, format_args!("{problem}; upgrade shardmux"))
        };
        if format > T::HIGHEST_FORMAT {
            return Err(newer_than(T::HIGHEST_FORMAT));
        }
        let content: T = serde_json::from_slice(&body).map_err(|cause| self.damaged(name, cause))?;
        // A format is raised only for a field that must not be ignored. If we find none, it is one that we do not know.
        if format > content.format() { Err(newer_than(content.format())) } else { Ok(Some(content)) }
    }

    pub(crate) fn damaged(&self, name: &str, cause: impl fmt::Display) -> Error {
        let advice = "restore it from a backup, or move the state away and start again with `shardmux state import`";
        Error::new(ErrorKind::State, format_args!("{self}/{name} is unreadable ({cause}); {advice}"))
    }

    pub(crate) async fn list(&self, folder: &str) -> Result<Vec<String>> {
        let listing = self.storage.list(folder);
        let listed = if self.lists_by_page { listing.await } else { in_time(listing).await };
        let mut names = listed.map_err(|cause| self.failed("list", folder, &cause))?;
        names.retain(|name| is_ours(name));
        names.sort();
        Ok(names)
    }

    /// The numbers of the objects directly in `folder`, ascending.
    pub(crate) async fn numbers(&self, folder: &str) -> Result<Vec<u64>> {
        let names = self.list(folder).await?;
        let inside = names.iter().filter_map(|name| split_numbered(name)).filter(|(parent, _)| *parent == folder);
        Ok(inside.map(|(_, number)| number).collect())
    }

    pub(crate) async fn delete(&self, name: &str) -> Result<()> {
        self.request("delete", name, self.storage.delete(name)).await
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
