use crate::app::context::Context;
use crate::app::terminal::{confirm, say};
use crate::aws::{Service, deregister_consumer};
use crate::model::Error;

pub(super) async fn deregister(context: &Context, yes: bool) -> anyhow::Result<()> {
    let source = &context.settings.source;
    context.settings.require_streams()?;
    let consumer =
        source.consumer.as_ref().ok_or_else(|| Error::setting("source.consumer", "is not set; pass --consumer"))?;
    confirm(
        &format!("Deregister consumer {consumer:?}? Subtasks that still read under its name register it again."),
        yes,
    )?;
    for stream in source.check()?.iter().filter(|stream| stream.service == Service::Kinesis) {
        let name = stream.arn.as_ref().unwrap_or(&stream.name);
        let existed = deregister_consumer(context.aws().await?, name, consumer, source.role_arn.as_deref()).await?;
        say(format_args!(
            "{}: consumer {consumer:?} {}",
            stream.name,
            if existed { "is deregistered" } else { "was not registered" }
        ))?;
    }
    Ok(())
}
