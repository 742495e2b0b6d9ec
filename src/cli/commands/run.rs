//! `shardmux run`: a [`Job`], with signals and a progress bar.

use std::io::IsTerminal;

use super::progress::Progress;
use crate::cli::{memory, signals};
use crate::job::context::Context;
use crate::job::{Ending, Job};
use crate::util::ErrorKind;

pub(crate) async fn run(context: &Context, until_caught_up: bool) -> anyhow::Result<()> {
    let stop = signals::stop_requested()?;
    memory::watch(context.settings.source.max_buffer)?;
    let has_goal = until_caught_up || context.settings.source.until.is_some();
    let Some(job) = stop.run_until_cancelled(Job::start(context, until_caught_up, None)).await.transpose()? else {
        return signals::interrupted(has_goal);
    };
    let shares_terminal = context.sink.is_stdout() && std::io::stdout().is_terminal();
    let progress = (has_goal && !shares_terminal).then(|| Progress::show(job.fetcher()));
    let outcome = job.run_until(stop.cancelled()).await;
    if let Some(progress) = progress {
        progress.finish().await;
    }
    match outcome {
        Ok(Ending::ReachedGoal) => tracing::info!("caught up; the last snapshot is stored"),
        Ok(Ending::Stopped) => {
            tracing::info!("stopped; the last snapshot is stored");
            signals::interrupted(has_goal)?;
        }
        // As `head` expects of the command before it.
        Err(error) if error.kind() == ErrorKind::SinkClosed => tracing::warn!("{error}"),
        Err(error) => return Err(error.into()),
    }
    Ok(())
}
