//! The one rule for a create-only write whose answer does not say whether it landed.
//!
//! An error may follow a write that took effect. A refusal may be caused by our own write, which the HTTP client has
//! sent twice, or by another that is still on its way and may yet fail, as with S3's 409. So after anything but a plain
//! success, what is stored under the name decides.

use tokio::time::sleep;

use crate::util::{Error, ErrorKind, Result, backoff};

/// How often a name is tried that is refused although nothing is stored under it.
const MOST_ATTEMPTS: u32 = 4;

/// What is stored under a name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Found {
    Nothing,
    /// What we meant to write.
    Ours,
    Other,
}

/// True if `name` now holds what `create` writes, and false if it holds something else. After an error it is unknown.
pub(crate) async fn create_and_verify<C, F>(name: &str, create: impl Fn() -> C, find: impl Fn() -> F) -> Result<bool>
where
    C: Future<Output = Result<bool>>,
    F: Future<Output = Result<Found>>,
{
    for attempt in 1..=MOST_ATTEMPTS {
        let write_error = match create().await {
            Ok(true) => return Ok(true),
            Ok(false) => None,
            Err(error) => Some(error),
        };
        match (find().await, write_error) {
            (Ok(Found::Ours), _) => return Ok(true),
            (Ok(Found::Other), _) => return Ok(false),
            (_, Some(error)) | (Err(error), None) => return Err(error),
            (Ok(Found::Nothing), None) => sleep(backoff::usual(attempt)).await,
        }
    }
    Err(Error::new(ErrorKind::Store, format_args!("{name} is refused, since another request keeps writing it")))
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;
    use std::future::ready;

    use super::*;

    fn failure<T>() -> Result<T> {
        Err(Error::new(ErrorKind::Store, "500"))
    }

    async fn outcome(answers: Vec<Result<bool>>, findings: Vec<Result<Found>>) -> Option<bool> {
        let (answers, findings) = (RefCell::new(answers.into_iter()), RefCell::new(findings.into_iter()));
        let create = || ready(answers.borrow_mut().next().unwrap());
        create_and_verify("name", create, || ready(findings.borrow_mut().next().unwrap())).await.ok()
    }

    #[tokio::test(start_paused = true)]
    async fn what_is_stored_decides_after_anything_but_a_success() {
        assert_eq!(outcome(vec![Ok(true)], vec![]).await, Some(true));
        assert_eq!(outcome(vec![failure()], vec![Ok(Found::Ours)]).await, Some(true));
        assert_eq!(outcome(vec![Ok(false)], vec![Ok(Found::Ours)]).await, Some(true));
        assert_eq!(outcome(vec![failure()], vec![Ok(Found::Other)]).await, Some(false));
        assert_eq!(outcome(vec![Ok(false), Ok(true)], vec![Ok(Found::Nothing)]).await, Some(true));
        assert_eq!(outcome(vec![failure()], vec![Ok(Found::Nothing)]).await, None);
        assert_eq!(outcome(vec![Ok(false)], vec![failure()]).await, None);
        assert_eq!(outcome(vec![Ok(false); 4], vec![Ok(Found::Nothing); 4]).await, None);
    }
}
