//! One file for each command.

mod check;
mod consumer;
mod demo;
mod progress;
mod run;
mod sideline;
mod state;
mod status;
mod switch_sink;
mod tail;

use clap::CommandFactory;

use super::arguments::{Cli, Command, ConsumerCommand, JobFlags, Payloads, SidelineCommand, StateCommand};
use super::terminal::say;
use crate::job::context::Context;
use crate::job::settings::Flags;
use crate::util::Result;

pub(crate) async fn dispatch(Cli { command, common }: Cli) -> anyhow::Result<()> {
    let context = |flags| Context::new(common, flags);
    let flags = Flags::default();
    match command {
        Command::Run { job, until_caught_up } => run::run(&context(job_flags(&job)?)?, until_caught_up).await,
        Command::Demo { serve: false, .. } => context(flags).map(|_| demo::tour())?.await,
        Command::Demo { serve: true, port } => context(flags).map(|_| demo::serve(port.unwrap_or(0)))?.await,
        Command::Tail(options) => {
            tail::tail(
                &context(payload_flags(&options.payloads).with("source.from", &Some(options.from.clone())))?,
                &options,
            )
            .await
        }
        Command::Check(job) => check::check(&context(job_flags(&job)?)?).await,
        Command::Status(options) => {
            status::status(&context(flags.with_streams(&options.streams.names))?, &options).await
        }
        Command::State(StateCommand::Show { json }) => state::show(&context(flags)?, json).await,
        Command::State(StateCommand::Reset { to, streams, yes }) => {
            state::reset(&context(flags)?, &to, streams, yes).await
        }
        Command::State(StateCommand::SwitchSink { sink, yes }) => {
            switch_sink::switch_sink(&context(flags.with_sink(&sink)?)?, yes).await
        }
        Command::State(StateCommand::Import { file, streams, yes }) => {
            state::import(&context(flags.with_streams(&streams.names))?, &file, yes).await
        }
        Command::Sideline(SidelineCommand::List { key, json }) => {
            sideline::list(&context(flags)?, key.as_deref(), json).await
        }
        Command::Sideline(SidelineCommand::Replay { keys, sink }) => {
            sideline::replay(&context(flags.with_sink(&sink)?)?, &keys).await
        }
        Command::Sideline(SidelineCommand::Drop(keys)) => sideline::discard(&context(flags)?, &keys).await,
        Command::Consumer(ConsumerCommand::Deregister { streams, consumer, yes }) => {
            consumer::deregister(&context(flags.with_streams(&streams.names).with("source.consumer", &consumer))?, yes)
                .await
        }
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "shardmux", &mut script);
            Ok(say(String::from_utf8_lossy(&script))?)
        }
    }
}

fn payload_flags(payloads: &Payloads) -> Flags {
    Flags::default()
        .with("source.until", &payloads.until)
        .with_list("source.decode", &payloads.decode)
        .with_list("source.filter", &payloads.filter)
}

fn job_flags(job: &JobFlags) -> Result<Flags> {
    let flags = payload_flags(&job.payloads)
        .with_streams(&job.streams.names)
        .with("source.from", &job.from)
        .with("source.consumer", &job.consumer);
    let flags = flags.with("subtask.index", &job.subtask_index).with("subtask.parallelism", &job.parallelism);
    flags.with("admin.listen", &job.admin).with_sink(&job.sink)
}
