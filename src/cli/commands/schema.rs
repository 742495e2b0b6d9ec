//! `shardmux schema`: the columns that a sample of a stream has.

use anyhow::ensure;

use super::tail::fetcher_of_stream;
use crate::cli::arguments::Schema;
use crate::cli::signals;
use crate::cli::terminal::say;
use crate::fetcher::Fetched;
use crate::job::context::Context;
use crate::sinks::columns::{InferredColumn, Sample, Source};
use crate::source::aws::StreamName;
use crate::util::text::counted;

pub(crate) async fn schema(context: &Context, options: &Schema) -> anyhow::Result<()> {
    let stop = signals::stop_requested()?;
    let Some(sample) = stop.run_until_cancelled(take_sample(context, options)).await else {
        return signals::interrupted(true);
    };
    let sample = sample?;
    ensure!(sample.objects + sample.others > 0, "the stream has no record to learn from; check --from and --filter");
    if sample.others > 0 {
        tracing::warn!(
            "{} of the sample are no JSON objects; they may need --decode",
            counted(sample.others, "record")
        );
    }
    if sample.lacks_fields {
        tracing::warn!("some fields get no column, since their names differ only in case or there are too many");
    }
    Ok(say(if options.sql { as_sql(&sample, options)? } else { as_toml(&sample) })?)
}

async fn take_sample(context: &Context, options: &Schema) -> anyhow::Result<Sample> {
    let builder = fetcher_of_stream(context, &options.stream).await?;
    let is_change = !builder.source.dynamodb_streams().is_empty();
    let fetcher = builder.until_caught_up(true).start().await?;
    let mut sample = Sample::default();
    let mut left = options.limit;
    while left > 0
        && let Some(fetched) = fetcher.next().await?
    {
        let Fetched::Records(records) = fetched else { continue };
        for record in records.iter().take(left) {
            sample.add(record.data(), is_change);
            left -= 1;
        }
        fetcher.acknowledge(&records);
    }
    Ok(sample)
}

#[cfg(feature = "postgres")]
fn as_sql(sample: &Sample, options: &Schema) -> anyhow::Result<String> {
    use crate::sinks::postgres::{TableName, create_table};

    let stream = StreamName::parse(&options.stream)?.name;
    let table = TableName::parse(options.table.as_ref().unwrap_or(&stream));
    Ok(create_table(&table.map_err(|problem| crate::util::Error::setting("--table", problem))?, sample))
}

#[cfg(not(feature = "postgres"))]
fn as_sql(_sample: &Sample, options: &Schema) -> anyhow::Result<String> {
    let stream = StreamName::parse(&options.stream)?.name;
    anyhow::bail!("--sql needs a binary that is built with the feature `postgres`, to write a table for {stream}")
}

/// A JSON string is a TOML string too, but for the one control character that JSON leaves as it is.
fn toml_string(text: &str) -> String {
    let json = serde_json::Value::from(text).to_string();
    json.chars()
        .map(|sign| if sign.is_control() { format!("\\u{:04x}", u32::from(sign)) } else { sign.into() })
        .collect()
}

fn as_toml(sample: &Sample) -> String {
    let mut text = String::from("[sink]\ncolumns = [\n");
    for (InferredColumn { name, kind, .. }, number) in sample.columns().iter().zip(1..) {
        let mut entry = format!("name = {}", toml_string(name));
        if name.is_empty() || name.contains(char::is_control) || !Source::for_name(name).is_in_data() {
            let pointer = format!("/{}", name.replace('~', "~0").replace('/', "~1"));
            entry = format!("name = \"field_{number}\", pointer = {}", toml_string(&pointer));
        }
        text += &format!("    {{ {entry}, type = {} }},\n", toml_string(&kind.to_string()));
    }
    text + "]"
}
