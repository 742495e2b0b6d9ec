//! Who is replaying a key, and that replay's wish to have the key's log to itself for a moment.
//!
//! Both lie beside the log, so they do not compete with the job's writes. Neither guards against loss, which the log does
//! alone. The claim prevents repeats, and the wish lets a replay of a busy key end.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep, sleep_until, timeout, timeout_at};

use super::StateStore;
use super::format::Stored;
use super::names::numbered;
use super::parked::Log;
use crate::util::{Error, ErrorKind, Result};

const RENEWAL_INTERVAL: Duration = Duration::from_secs(1);
/// A replay sends nothing once its last renewal began this long ago.
const VALIDITY: Duration = Duration::from_secs(6);
/// A claim that stands still for this long belongs to a replay that was killed.
const ABANDONED_AFTER: Duration = Duration::from_secs(8);
const LOOK_INTERVAL: Duration = Duration::from_millis(100);
/// The job leaves a replay this long for its write. A wish that a killed replay left behind costs no more than that.
const LONGEST_PAUSE: Duration = Duration::from_secs(3);
/// Claims count from 1.
const PAUSE_REQUEST: u64 = 0;

#[derive(Serialize, Deserialize)]
struct Note {
    replay: String,
}

impl Stored for Note {}

fn folder(log: &Log) -> String {
    log.folder.replacen("sideline", "replays", 1)
}

/// Waits while a replay of `log` wishes it. A wish that cannot be read is none.
pub(crate) async fn give_way(log: &Log) {
    let name = numbered(&folder(log), PAUSE_REQUEST);
    let wait = async {
        while let Ok(Some(Note { .. })) = log.store.read(&name).await {
            sleep(LOOK_INTERVAL).await;
        }
    };
    timeout(LONGEST_PAUSE, wait).await.ok();
}

/// The right to replay one key: the highest of numbered, create-only objects, which its holder keeps raising.
pub(crate) struct Claim {
    store: StateStore,
    folder: String,
    note: Note,
    first_number: u64,
    taken_at: Instant,
}

impl Claim {
    /// Waits until no other replay holds the key. `on_wait` is called if one does.
    pub async fn take(log: &Log, on_wait: impl Fn()) -> Result<Self> {
        let note = Note { replay: format!("{:016x}", fastrand::u64(..)) };
        let mut claim =
            Self { store: log.store.clone(), folder: folder(log), note, first_number: 0, taken_at: Instant::now() };
        let mut watched = None;
        let mut since = Instant::now();
        loop {
            let highest = claim.highest().await?;
            if highest != watched {
                watched.is_none().then(&on_wait);
                watched = highest;
                since = Instant::now();
            }
            if highest.is_none() || since.elapsed() >= ABANDONED_AFTER {
                claim.first_number = highest.unwrap_or(PAUSE_REQUEST) + 1;
                claim.taken_at = Instant::now();
                if claim.write(claim.first_number).await? {
                    return Ok(claim);
                }
            }
            sleep(RENEWAL_INTERVAL / 2).await;
        }
    }

    async fn highest(&self) -> Result<Option<u64>> {
        Ok(self.store.numbers(&self.folder).await?.pop().filter(|number| *number != PAUSE_REQUEST))
    }

    /// False if another replay has this number or a higher one.
    async fn write(&self, number: u64) -> Result<bool> {
        let name = numbered(&self.folder, number);
        let is_ours = self.store.create(&name, &self.note).await?;
        let numbers = self.store.numbers(&self.folder).await?;
        Ok(is_ours && numbers.last() == Some(&number))
    }

    /// Deletes the claim before the last beside the write, so that a slow store has one request less to answer in time.
    async fn renew(&self, number: u64) -> Result<bool> {
        let outdated = Vec::from_iter(Some(number - 2).filter(|outdated| *outdated != PAUSE_REQUEST));
        tokio::join!(self.write(number), self.store.prune(&self.folder, &outdated)).0
    }

    /// How long the write of the claim took, with all else that the store has to do.
    pub fn write_time(&self) -> Duration {
        self.taken_at.elapsed()
    }

    async fn is_ours(&self, number: u64) -> Result<bool> {
        let stored = self.store.read::<Note>(&numbered(&self.folder, number)).await?;
        Ok(stored.is_some_and(|stored| stored.replay == self.note.replay))
    }

    /// Renews the claim for as long as it can, and gives the error of having lost it.
    pub async fn keep(&self) -> Error {
        let mut number = self.first_number + 1;
        let mut valid_until = self.taken_at + VALIDITY;
        let mut began = self.taken_at;
        loop {
            sleep_until(began + RENEWAL_INTERVAL).await;
            began = Instant::now();
            match timeout_at(valid_until, self.renew(number)).await {
                Ok(Ok(true)) => {
                    number += 1;
                    valid_until = began + VALIDITY;
                }
                Ok(Err(_)) if began + RENEWAL_INTERVAL < valid_until => {}
                Ok(Err(error)) => return error,
                Ok(Ok(false)) => return Error::new(ErrorKind::Store, "another replay has taken the key over"),
                Err(_) => {
                    return Error::new(
                        ErrorKind::Store,
                        format_args!("{} did not renew its claim in time", self.store),
                    );
                }
            }
        }
    }

    /// Asks the job to hold its writes to the log back.
    pub async fn request_pause(&self) -> Result<()> {
        self.store.create(&numbered(&self.folder, PAUSE_REQUEST), &self.note).await.map(drop)
    }

    pub async fn end_pause(&self) -> Result<()> {
        self.store.delete(&numbered(&self.folder, PAUSE_REQUEST)).await
    }

    pub async fn release(self) -> Result<()> {
        let numbers = self.store.numbers(&self.folder).await?;
        match numbers.last() {
            Some(highest) if self.is_ours(*highest).await? => self.store.prune(&self.folder, &numbers).await,
            _ => Ok(()),
        }
    }
}
