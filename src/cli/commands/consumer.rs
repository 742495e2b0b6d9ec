use crate::cli::terminal::{confirm, say};
use crate::job::context::Context;

pub(crate) async fn deregister(context: &Context, yes: bool) -> anyhow::Result<()> {
    let source = &context.settings.source;
    context.settings.require_streams()?;
    let consumer = source.require_consumer()?;
    confirm(
        &format!("Deregister consumer {consumer:?}? Subtasks that still read under its name register it again."),
        yes,
    )?;
    let removed_from = source.deregister_consumer(&context.aws_for_streams().await?).await?;
    for stream in source.kinesis_streams()? {
        let outcome = if removed_from.contains(&stream.name) { "is deregistered" } else { "was not registered" };
        say(format_args!("{}: consumer {consumer:?} {outcome}", stream.name))?;
    }
    Ok(())
}
