//! Bounds the memory of replies. Each slow client keeps its reply alive, so clients share the large ones.

use std::time::Duration;

use bytes::Bytes;
use tokio::sync::Mutex;
use tokio::time::Instant;

/// Smaller replies are always made afresh.
const LARGE: usize = 32 << 10;
/// With the timeout of a request, this bounds how many large replies exist at once.
const SHARED_FOR: Duration = Duration::from_secs(2);

/// The last reply of one route, if it was large.
#[derive(Default)]
pub(crate) struct RecentReply(Mutex<Option<(Instant, Bytes)>>);

impl RecentReply {
    /// Only one reply is made at a time.
    pub async fn or_make<E>(&self, make: impl Future<Output = Result<String, E>>) -> Result<Bytes, E> {
        let mut recent = self.0.lock().await;
        recent.take_if(|(made, _)| made.elapsed() >= SHARED_FOR);
        if let Some((_, reply)) = &*recent {
            return Ok(reply.clone());
        }
        let reply = Bytes::from(make.await?);
        *recent = (reply.len() >= LARGE).then(|| (Instant::now(), reply.clone()));
        Ok(reply)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn clients_share_a_large_reply_for_a_while_and_never_a_small_one() {
        let recent = RecentReply::default();
        let ask = async |text: &str, size| recent.or_make(async { Ok::<_, ()>(text.repeat(size)) }).await.unwrap();
        assert_ne!(ask("a", 10).await, ask("b", 10).await);
        let large = ask("c", LARGE).await;
        assert_eq!(large.as_ptr(), ask("d", LARGE).await.as_ptr());
        tokio::time::advance(SHARED_FOR).await;
        assert_eq!(ask("e", 1).await, "e");
    }
}
