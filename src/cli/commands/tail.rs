use std::io::IsTerminal;

use super::progress::Progress;
use crate::cli::arguments::Tail;
use crate::cli::{signals, terminal};
use crate::fetcher::{Fetched, Fetcher, FetcherBuilder, SourceSettings};
use crate::job::context::Context;
use crate::record::Record;
use crate::sinks::Output;

/// Text for a terminal is escaped in pieces of this size, so that a large record is not copied whole.
const ESCAPED_AT_ONCE: usize = 64 << 10;

/// `context` is [without a state](Context::without_state).
pub(super) async fn fetcher_of_stream(context: &Context, stream: &str) -> anyhow::Result<FetcherBuilder> {
    let configured = context.settings.source.check()?.into_iter().find(|named| named.name == stream);
    let streams = vec![configured.and_then(|named| named.arn).unwrap_or_else(|| stream.into())];
    Ok(Fetcher::builder(context.store().await?)
        .source(SourceSettings { streams, ..context.settings.source.clone() })
        .watermarks(context.settings.watermarks.clone())
        .aws(&context.aws_for_streams().await?))
}

pub(crate) async fn tail(context: &Context, options: &Tail) -> anyhow::Result<()> {
    let stop = signals::stop_requested()?;
    let has_goal = options.until_caught_up || context.settings.source.until.is_some();
    let run = async {
        let fetcher =
            fetcher_of_stream(context, &options.stream).await?.until_caught_up(options.until_caught_up).start().await?;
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

fn write_raw(output: &Output, records: &[Record], is_terminal: bool) -> std::io::Result<()> {
    output.write_pieces(|put| {
        let mut buffer = Vec::new();
        for record in records {
            let text = is_terminal.then(|| String::from_utf8_lossy(record.data()));
            let mut rest = text.as_ref().map_or(record.data(), |text| text.as_bytes());
            while !rest.is_empty() {
                let mut piece = &rest[..rest.len().min(ESCAPED_AT_ONCE)];
                if is_terminal {
                    let whole_characters = piece.utf8_chunks().next().map_or("", |chunk| chunk.valid());
                    buffer.extend(crate::util::text::printable(whole_characters).as_bytes());
                    piece = whole_characters.as_bytes();
                } else {
                    buffer.extend(piece);
                }
                rest = &rest[piece.len()..];
                if buffer.len() >= ESCAPED_AT_ONCE {
                    put(&buffer)?;
                    buffer.clear();
                }
            }
            buffer.push(b'\n');
        }
        put(&buffer)
    })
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
        let wanted: Vec<_> = records.iter().filter(is_wanted).take(left).cloned().collect();
        left -= wanted.len();
        if !wanted.is_empty() {
            let (writer, is_raw) = (output.clone(), options.raw);
            let write = move || {
                if is_raw {
                    write_raw(&writer, &wanted, is_terminal)
                } else {
                    writer.write_records(wanted.iter().map(Record::raw), &mut Vec::new())
                }
            };
            match tokio::task::spawn_blocking(move || terminal::above_bars(is_terminal, write)).await? {
                Err(_) if output.is_closed() => return Ok(()),
                written => written?,
            }
        }
        fetcher.acknowledge(&records);
    }
    Ok(())
}
