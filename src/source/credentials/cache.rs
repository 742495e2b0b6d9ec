//! Keeps keys until they are about to expire or a service refuses them.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use aws_credential_types::Credentials;
use aws_credential_types::provider::error::CredentialsError;
use aws_credential_types::provider::{self, ProvideCredentials, SharedCredentialsProvider, future};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use crate::util::{WarningLimit, chain};

/// Keys are renewed this long before they expire.
const RENEWAL_MARGIN: Duration = Duration::from_secs(120);
/// A thousand refused readers must not become a thousand calls to STS. The gap doubles with each failure in a row.
const LOOKUP_GAP: Duration = Duration::from_secs(1);
const LONGEST_GAP: Duration = Duration::from_secs(8);
/// A request that could go out with the old keys waits no longer for new ones.
const RENEWAL_TIMEOUT: Duration = Duration::from_secs(5);
/// The codes with which STS says no.
const REFUSALS: [&str; 6] = [
    "AccessDenied",
    "InvalidClientTokenId",
    "SignatureDoesNotMatch",
    "InvalidIdentityToken",
    "ExpiredToken",
    "RegionDisabled",
];

/// Invariant: keys stay in use until a lookup gives others, even past their expiry, on which the service has the last
/// word. So a file that is caught half written, or an outage of STS, fails no request that could work.
#[derive(Clone, Debug)]
pub(crate) struct CredentialsCache {
    source: SharedCredentialsProvider,
    state: Arc<Mutex<State>>,
    lookup: Arc<tokio::sync::Mutex<()>>,
    warnings: Arc<WarningLimit>,
}

/// Why the source gave no keys.
#[derive(Clone, Debug)]
pub(crate) struct LookupFailure {
    pub message: String,
    /// The source works and says no, so waiting is unlikely to help.
    pub is_refusal: bool,
}

impl LookupFailure {
    pub fn of(error: &CredentialsError) -> Self {
        let message = chain(error);
        Self { is_refusal: REFUSALS.iter().any(|code| message.contains(code)), message }
    }
}

#[derive(Debug, Default)]
struct State {
    keys: Option<Credentials>,
    is_invalidated: bool,
    next_lookup: Option<Instant>,
    /// Of the last lookup.
    failure: Option<LookupFailure>,
    failures_in_a_row: u32,
}

impl State {
    fn lacks_keys_for(&self, margin: Duration) -> bool {
        self.keys.as_ref().is_none_or(|keys| keys.expiry().is_some_and(|expiry| expiry <= SystemTime::now() + margin))
    }

    fn wants_lookup(&self) -> bool {
        (self.is_invalidated || self.lacks_keys_for(RENEWAL_MARGIN))
            && self.next_lookup.is_none_or(|next| Instant::now() >= next)
    }

    fn best_answer(&self) -> provider::Result {
        let message = || self.failure.as_ref().map(|failure| failure.message.clone()).unwrap_or_default();
        self.keys.clone().ok_or_else(|| CredentialsError::provider_error(message()))
    }
}

impl CredentialsCache {
    pub fn new(source: SharedCredentialsProvider) -> Self {
        Self { source, state: Arc::default(), lookup: Arc::default(), warnings: Arc::default() }
    }

    /// A service has refused the keys, so they are looked up again.
    pub fn invalidate(&self) {
        self.state.lock().is_invalidated = true;
    }

    pub async fn keys(&self) -> provider::Result {
        if let Some(keys) = self.keys_at_hand() {
            return Ok(keys);
        }
        // With keys that are still good, nobody waits for another's lookup.
        let has_good_keys = !self.state.lock().lacks_keys_for(Duration::ZERO);
        let turn = if has_good_keys { self.lookup.try_lock().ok() } else { Some(self.lookup.lock().await) };
        if turn.is_some() && self.state.lock().wants_lookup() {
            return self.look_up().await;
        }
        self.state.lock().best_answer()
    }

    /// The keys, if [`keys`](Self::keys) would give them without a lookup.
    pub fn keys_at_hand(&self) -> Option<Credentials> {
        let state = self.state.lock();
        if state.wants_lookup() { None } else { state.keys.clone() }
    }

    /// Set while the keys have expired, and their source gives no new ones.
    pub fn failure_behind_expiry(&self) -> Option<LookupFailure> {
        let state = self.state.lock();
        if state.keys.is_some() && state.lacks_keys_for(Duration::ZERO) { state.failure.clone() } else { None }
    }

    async fn look_up(&self) -> provider::Result {
        let has_keys = self.state.lock().keys.is_some();
        // A slow source, such as a program that asks for a code, gets its time once the keys have expired.
        let is_urgent = self.state.lock().lacks_keys_for(Duration::ZERO);
        let found = timeout(if is_urgent { Duration::MAX } else { RENEWAL_TIMEOUT }, self.source.provide_credentials());
        let found = found.await.unwrap_or_else(|_| Err(CredentialsError::provider_timed_out(RENEWAL_TIMEOUT)));
        let mut state = self.state.lock();
        let error = match found {
            Ok(keys) => {
                let next_lookup = Some(Instant::now() + LOOKUP_GAP);
                *state = State { keys: Some(keys.clone()), next_lookup, ..State::default() };
                return Ok(keys);
            }
            Err(error) => error,
        };
        let gap = LOOKUP_GAP.saturating_mul(2u32.saturating_pow(state.failures_in_a_row)).min(LONGEST_GAP);
        state.next_lookup = Some(Instant::now() + gap);
        state.failures_in_a_row = state.failures_in_a_row.saturating_add(1);
        let failure = state.failure.insert(LookupFailure::of(&error));
        if has_keys {
            self.warnings.warn(format_args!("the AWS keys cannot be renewed, and stay in use: {}", failure.message));
        }
        state.keys.clone().ok_or(error)
    }
}

impl ProvideCredentials for CredentialsCache {
    fn provide_credentials<'a>(&'a self) -> future::ProvideCredentials<'a>
    where
        Self: 'a,
    {
        future::ProvideCredentials::new(self.keys())
    }
}

#[cfg(test)]
mod tests {
    use aws_credential_types::credential_fn::provide_credentials_fn;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn doubted_keys_are_looked_up_once_a_second_and_outlast_a_failed_lookup() {
        let file = Arc::new(Mutex::new(Some("first")));
        let source = file.clone();
        let credentials = CredentialsCache::new(SharedCredentialsProvider::new(provide_credentials_fn(move || {
            let keys = source.lock().map(|id| Credentials::new(id, "secret", None, None, "test"));
            std::future::ready(keys.ok_or_else(CredentialsError::not_loaded_no_source))
        })));
        let id = async || credentials.keys().await.unwrap().access_key_id().to_owned();
        assert_eq!(id().await, "first");

        *file.lock() = None;
        credentials.invalidate();
        tokio::time::advance(LOOKUP_GAP).await;
        assert_eq!(id().await, "first");

        *file.lock() = Some("second");
        assert_eq!(id().await, "first");
        tokio::time::advance(LOOKUP_GAP).await;
        assert_eq!(id().await, "second");

        *file.lock() = Some("third");
        tokio::time::advance(LOOKUP_GAP).await;
        assert_eq!(id().await, "second");
    }

    #[tokio::test(start_paused = true)]
    async fn expired_keys_stay_in_use_and_a_source_that_is_down_is_seldom_asked() {
        for (cause, is_refusal) in [("500", false), ("AccessDenied: no", true)] {
            let lookups = Arc::new(Mutex::new(0));
            let counter = lookups.clone();
            let credentials =
                CredentialsCache::new(SharedCredentialsProvider::new(provide_credentials_fn(move || {
                    *counter.lock() += 1;
                    let expired = Credentials::new("old", "secret", None, Some(SystemTime::UNIX_EPOCH), "test");
                    std::future::ready(if *counter.lock() == 1 {
                        Ok(expired)
                    } else {
                        Err(CredentialsError::provider_error(cause))
                    })
                })));
            for _ in 0..6000 {
                assert_eq!(credentials.keys().await.unwrap().access_key_id(), "old");
                tokio::time::advance(Duration::from_millis(10)).await;
            }
            assert!((8..14).contains(&*lookups.lock()), "{lookups:?} in a minute");
            assert_eq!(credentials.failure_behind_expiry().unwrap().is_refusal, is_refusal);
        }
    }
}
