use anyhow::Context as _;
use std::collections::BTreeSet;
use std::io::{self, Write};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::sink_sideline;
use crate::cli::arguments::Keys;
use crate::cli::tables::{Row, or_dash, span_cell, table, time_cell};
use crate::cli::terminal::{confirm, counter, say};
use crate::cli::{memory, signals};
use crate::codec::lines::RecordWriter;
use crate::job::context::Context;
use crate::job::refuse_parked_keys;
use crate::record::Record;
use crate::sideline::{ParkedKey, ParkedRecord, Replay, Selection, StoreSideline};
use crate::sink::ReplayPlan;
use crate::source::aws::StreamName;
use crate::state::StateStore;
use crate::util::text::{counted, printable};
use crate::util::{Error, Result, time};

const PREVIEW_CHARS: usize = 68;
const RECORD_HEADER: [&str; 5] = ["STREAM", "KEY", "OFFSET", "PARKED AT", "ATTEMPTS"];

async fn open(context: &Context) -> Result<StoreSideline> {
    Ok(StoreSideline::new(context.store().await?, &Default::default()))
}

pub(crate) async fn list(context: &Context, key: Option<&str>, json: bool) -> anyhow::Result<()> {
    if key.is_none() && !json {
        return list_keys(context).await;
    }
    let sideline = open(context).await?;
    let mut rows = Vec::new();
    let mut written = Ok(());
    let mut visit = |parked: ParkedRecord| match json {
        true if written.is_ok() => written = write_json_line(parked),
        true => {}
        false => rows.push(row(&parked)),
    };
    sideline.list(&key.map_or_else(Selection::all, Selection::key), &mut visit).await?;
    if let Some(own) = context.own_sideline().await? {
        for parked in own.keys().await?.iter().filter(|parked| key.is_none() || parked.key.as_deref() == key) {
            own.list(parked, &mut visit).await?;
        }
    }
    match (json, rows.is_empty()) {
        // A reader that has gone is no error.
        (true, _) if written.as_ref().is_err_and(|cause| cause.kind() == io::ErrorKind::BrokenPipe) => {}
        (true, _) => written?,
        (false, true) => say_nothing_is_parked(context, key).await?,
        (false, false) => say(table(RECORD_HEADER, rows))?,
    }
    Ok(())
}

async fn list_keys(context: &Context) -> anyhow::Result<()> {
    let mut keys = open(context).await?.keys(&Selection::all()).await?;
    if let Some(own) = context.own_sideline().await? {
        keys.extend(own.keys().await?);
    }
    if keys.is_empty() {
        return say_nothing_is_parked(context, None).await;
    }
    let now = time::local_now();
    let row = |key: ParkedKey| [key.stream, or_dash(key.key), span_cell(Some((now - key.parked_at).max(0))), key.error];
    say(table(["STREAM", "KEY", "AGE", "ERROR"], keys.into_iter().map(row)))?;
    Ok(say("\nAdd --key KEY to see a key's records, and its whole error.")?)
}

async fn holds_job(store: &StateStore) -> Result<bool> {
    Ok(!store.load().await?.latest.is_empty())
}

async fn say_nothing_is_parked(context: &Context, key: Option<&str>) -> anyhow::Result<()> {
    let store = context.store().await?;
    let whose = key.map_or_else(String::new, |key| format!(" for key {key:?}"));
    let caveat = if holds_job(&store).await? { "" } else { ", which holds no job; check --config or --state" };
    Ok(say(format_args!("Nothing is parked{whose} in {store}{caveat}."))?)
}

/// A command that was pasted without the job's flags opens the default state, and must not say that all is done.
async fn require_job(context: &Context) -> Result<()> {
    let store = context.store().await?;
    if holds_job(&store).await? || open(context).await?.count_parked_keys().await? > 0 {
        return Ok(());
    }
    // A table has the parked records of a job whose state is lost.
    if let Some(own) = context.own_sideline().await?
        && !own.keys().await?.is_empty()
    {
        return Ok(());
    }
    Err(Error::setting("state", format_args!("{store} holds no job; pass the job's --config or --state")))
}

fn write_json_line(ParkedRecord { record, error, attempts, parked_at, mut labels }: ParkedRecord) -> io::Result<()> {
    let mut stdout = io::stdout().lock();
    let mut line = Vec::new();
    let drain = |piece: &mut Vec<u8>| stdout.write_all(piece).map(|()| piece.clear());
    RecordWriter::for_shard(record.raw().shard()).write_in_pieces(&mut line, record.raw(), drain)?;
    line.pop();
    // The stored labels lie beside the record's place, which the line has already. `type` is the line's own too.
    labels.retain(|name, _| !["shard", "sequence", "subsequence"].contains(&name.as_str()));
    let connection_type = labels.remove("type").map(|given| ("sidelineType".into(), given));
    labels.extend(connection_type.into_iter().chain([
        ("error".into(), error.into()),
        ("attempts".into(), attempts.into()),
        ("parked_at".into(), parked_at.into()),
    ]));
    writeln!(line, ",{}", &serde_json::Value::from(labels).to_string()[1..])?;
    stdout.write_all(&line)
}

fn row(parked: &ParkedRecord) -> Row<5> {
    let raw = parked.record.raw();
    let text = String::from_utf8_lossy(&raw.data()[..raw.data().len().min(char::MAX_LEN_UTF8 * (PREVIEW_CHARS + 1))]);
    let preview = text
        .char_indices()
        .nth(PREVIEW_CHARS)
        .map_or_else(|| text.to_string(), |(cut, _)| format!("{}…", &text[..cut]));
    let cells = [
        raw.shard().stream().into(),
        or_dash(raw.key()),
        raw.offset().to_string(),
        time_cell(Some(parked.parked_at)),
        parked.attempts.to_string(),
    ];
    Row { cells, notes: vec![format!("error: {}", parked.error), format!("data: {preview}")] }
}

struct Chosen<'a> {
    keys: &'a Keys,
    sideline: StoreSideline,
    /// The keys that were found, and none that is parked later.
    selection: Selection,
    key_count: usize,
}

impl<'a> Chosen<'a> {
    async fn find(context: &Context, keys: &'a Keys) -> Result<Self> {
        let mut selection = keys.key.as_deref().map_or_else(Selection::all, Selection::key);
        if let Some(stream) = &keys.stream {
            selection = selection.in_stream(&StreamName::parse(stream)?.name);
        }
        let sideline = open(context).await?;
        let selection = sideline.narrow(selection).await?;
        Ok(Self { keys, sideline, key_count: selection.among.as_ref().map_or(0, BTreeSet::len), selection })
    }

    fn describe(&self, records: usize) -> String {
        let named = self.keys.key.as_ref().map(|key| format!("key \"{}\"", printable(key)));
        let whose = named.unwrap_or_else(|| counted(self.key_count, "key"));
        format!("{} of {whose}", counted(records, "parked record"))
    }

    /// Counting reads every record, which takes long in a large sideline. So it is done only for a question.
    async fn ask(&self, question: impl FnOnce(String) -> String) -> anyhow::Result<()> {
        if self.keys.yes || self.key_count == 0 {
            return Ok(());
        }
        let mut records = 0;
        self.sideline.list(&self.selection, |_| records += 1).await?;
        confirm(&question(self.describe(records)), records == 0)
    }

    async fn discard(&self, verb: &str) -> anyhow::Result<()> {
        let replay = Replay { stop: signals::stop_requested()?, ..Replay::default() };
        Ok(self.with_progress(&replay, verb, self.sideline.discard_selected(&self.selection, &replay)).await?)
    }

    async fn with_progress(&self, replay: &Replay, verb: &str, work: impl Future<Output = Result<u64>>) -> Result<()> {
        let bar = counter("records");
        let mut work = std::pin::pin!(work);
        let outcome = loop {
            bar.set_position(replay.done.load(Relaxed));
            if let Ok(outcome) = tokio::time::timeout(Duration::from_millis(100), &mut work).await {
                break outcome;
            }
        };
        drop(bar);
        match replay.done.load(Relaxed) {
            0 if outcome.is_ok() => tracing::info!("nothing to do: there are {}", self.describe(0)),
            done => tracing::info!("{verb} {}", counted(done as usize, "record")),
        }
        outcome.map(drop)
    }
}

pub(crate) async fn replay(context: &Context, keys: &Keys) -> anyhow::Result<()> {
    require_job(context).await?;
    if let Some(own) = context.own_sideline().await? {
        refuse_parked_keys(&context.store().await?, "they were parked for another sink").await?;
        return sink_sideline::replay(&*own, keys).await;
    }
    let profile = context.sink.factory.profile();
    if let Some(reason) = profile.why_no_sideline {
        anyhow::bail!(Error::setting("sink.type", format_args!("cannot take a replay, since {reason}; pass --sink")));
    }
    let chosen = Chosen::find(context, keys).await?;
    if context.sink.type_name() == "null" {
        chosen.ask(|records| format!("The sink is null, so this discards {records}. Go on?")).await?;
        return chosen.discard("replayed").await;
    }
    let sink = context.sink.factory.build_for_replay(&context.sink_context(context.store().await?)).await?;
    if !context.sink.is_named() {
        chosen
            .ask(|records| format!("No sink is set (--sink), so this prints {records} and removes them. Go on?"))
            .await?;
    }
    memory::watch(context.settings.source.max_buffer)?;
    let replay = Replay { stop: signals::stop_requested()?, ..Replay::default() };
    let mut dmux = context.settings.dmux.clone();
    if let Some(batch_size) = profile.replay_batch_size {
        dmux.batch_size = batch_size;
        dmux.batch_per_key = 0;
    }
    let work = sink.replay(ReplayPlan {
        sideline: &chosen.sideline,
        selection: &chosen.selection,
        dmux: &dmux,
        replay: &replay,
    });
    Ok(chosen.with_progress(&replay, "replayed", work).await?)
}

pub(crate) async fn discard(context: &Context, keys: &Keys) -> anyhow::Result<()> {
    require_job(context).await?;
    let chosen = Chosen::find(context, keys).await?;
    // A job whose sink has a sideline of its own does not start while the state's holds a key.
    if chosen.key_count == 0
        && let Some(own) = context.own_sideline().await?
    {
        return sink_sideline::discard(&*own, keys).await;
    }
    chosen.ask(|records| format!("Discard {records} for good, with any that follow them meanwhile?")).await?;
    chosen.discard("dropped").await
}

pub(crate) async fn skip(context: &Context, keys: &Keys) -> anyhow::Result<()> {
    require_job(context).await?;
    let chosen = Chosen::find(context, keys).await?;
    if chosen.key_count == 0
        && let Some(own) = context.own_sideline().await?
    {
        let key = sink_sideline::chosen(&*own, keys).await?;
        require_one_key(key.len())?;
        let mut first = None;
        own.list(&key[0], &mut |parked| first = first.take().or(Some(parked))).await?;
        let record = confirm_skip(first, keys)?;
        return report_skip(own.discard_first(&key[0], &record).await?);
    }
    require_one_key(chosen.key_count)?;
    let record = confirm_skip(chosen.sideline.first_record(&chosen.selection).await?, keys)?;
    report_skip(chosen.sideline.discard_first(&chosen.selection, &record).await?)
}

fn require_one_key(count: usize) -> anyhow::Result<()> {
    match count {
        0 => anyhow::bail!("that key is not parked; see `shardmux sideline list`"),
        1 => Ok(()),
        _ => anyhow::bail!(Error::setting("--stream", "is needed, since that key is parked in several streams")),
    }
}

/// The record is printed before it is discarded, so that the user has a copy whatever happens next.
fn confirm_skip(first: Option<ParkedRecord>, keys: &Keys) -> anyhow::Result<Record> {
    let first = first.context("that key has no parked record")?;
    let record = first.record.clone();
    let shown = table(RECORD_HEADER, [row(&first)]);
    confirm(&format!("{shown}\nDiscard this record for good?"), keys.yes)?;
    write_json_line(first)?;
    Ok(record)
}

fn report_skip(is_discarded: bool) -> anyhow::Result<()> {
    anyhow::ensure!(is_discarded, "another command has taken that record meanwhile, so nothing was discarded");
    tracing::info!("discarded 1 record; `shardmux sideline replay` delivers any that follow it");
    Ok(())
}
