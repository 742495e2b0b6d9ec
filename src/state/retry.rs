//! Trying a store again for a limited time.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::util::{ErrorKind, Result, backoff};

/// A command that has begun to change a job tries this long, rather than leave it half done.
pub(super) const COMMAND_TIMEOUT: Duration = Duration::from_mins(1);

/// Makes `call` again while the store fails, until `death_timeout` has passed since its first failure.
pub(crate) async fn retry_for<R, F: Future<Output = Result<R>>>(
    death_timeout: Duration,
    call: impl Fn() -> F,
) -> Result<R> {
    let mut first_failure = None;
    let mut failures = 0;
    loop {
        match call().await {
            Err(error) if error.kind() == ErrorKind::Store => {
                if first_failure.get_or_insert_with(Instant::now).elapsed() >= death_timeout {
                    return Err(error);
                }
                failures += 1;
                sleep(backoff::delay(backoff::FIRST, (death_timeout / 4).min(backoff::LONGEST), failures)).await;
            }
            outcome => return outcome,
        }
    }
}
