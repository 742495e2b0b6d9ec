use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use tokio::sync::{mpsc, oneshot};

use super::Stats;
use super::settings::check_size;
use super::stage::{Command, Request};
use crate::util::{Error, ErrorKind, Result, Watched};

/// Controls a running stage. Dropping the last clone stops it.
///
/// ```
/// use shardmux::dmux::{Dmux, DmuxSettings, Failure, FixedBatchSource, Sink};
///
/// # #[derive(Clone)]
/// # struct Ignore;
/// # impl Sink<String> for Ignore {
/// #     async fn consume(&mut self, _: &String) -> Result<(), Failure> { Ok(()) }
/// # }
/// # tokio::runtime::Runtime::new().unwrap().block_on(async {
/// let endless = FixedBatchSource::new(1, ["tick".to_owned()]).cycle(true);
/// let stage = Dmux::new(DmuxSettings::with_size(2)).connect(endless, Ignore)?;
/// stage.resize(8).await?;
/// assert_eq!(stage.size(), 8);
/// stage.stop().await
/// # }).unwrap();
/// ```
#[derive(Clone, Debug)]
pub struct DmuxHandle {
    requests: mpsc::UnboundedSender<Request>,
    outcome: Arc<Watched<Option<Result<()>>>>,
    pub(crate) stats: Arc<Stats>,
}

impl DmuxHandle {
    /// Runs the task that `serve` makes for the handle's requests. Its outcome is the stage's.
    pub(crate) fn spawn<F>(stats: Arc<Stats>, serve: impl FnOnce(mpsc::UnboundedReceiver<Request>) -> F) -> Self
    where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        let (requests, inbox) = mpsc::unbounded_channel();
        let handle = Self { requests, outcome: Arc::default(), stats };
        let task = tokio::spawn(serve(inbox));
        let outcome = handle.outcome.clone();
        tokio::spawn(async move {
            let result = task.await.unwrap_or_else(|cause| Err(Error::panicked("the Dmux stage", cause)));
            outcome.update(|outcome| *outcome = Some(result));
        });
        handle
    }

    async fn command(&self, command: Command) -> Result<()> {
        let (applied, answer) = oneshot::channel();
        self.requests.send(Request { command, applied }).ok();
        answer.await.map_err(|_| Error::new(ErrorKind::Stopped, "the stage has stopped"))
    }

    /// Changes the number of workers. Deliveries in flight finish, and key order holds.
    pub async fn resize(&self, size: usize) -> Result<()> {
        check_size(size)?;
        self.command(Command::Resize(size)).await
    }

    /// Starts no delivery until [`resume`](Self::resume).
    pub async fn pause(&self) -> Result<()> {
        self.command(Command::Pause(true)).await
    }

    /// Ends a pause.
    pub async fn resume(&self) -> Result<()> {
        self.command(Command::Pause(false)).await
    }

    /// Finishes the deliveries in flight, closes the source, and gives the stage's outcome.
    pub async fn stop(&self) -> Result<()> {
        self.command(Command::Stop).await.ok();
        self.join().await
    }

    /// Waits until the stage has ended, and gives its first error.
    pub async fn join(&self) -> Result<()> {
        self.outcome.until(|outcome| outcome.clone()).await
    }

    /// As [`join`](Self::join), but gives none if the stage still runs after `timeout`.
    pub async fn join_timeout(&self, timeout: Duration) -> Option<Result<()>> {
        tokio::time::timeout(timeout, self.join()).await.ok()
    }

    /// The number of workers.
    pub fn size(&self) -> usize {
        self.stats.size.load(Ordering::Relaxed) as usize
    }

    /// The number of workers that are in a call of the sink.
    pub fn busy_workers(&self) -> usize {
        self.stats.busy.load(Ordering::Relaxed) as usize
    }
}
