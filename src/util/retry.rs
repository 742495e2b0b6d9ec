//! Trying a store again for a limited time.

use std::time::Duration;

use backon::Retryable;
use tokio::time::Instant;

use super::{Error, ErrorKind, Result, backoff};

/// A command that has begun to change a job tries this long, rather than leave it half done.
pub(crate) const COMMAND_TIMEOUT: Duration = Duration::from_mins(1);

/// A store that fails at the start is more likely mistyped than down.
const START_TIMEOUT: Duration = Duration::from_secs(3);

/// As [`retry_for`], for the few seconds that a start waits.
pub async fn retry_briefly<R, F: Future<Output = Result<R>>>(call: impl Fn() -> F) -> Result<R> {
    retry_for(START_TIMEOUT, call).await
}

/// Makes `call` again while the store fails, until `death_timeout` has passed since its first failure.
pub async fn retry_for<R, F: Future<Output = Result<R>>>(time_limit: Duration, call: impl Fn() -> F) -> Result<R> {
    let mut first_failure = None;
    let is_in_time = |error: &Error| {
        error.kind() == ErrorKind::Store && first_failure.get_or_insert_with(Instant::now).elapsed() < time_limit
    };
    call.retry(backoff::waits_up_to((time_limit / 4).min(backoff::LONGEST))).when(is_in_time).await
}
