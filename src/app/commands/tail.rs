use std::io::IsTerminal;

use super::progress::Progress;
use crate::app::cli::Tail;
use crate::app::context::Context;
use crate::app::{signals, terminal};
use crate::codec::lines::write_record;
use crate::fetcher::{Fetched, Fetcher, SourceSettings, WatermarkSettings};
use crate::model::Record;
use crate::rules::OnDataLoss;
use crate::sinks::Output;
use crate::state::StateStore;

const WRITE_BYTES: usize = 128 << 10;

pub(super) async fn tail(context: &Context, options: &Tail) -> anyhow::Result<()> {
    let stop = signals::stop_requested()?;
    let configured = context.settings.source.check()?.into_iter().find(|stream| stream.name == options.stream);
    // It polls, since a subscription under the job's consumer would evict the job's own.
    let source = SourceSettings {
        streams: vec![configured.and_then(|stream| stream.arn).unwrap_or_else(|| options.stream.clone())],
        consumer: None,
        on_data_loss: OnDataLoss::Continue,
        ..context.settings.source.clone()
    };
    let has_goal = options.until_caught_up || source.until.is_some();
    let watermarks = WatermarkSettings { max_lookahead: None, ..context.settings.watermarks.clone() };
    let builder = Fetcher::builder(StateStore::memory())
        .source(source)
        .watermarks(watermarks)
        .until_caught_up(options.until_caught_up);
    let run = async {
        let fetcher = builder.aws(&context.aws_for_streams().await?).start().await?;
        // A search for a few records prints seldom, so its bar can share the terminal with them.
        let is_search = !options.keys.is_empty() || !context.settings.source.filter.is_empty();
        let progress =
            (has_goal && (is_search || !std::io::stdout().is_terminal())).then(|| Progress::show(fetcher.handle()));
        let printed = print(fetcher, options).await;
        if let Some(progress) = progress {
            progress.finish().await;
        }
        printed
    };
    stop.run_until_cancelled(run).await.unwrap_or_else(|| signals::interrupted(has_goal))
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
        let is_wanted = |record: &&Record| {
            options.keys.is_empty() || options.keys.iter().any(|key| Some(key.as_str()) == record.key())
        };
        let wanted: Vec<_> = records.iter().filter(is_wanted).take(left).collect();
        let mut unprinted = wanted.iter().peekable();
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
            match tokio::task::spawn_blocking(move || terminal::above_bars(is_terminal, || writer.write(&lines)))
                .await?
            {
                Err(_) if output.is_closed() => return Ok(()),
                written => written?,
            }
        }
        left -= wanted.len();
        fetcher.acknowledge(&records);
    }
    Ok(())
}
