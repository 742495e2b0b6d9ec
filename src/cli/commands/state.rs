use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde_json::json;

use crate::cli::log_queue;
use crate::cli::tables::{headline, or_dash, paragraph, sequence_cell, table, time_cell};
use crate::cli::terminal::{confirm, say};
use crate::codec::lines::ShardLine;
use crate::fetcher::fit_start_to_retention;
use crate::job::context::Context;
use crate::job::import::{Import, ShardTimes};
use crate::record::{Checkpoint, StartFrom, StreamStart};
use crate::sideline::StoreSideline;
use crate::state::{StateStore, StreamIdentity};
use crate::util::text::counted;
use crate::util::{Error, time};

pub(crate) async fn show(context: &Context, json: bool) -> anyhow::Result<()> {
    let store = context.store().await?;
    let state = store.load().await?;
    let starts = store.starts(&state.origin).await?.into_values();
    if json {
        let streams: Vec<_> = starts
            .map(|start| json!({"stream": start.stream, "start": start.start, "created": start.created}))
            .collect();
        let shards: Vec<_> = state.shards().map(ShardLine::from).collect();
        let partly_settled: Vec<_> =
            state.shards().filter(|shard| !shard.settled.is_empty() || !shard.decoding.is_default()).collect();
        let times: Vec<_> = state.shards().filter(|shard| !shard.ended).map(ShardTimes::from).collect();
        // A sideline that cannot be read must not keep the positions from being saved.
        let parked_keys = StoreSideline::new(store.clone(), &Default::default()).count_parked_keys().await;
        let parked_keys = parked_keys.inspect_err(|error| tracing::warn!("the parked keys cannot be counted: {error}"));
        return Ok(say(json!({
            "state": context.settings.state_address()?,
            "parked_keys": parked_keys.ok(),
            "generation": state.generation(),
            "watermark": state.watermark(),
            "streams": streams,
            "shards": shards,
            "partly_settled": partly_settled,
            "times": times,
        }))?);
    }
    if starts.len() == 0 && state.shards().next().is_none() {
        return Ok(say(format_args!("{store} holds no job; check --config or --state."))?);
    }
    let watermark = state.watermark().map_or_else(|| "none yet".into(), time::format);
    say(headline(&store, format_args!("generation {}, watermark {watermark}", state.generation())))?;
    for start in starts {
        say(headline(
            format_args!("stream {:?}", start.stream),
            format_args!("a shard without a position starts from {}", start_words(start.start)),
        ))?;
    }
    say("")?;
    let row = |shard: &Checkpoint| {
        let stream = shard.stream().into();
        let id = shard.shard().into();
        let ended = if shard.ended { "yes" } else { "no" }.into();
        [stream, id, sequence_cell(shard.sequence()), shard.subsequence.to_string(), ended, time_cell(shard.through)]
    };
    Ok(say(table(["STREAM", "SHARD", "SEQUENCE", "SUB", "ENDED", "SETTLED THROUGH"], state.shards().map(row)))?)
}

pub(crate) async fn reset(context: &Context, to: &str, mut streams: Vec<String>, yes: bool) -> anyhow::Result<()> {
    let to: StartFrom = to.parse().map_err(|problem| Error::setting("--to", problem))?;
    let store = context.store().await?;
    if streams.is_empty() {
        streams = context.stream_names()?;
    }
    if streams.is_empty() {
        streams = store.starts(&store.load().await?.origin).await?.into_keys().collect();
    }
    if streams.is_empty() {
        context.settings.require_streams()?;
    }
    let mut starts = Vec::new();
    let job = store.job_identity().await?;
    for (name, listing) in context.list(&streams).await? {
        job.refuse_namesakes(&[StreamIdentity::new(&name, listing.arn.as_deref())], &store)?;
        let start = listing.oldest_start(&name).moved_to(to, &listing.shards);
        let mut start = start.map_err(|problem| Error::setting("--to", problem))?;
        context.settings.source.on_data_loss.judge_start(fit_start_to_retention(&mut start, listing.retention))?;
        starts.push(start);
    }
    commit(&store, starts, Vec::new(), yes).await
}

pub(crate) async fn import(context: &Context, file: &Path, yes: bool) -> anyhow::Result<()> {
    let store = context.store().await?;
    let Import { streams, starts, shards } = Import::read(file, context).await?;
    store.job_identity().await?.refuse_namesakes(&streams, &store)?;
    commit(&store, starts, shards, yes).await
}

fn start_words(start: Option<i64>) -> String {
    start.map_or_else(|| "the oldest record".into(), |start| time_cell(Some(start)))
}

async fn commit(
    store: &StateStore,
    starts: Vec<StreamStart>,
    shards: Vec<Checkpoint>,
    yes: bool,
) -> anyhow::Result<()> {
    let state = store.load().await?;
    let words = |shard: &Checkpoint| match (
        shard.ended,
        shard.sequence().map(|sequence| sequence_cell(Some(sequence))),
        shard.start,
    ) {
        (true, ..) => "ended".into(),
        (_, Some(sequence), _) if shard.subsequence > 0 => format!("after {sequence}, part {}", shard.subsequence),
        (_, Some(sequence), _) => format!("after {sequence}"),
        (_, None, Some(start)) => format!("from {}", start_words(Some(start))),
        (_, None, None) => "unread".into(),
    };
    let (after, mut rows): (BTreeMap<_, _>, _) =
        (shards.iter().map(|shard| (shard.key(), shard)).collect(), Vec::new());
    for start in &starts {
        let keys: BTreeSet<_> =
            state.positions.keys().chain(after.keys()).filter(|key| *key.stream == start.stream).collect();
        let from_start = format!("from {}", start_words(start.start));
        rows.extend(keys.iter().map(|key| {
            let then = after.get(key).map_or_else(|| from_start.clone(), |shard| words(shard));
            [start.stream.clone(), key.shard.to_string(), or_dash(state.positions.get(key).map(words)), then]
        }));
        rows.push([
            start.stream.clone(),
            if keys.is_empty() { "every shard" } else { "any other shard" }.into(),
            "-".into(),
            from_start,
        ]);
    }
    say(table(["STREAM", "SHARD", "NOW", "AFTERWARDS"], rows))?;
    let live = state
        .latest
        .values()
        .filter(|snapshot| snapshot.is_live_at(starts.first().map_or(0, |start| start.decided)))
        .count();
    if live > 0 {
        say(format_args!("\n{} will exit with code 3, to be started again.", counted(live, "running subtask")))?;
    }
    // Warnings bear on the answer.
    log_queue::flush();
    let question = paragraph(format_args!(
        "Start generation {} in {store}? Records that are read again are delivered or stored again, also in an \
             archive or a table. Parked records stay.",
        state.generation() + 1
    ));
    confirm(&format!("\n{question}"), yes)?;
    Ok(say(format_args!("\nGeneration {} has started.", store.start_generation(starts, shards).await?))?)
}
