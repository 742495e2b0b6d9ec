//! A value that changes, in a store whose objects never do. Each version takes the next number, and the highest counts.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::format::Stored;
use super::names::numbered;
use super::store::StateStore;
use crate::util::{Error, ErrorKind, Result};

const ATTEMPTS: usize = 50;
/// A listing that runs beside a write and a pruning still finds one of two.
const KEPT: u64 = 2;

impl StateStore {
    pub(super) async fn read_highest<T: Stored + DeserializeOwned>(&self, folder: &str) -> Result<Option<(u64, T)>> {
        for _ in 0..ATTEMPTS {
            let Some(number) = self.end_numbers(folder).await?.pop() else { return Ok(None) };
            if let Some(value) = self.read(&numbered(folder, number)).await? {
                return Ok(Some((number, value)));
            }
        }
        Err(self.keeps_changing(folder))
    }

    /// Stores what `change` makes of the value, and gives that. `change` must leave its own result as it is, since a write
    /// counts only once it has been read back as the highest.
    pub(super) async fn update_highest<T>(&self, folder: &str, change: impl Fn(Option<&T>) -> Result<T>) -> Result<T>
    where
        T: Stored + Serialize + DeserializeOwned + PartialEq + Sync,
    {
        for _ in 0..ATTEMPTS {
            let stored = self.read_highest::<T>(folder).await?;
            let wanted = change(stored.as_ref().map(|(_, value)| value))?;
            let next = match stored {
                Some((_, value)) if value == wanted => return Ok(wanted),
                Some((number, _)) => number + 1,
                None => 0,
            };
            if self.create(&numbered(folder, next), &wanted).await?
                && let Some(old) = next.checked_sub(KEPT)
            {
                self.delete(&numbered(folder, old)).await.ok();
            }
        }
        Err(self.keeps_changing(folder))
    }

    fn keeps_changing(&self, folder: &str) -> Error {
        Error::new(ErrorKind::Store, format_args!("another process keeps changing {self}/{folder}"))
    }
}
