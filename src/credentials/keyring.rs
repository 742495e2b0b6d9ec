//! Keeps keys until they are about to expire or a service refuses them.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use aws_credential_types::Credentials;
use aws_credential_types::provider::{self, ProvideCredentials, SharedCredentialsProvider, future};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

/// Keys are renewed this long before they expire.
const RENEWAL_MARGIN: Duration = Duration::from_secs(120);
/// A thousand refused readers must not become a thousand calls to STS.
const LOOKUP_GAP: Duration = Duration::from_secs(1);
/// A request that could go out with the old keys waits no longer for new ones.
const RENEWAL_PATIENCE: Duration = Duration::from_secs(5);

/// Invariant: keys that have not expired stay in use until a lookup gives others. So a file that is caught half
/// written, or an outage of STS, fails no request.
#[derive(Clone, Debug)]
pub(crate) struct Keyring {
    source: SharedCredentialsProvider,
    held: Arc<Mutex<Option<Held>>>,
    lookup: Arc<tokio::sync::Mutex<()>>,
}

#[derive(Clone, Debug)]
struct Held {
    keys: Credentials,
    looked_up: Instant,
    is_doubted: bool,
}

impl Held {
    fn expires_within(&self, margin: Duration) -> bool {
        self.keys.expiry().is_some_and(|expiry| expiry <= SystemTime::now() + margin)
    }

    fn wants_renewal(&self) -> bool {
        (self.is_doubted || self.expires_within(RENEWAL_MARGIN)) && self.looked_up.elapsed() >= LOOKUP_GAP
    }
}

impl Keyring {
    pub fn new(source: SharedCredentialsProvider) -> Self {
        Self { source, held: Arc::default(), lookup: Arc::default() }
    }

    /// A service has refused the keys, so they are looked up again.
    pub fn doubt(&self) {
        if let Some(held) = &mut *self.held.lock() {
            held.is_doubted = true;
        }
    }

    pub async fn keys(&self) -> provider::Result {
        match self.unexpired() {
            Some(held) if held.wants_renewal() => Ok(self.renew().await.unwrap_or(held.keys)),
            Some(held) => Ok(held.keys),
            None => {
                let _turn = self.lookup.lock().await;
                match self.unexpired() {
                    Some(held) => Ok(held.keys),
                    None => self.look_up().await,
                }
            }
        }
    }

    /// The keys, if [`keys`](Self::keys) would give them without a lookup.
    pub fn keys_at_hand(&self) -> Option<Credentials> {
        self.unexpired().filter(|held| !held.wants_renewal()).map(|held| held.keys)
    }

    fn unexpired(&self) -> Option<Held> {
        self.held.lock().clone().filter(|held| !held.expires_within(Duration::ZERO))
    }

    /// None if the lookup fails, or another request is making it.
    async fn renew(&self) -> Option<Credentials> {
        let _turn = self.lookup.try_lock().ok()?;
        let renewed = timeout(RENEWAL_PATIENCE, self.look_up()).await;
        self.held.lock().as_mut()?.looked_up = Instant::now();
        renewed.ok()?.ok()
    }

    async fn look_up(&self) -> provider::Result {
        let keys = self.source.provide_credentials().await?;
        *self.held.lock() = Some(Held { keys: keys.clone(), looked_up: Instant::now(), is_doubted: false });
        Ok(keys)
    }
}

impl ProvideCredentials for Keyring {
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
    use aws_credential_types::provider::error::CredentialsError;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn doubted_keys_are_looked_up_once_a_second_and_outlast_a_failed_lookup() {
        let file = Arc::new(Mutex::new(Some("first")));
        let source = file.clone();
        let keyring = Keyring::new(SharedCredentialsProvider::new(provide_credentials_fn(move || {
            let keys = source.lock().map(|id| Credentials::new(id, "secret", None, None, "test"));
            std::future::ready(keys.ok_or_else(CredentialsError::not_loaded_no_source))
        })));
        let id = async || keyring.keys().await.unwrap().access_key_id().to_owned();
        assert_eq!(id().await, "first");

        *file.lock() = None;
        keyring.doubt();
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
}
