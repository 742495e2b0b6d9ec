use std::io::IsTerminal;

use crate::app::cli::Tail;
use crate::app::context::Context;
use crate::app::{signals, terminal};
use crate::codec::lines::write_record;
use crate::fetcher::{Fetched, Fetcher, SourceSettings, WatermarkSettings};
use crate::rules::OnDataLoss;
use crate::sinks::Output;
use crate::state::StateStore;

const WRITE_BYTES: usize = 128 << 10;

pub(super) async fn tail(context: &Context, options: &Tail) -> anyhow::Result<()> {
    let stop = signals::stop_requested()?;
    // It polls, since a subscription under the job's consumer would evict the job's own.
    let source = SourceSettings {
        streams: Vec::new(),
        consumer: None,
        on_data_loss: OnDataLoss::Continue,
        ..context.settings.source.clone()
    };
    let watermarks = WatermarkSettings { max_lookahead: None, ..context.settings.watermarks.clone() };
    let mut builder = Fetcher::builder(StateStore::memory())
        .source(source)
        .watermarks(watermarks)
        .until_caught_up(options.until_caught_up);
    builder.publishers = context.publishers(std::slice::from_ref(&options.stream)).await?;
    let printed = stop.run_until_cancelled(async { print(builder.start().await?, options).await }).await;
    printed.unwrap_or_else(|| signals::interrupted(options.until_caught_up))
}

async fn print(fetcher: Fetcher, options: &Tail) -> anyhow::Result<()> {
    let output = Output::stdout()?;
    let is_terminal = std::io::stdout().is_terminal();
    let mut left = options.limit.unwrap_or(usize::MAX);
    if is_terminal && options.from == "latest" {
        tracing::info!("waiting for new records; --from 10m shows earlier ones");
    }
    while left > 0
        && let Some(fetched) = fetcher.next().await?
    {
        let Fetched::Records(records) = fetched else { continue };
        let mut unprinted = records.iter().take(left).peekable();
        while unprinted.peek().is_some() {
            let mut lines = Vec::new();
            while let Some(record) = unprinted.next_if(|_| lines.len() < WRITE_BYTES) {
                match (options.raw, is_terminal) {
                    (false, _) => write_record(&mut lines, record.raw()),
                    (true, false) => lines.extend(record.data()),
                    (true, true) => {
                        lines.extend(terminal::printable(&String::from_utf8_lossy(record.data())).as_bytes())
                    }
                }
                lines.push(b'\n');
            }
            let writer = output.clone();
            match tokio::task::spawn_blocking(move || writer.write(&lines)).await? {
                Err(_) if output.is_closed() => return Ok(()),
                written => written?,
            }
        }
        left = left.saturating_sub(records.len());
        fetcher.acknowledge(&records);
    }
    Ok(())
}
