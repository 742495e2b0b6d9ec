//! SIGTERM and SIGINT.

use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use super::log_queue;

/// A run that had a goal was stopped before it. That is exit 5, so that no script takes it for finished.
#[derive(Debug, thiserror::Error)]
#[error("a signal stopped the run before it had reached its goal")]
pub(crate) struct Unfinished;

/// Cancelled by the first signal. The second ends the process at once.
///
/// They are awaited on a thread of their own, which nothing else in the process can hold up.
pub(crate) fn stop_requested() -> std::io::Result<CancellationToken> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
    let entered = runtime.enter();
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    drop(entered);
    let mut next_signal = async move || {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    };
    let stop = CancellationToken::new();
    let first = stop.clone();
    std::thread::spawn(move || {
        runtime.block_on(next_signal());
        first.cancel();
        runtime.block_on(next_signal());
        tracing::warn!("a second signal: exiting without a last snapshot");
        log_queue::flush_briefly();
        std::process::exit(1);
    });
    Ok(stop)
}

/// How a run ends that a signal has stopped.
pub(crate) fn interrupted(has_goal: bool) -> anyhow::Result<()> {
    if has_goal { Err(Unfinished.into()) } else { Ok(()) }
}
