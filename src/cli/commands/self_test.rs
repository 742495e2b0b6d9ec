//! Runs this binary against the user's own AWS account: through a reshard, fan-out, state on S3 and a kill.

mod report;
mod trial;

use std::path::Path;

use anyhow::{Context as _, bail};

use self::report::Report;
use self::trial::Trial;
use crate::cli::arguments::Common;
use crate::cli::signals;
use crate::cli::tables::paragraph;
use crate::cli::terminal::{confirm, say};
use crate::job::context::Context;
use crate::util::Error;

pub(crate) async fn self_test(context: &Context, common: &Common, report_path: &Path, yes: bool) -> anyhow::Result<()> {
    // Only the flag counts, so that a job's settings never choose the bucket.
    let Some(place) = common.state.as_deref().filter(|place| place.starts_with("s3://")) else {
        bail!(Error::setting("--state", "pass s3://bucket/prefix, in a bucket that the test may write to"));
    };
    let aws = context.aws().await?;
    let region = aws.region().ok_or_else(Error::no_region)?.to_string();
    let mut trial = Trial::new(aws, common, place)?;
    for line in [
        format!("This test creates, in {region}:"),
        format!("- the Kinesis stream {}, with 2 to 3 shards and one fan-out consumer;", trial.stream),
        format!("- a few small objects under {}/.", trial.state),
        "It takes about five minutes, and then removes them, also after a failure or Ctrl-C.".into(),
        "At the list prices of us-east-1 that costs less than 0.20 US dollars.".into(),
    ] {
        say(paragraph(line))?;
    }
    confirm("Go on?", yes)?;
    std::fs::write(report_path, "").with_context(|| format!("cannot write {report_path:?}"))?;

    let stop = signals::stop_requested()?;
    let mut report = Report::new(&region, aws.endpoint_url().is_some(), place);
    let tried = stop.run_until_cancelled(trial.run(&mut report)).await;
    let tried = tried.unwrap_or_else(|| Err(anyhow::anyhow!("a signal stopped the test")));
    let removed = report.step("remove the stream and the state", trial.remove()).await;
    let outcome = tried.and(removed.with_context(|| format!("delete {} and {}/ yourself", trial.stream, trial.state)));
    std::fs::write(report_path, report.into_text(outcome.is_ok()))?;
    say(paragraph(format_args!("The report is in {report_path:?}. It names no account, bucket or credential.")))?;
    outcome
}
