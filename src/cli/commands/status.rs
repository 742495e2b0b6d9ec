use std::io::{IsTerminal, Write, stdout};
use std::time::Duration;

use anyhow::bail;
use tokio::time::sleep;

use crate::cli::arguments::Status;
use crate::cli::signals;
use crate::cli::status_table::render;
use crate::cli::terminal::say;
use crate::job::context::Context;
use crate::job::page;
use crate::job::server::{Token, parse_address};
use crate::job::status::JobView;

const REFRESH: Duration = Duration::from_secs(2);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

pub(crate) async fn status(context: &Context, options: &Status) -> anyhow::Result<()> {
    let address = options.web.as_deref().map(|text| parse_address("--web", text)).transpose()?;
    let view = JobView::from_outside(context).await?;
    let stop = signals::stop_requested()?;
    if let Some(address) = address {
        let server = page::serve("--web", address, view, Token(context.settings.admin_token()?)).await?;
        say(format_args!("The job's page is at http://{}/ until Ctrl-C.", server.address))?;
        stop.cancelled().await;
        return Ok(());
    }
    match stop.run_until_cancelled(show(view, options)).await {
        Some(outcome) => outcome,
        None if options.check => bail!("a signal stopped the check"),
        None => Ok(()),
    }
}

async fn show(mut view: JobView, options: &Status) -> anyhow::Result<()> {
    loop {
        let status = view.look().await?;
        let text =
            if options.json { serde_json::to_string(&status)? } else { render(&view.store, &status, options.all) };
        if !options.watch {
            say(text)?;
            return match status.problems.first() {
                Some(worst) if options.check => bail!("{}; {}", worst.cause, worst.remedy),
                _ => Ok(()),
            };
        }
        if options.json || !stdout().is_terminal() {
            // A reader that has gone ends the watch.
            if stdout().write_all(format!("{text}\n").as_bytes()).is_err() {
                return Ok(());
            }
        } else {
            let rows = usize::from(console::Term::stdout().size().0).saturating_sub(2);
            say(format_args!("{CLEAR_SCREEN}{}", text.lines().take(rows).collect::<Vec<_>>().join("\n")))?;
        }
        sleep(REFRESH).await;
    }
}
