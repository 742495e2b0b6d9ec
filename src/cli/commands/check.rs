use std::time::Duration;

use tokio::time::timeout;

use crate::cli::tables::table;
use crate::cli::terminal::say;
use crate::fetcher::{ShardAssigner, fit_start_to_retention};
use crate::job::context::Context;
use crate::source::Listing;
use crate::state::{StateStore, StreamIdentity};
use crate::util::text::{counted, printable};
use crate::util::{Error, ErrorKind, Result, duration};

const LISTING_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Default)]
struct Findings {
    failures: Vec<Error>,
}

impl Findings {
    fn note<T>(&mut self, subject: &str, outcome: Result<(T, String)>) -> std::io::Result<Option<T>> {
        match outcome {
            Ok((value, words)) => say(format_args!("ok    {subject}: {}", printable(&words))).map(|()| Some(value)),
            Err(error) => {
                say(format_args!("FAIL  {subject}: {}", printable(&self.failures.push_mut(error).to_string())))
                    .map(|()| None)
            }
        }
    }
}

pub(crate) async fn check(context: &Context) -> anyhow::Result<()> {
    let settings = &context.settings;
    settings.require_streams()?;
    settings.given_role().and(settings.admin_address()).and(settings.admin_token())?;
    settings.source.filter_for(context.stream_names()?.iter().map(String::as_str))?;
    let store = context.store().await?;
    let mut findings = Findings::default();
    say("ok    settings")?;

    let mut listings = Vec::new();
    for name in context.stream_names()? {
        listings.extend(findings.note(&format!("stream {name}"), check_stream(context, &name).await)?);
    }
    if settings.source.consumer.is_some() {
        for stream in settings.source.kinesis_streams()? {
            let found = settings
                .source
                .registration(&context.aws_for_streams().await?, &stream)
                .await
                .and_then(|found| found.exists());
            let words =
                |is_registered| if is_registered { "is registered" } else { "will be registered by the first run" };
            findings.note(&format!("consumer on {}", stream.name), found.map(|found| ((), words(found).into())))?;
        }
    }
    findings.note("state", check_state(context, &store, &listings).await)?;
    findings.note("sink", context.sink.factory.check(&context.sink_context(store)).await.map(|words| ((), words)))?;
    if !listings.is_empty() {
        show_spread(context, &listings)?;
    }
    findings.failures.into_iter().next().map_or(Ok(()), |first| Err(first.into()))
}

async fn check_stream(context: &Context, name: &str) -> Result<((String, Listing), String)> {
    let late =
        |_| Error::new(ErrorKind::Source, format_args!("stream {name:?} could not be listed in {LISTING_TIMEOUT:?}"));
    let (name, listing) = timeout(LISTING_TIMEOUT, context.list(&[name.into()])).await.map_err(late)??.remove(0);
    listing
        .oldest_start(&name)
        .moved_to(context.settings.source.from, &listing.shards)
        .map_err(|problem| Error::setting("source.from", problem))?;
    if let Some(warning) = listing.warning(&name) {
        return Err(Error::new(ErrorKind::Source, warning));
    }
    let open = listing.shards.iter().filter(|shard| !shard.is_closed()).count();
    let closed = listing.shards.len() - open;
    let kept = duration::format(listing.retention.unwrap_or_default());
    let order = if listing.keeps_keys_together { "" } else { "; AUTO record distribution keeps no key order" };
    Ok((
        (name, listing),
        format!(
            "the credentials work; {}, {closed} closed; records are kept for {kept}{order}",
            counted(open, "open shard")
        ),
    ))
}

async fn check_state(context: &Context, store: &StateStore, listings: &[(String, Listing)]) -> Result<((), String)> {
    store.probe().await?;
    let mut identity = context.identity()?;
    for (name, listing) in listings {
        identity.streams.retain(|stream| stream.name != *name);
        identity.streams.push(StreamIdentity::new(name, listing.arn.as_deref()));
    }
    store.check_job(&identity).await?;
    context.refuse_parked_keys_without_replay(store).await?;
    let state = store.load().await?;
    let starts = store.starts(&state.origin).await?;
    for (name, listing) in listings {
        let source = &context.settings.source;
        if let Some(start) = starts.get(name) {
            start.check_same_stream(listing.created)?;
        } else if let Ok(mut start) = listing.oldest_start(name).moved_to(source.from, &listing.shards) {
            source.on_data_loss.judge_start(fit_start_to_retention(&mut start, listing.retention))?;
        }
    }
    Ok(((), format!("{store} takes conditional writes, and has {}", counted(state.shards().count(), "position"))))
}

fn show_spread(context: &Context, listings: &[(String, Listing)]) -> std::io::Result<()> {
    let (assigner, parallelism): (&dyn ShardAssigner, _) =
        (&context.settings.source.assigner, context.settings.parallelism());
    let mut counts = vec![0usize; parallelism as usize];
    for shard in listings.iter().flat_map(|(_, listing)| &listing.shards).filter(|shard| !shard.is_closed()) {
        counts[assigner.owner(shard, parallelism) as usize] += 1;
    }
    say(format_args!(
        "\n{}",
        table(
            ["SUBTASK", "OPEN SHARDS"],
            counts.iter().enumerate().map(|(index, count)| [index.to_string(), count.to_string()])
        )
    ))?;
    let least = counts.iter().min().copied().unwrap_or(0);
    let most = counts.iter().max().copied().unwrap_or(0);
    let total = counts.iter().sum::<usize>();
    let empty = counts.iter().filter(|count| **count == 0).count();
    let fair = total.div_ceil(counts.len());
    if most * 4 > fair * 5 || (empty > 0 && total >= counts.len()) {
        let advice = "try another source.assigner or parallelism";
        say(format_args!(
            "\nwarning: skew: a subtask gets from {least} to {most} shards, where {fair} would be even; {advice}"
        ))?;
    } else if empty > 0 {
        say(format_args!("\nwarning: {} without a shard; lower subtask.parallelism", counted(empty, "subtask")))?;
    }
    Ok(())
}
