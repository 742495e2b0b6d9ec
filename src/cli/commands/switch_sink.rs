use std::io::{Write, stderr};

use anyhow::bail;

use crate::cli::tables::paragraph;
use crate::cli::terminal::{confirm, say};
use crate::job::context::Context;
use crate::util::text::counted;
use crate::util::{Error, time};

pub(crate) async fn switch_sink(context: &Context, yes: bool) -> anyhow::Result<()> {
    let store = context.store().await?;
    let new = context.sink.destination_id()?;
    let job = store.job_identity().await?;
    let state = store.load().await?;
    if job.streams.is_empty() && state.latest.is_empty() && state.generation() == 0 {
        bail!(Error::setting("state", format_args!("{store} holds no job; check --config or --state")));
    }
    if job.destination.as_ref() == Some(&new) && !job.is_switching {
        return Ok(say(paragraph(format_args!("The job in {store} delivers to {new} already.")))?);
    }
    context.refuse_parked_keys_without_replay(&store).await?;

    let old = job.destination.map_or_else(|| "a sink that is not recorded".into(), |old| old.to_string());
    let mut effects = format!(
        "The job in {store} delivers to {old}. After the switch, {new} gets the records that follow the stored \
         positions, and none of the earlier ones."
    );
    let now = time::local_now();
    let running = state.latest.values().filter(|snapshot| snapshot.is_live_at(now)).count();
    if running > 0 {
        effects += &format!(
            " It stops {}. What they have delivered since their last snapshots goes to the new sink too. To repeat \
             nothing, stop them first.",
            counted(running, "running subtask")
        );
    }
    writeln!(stderr(), "{}", paragraph(effects))?;
    confirm("\nSwitch the sink?", yes)?;
    store.switch_destination(&new, now).await?;
    Ok(say(paragraph(format_args!("The job now delivers to {new}.")))?)
}
