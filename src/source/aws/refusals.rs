//! What a refusal of the keys means. At first it is a mistake in the setup. Once they have worked it may be a rotation,
//! or a change that IAM is still spreading, so the keys are looked up again and tried for a while.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use parking_lot::Mutex;

use crate::record::Shard;
use crate::source::credentials::CredentialsCache;
use crate::source::error::{ReadError, ReadErrorKind};
use crate::source::publisher::{Listing, ReadFrom, Reading, RecordPublisher, ShardReader};
use crate::util::time;

const TIME_LIMIT: Duration = Duration::from_secs(30);
/// Time alone would end a process that was frozen between two refusals.
const LEAST_ATTEMPTS: u32 = 5;

/// The refusals that one caller has met since its last success.
#[derive(Debug, Default)]
struct Streak {
    since: Option<Instant>,
    count: u32,
}

impl Streak {
    /// Counts a refusal, and says whether it is worth another try.
    fn may_heal(&mut self, now: Instant) -> bool {
        self.count += 1;
        now - *self.since.get_or_insert(now) < TIME_LIMIT || self.count < LEAST_ATTEMPTS
    }
}

/// What is known of the keys for one kind of call: listing, or reading.
#[derive(Clone)]
struct CredentialsHistory {
    credentials: Option<CredentialsCache>,
    has_worked: Arc<AtomicBool>,
}

impl CredentialsHistory {
    /// Turns a refusal into a failure that is retried, or into one that ends the run.
    fn judge<T>(&self, outcome: Result<T, ReadError>, streak: &mut Streak) -> Result<T, ReadError> {
        let mut error = match outcome {
            Err(error) if matches!(error.kind, ReadErrorKind::KeysRefused | ReadErrorKind::Denied) => error,
            Err(error) => return Err(error),
            Ok(value) => {
                self.has_worked.store(true, Relaxed);
                *streak = Streak::default();
                return Ok(value);
            }
        };
        if let Some(credentials) = &self.credentials {
            credentials.invalidate();
        }
        if let Some(failure) = self.credentials.as_ref().and_then(CredentialsCache::failure_behind_expiry) {
            error = ReadError::new(error.kind, format_args!("{error}; no new keys can be had: {}", failure.message));
            // New keys will come once their source is back, however long that takes.
            if !failure.is_refusal {
                *streak = Streak::default();
                error.kind = ReadErrorKind::Unreachable;
                return Err(error);
            }
        }
        let is_mistake = error.kind == ReadErrorKind::Denied && !self.has_worked.load(Relaxed);
        let may_heal = !is_mistake && streak.may_heal(time::now());
        error.kind = if may_heal { ReadErrorKind::Unreachable } else { ReadErrorKind::Fatal };
        Err(error)
    }
}

/// A stream whose refusals are judged. No `KeysRefused` or `Denied` gets past it.
pub(super) struct RefusalJudge {
    service: Box<dyn RecordPublisher>,
    listing: CredentialsHistory,
    reading: CredentialsHistory,
    streak: Mutex<Streak>,
}

impl RefusalJudge {
    pub fn new(service: Box<dyn RecordPublisher>, credentials: Option<CredentialsCache>) -> Self {
        let history = || CredentialsHistory { credentials: credentials.clone(), has_worked: Arc::default() };
        Self { service, listing: history(), reading: history(), streak: Mutex::default() }
    }
}

#[async_trait]
impl RecordPublisher for RefusalJudge {
    fn stream(&self) -> &str {
        self.service.stream()
    }

    async fn list(&self) -> Result<Listing, ReadError> {
        let outcome = self.service.list().await;
        self.listing.judge(outcome, &mut self.streak.lock())
    }

    fn open(&self, shard: &Shard) -> Box<dyn ShardReader> {
        Box::new(JudgedReader {
            reader: self.service.open(shard),
            history: self.reading.clone(),
            streak: Streak::default(),
        })
    }
}

struct JudgedReader {
    reader: Box<dyn ShardReader>,
    history: CredentialsHistory,
    streak: Streak,
}

#[async_trait]
impl ShardReader for JudgedReader {
    async fn read(&mut self, from: &ReadFrom, limit: usize) -> Result<Reading, ReadError> {
        let outcome = self.reader.read(from, limit).await;
        self.history.judge(outcome, &mut self.streak)
    }

    fn is_pushed(&self) -> bool {
        self.reader.is_pushed()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_refusal_ends_the_run_only_if_it_lasts_or_nothing_has_worked() {
        let history = CredentialsHistory { credentials: None, has_worked: Arc::default() };
        let is_fatal = |kind, streak: &mut Streak| {
            history.judge::<()>(Err(ReadError::new(kind, "no")), streak).unwrap_err().kind == ReadErrorKind::Fatal
        };
        assert!(is_fatal(ReadErrorKind::Denied, &mut Streak::default()));
        for kind in [ReadErrorKind::Denied, ReadErrorKind::KeysRefused] {
            let mut streak = Streak::default();
            history.judge(Ok(()), &mut streak).unwrap();
            assert!((0..100).all(|_| !is_fatal(kind, &mut streak)));
            tokio::time::advance(TIME_LIMIT).await;
            assert!(is_fatal(kind, &mut streak));

            history.judge(Ok(()), &mut streak).unwrap();
            assert!(!is_fatal(kind, &mut streak));
            tokio::time::advance(10 * TIME_LIMIT).await;
            assert!(!is_fatal(kind, &mut streak), "a frozen process gets further tries");
        }
    }
}
