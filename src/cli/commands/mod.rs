//! One file for each command.

mod check;
mod consumer;
mod demo;
mod local_kinesis;
mod progress;
mod run;
mod schema;
mod self_test;
mod sideline;
mod sink_sideline;
mod state;
mod status;
mod switch_sink;
mod tail;

use clap::CommandFactory;

use super::arguments::{Cli, Command, ConsumerCommand, Keys, SidelineCommand, StateCommand};
use super::terminal::say;
use crate::cli::flags::builder_for;
use crate::job::settings::{Settings, SinkTypes};

pub(crate) async fn dispatch(Cli { command, common }: Cli) -> anyhow::Result<()> {
    let context = || builder_for(&command, &common).into_context();
    match &command {
        Command::Run { until_caught_up, no_state: true, .. } => {
            run::run(&context()?.without_state(), *until_caught_up).await
        }
        Command::Run { until_caught_up, .. } => run::run(&context()?, *until_caught_up).await,
        Command::Demo { serve, port } => {
            // The demo uses no settings, but a slip in them is refused as everywhere else.
            context()?;
            if *serve { demo::serve(port.unwrap_or(0)).await } else { demo::tour().await }
        }
        Command::LocalKinesis { port } => local_kinesis::serve(port.unwrap_or(0)).await,
        Command::Tail(options) => tail::tail(&context()?.without_state(), options).await,
        Command::Schema(options) => schema::schema(&context()?.without_state(), options).await,
        Command::Check(_) => check::check(&context()?).await,
        Command::Status(options) => status::status(&context()?, options).await,
        Command::State(StateCommand::Show { json }) => state::show(&context()?, *json).await,
        Command::State(StateCommand::Reset { to, streams, yes }) => {
            state::reset(&context()?, to, streams.clone(), *yes).await
        }
        Command::State(StateCommand::SwitchSink { yes, .. }) => switch_sink::switch_sink(&context()?, *yes).await,
        Command::State(StateCommand::Import { file, yes, .. }) => state::import(&context()?, file, *yes).await,
        Command::Sideline(SidelineCommand::List { key, json, .. }) => {
            sideline::list(&context()?, key.as_deref(), *json).await
        }
        Command::Sideline(SidelineCommand::Replay { keys, .. }) => sideline::replay(&context()?, keys).await,
        Command::Sideline(SidelineCommand::Drop { keys, .. }) => sideline::discard(&context()?, keys).await,
        Command::Sideline(SidelineCommand::Skip { key, stream, yes, .. }) => {
            let keys = Keys { key: Some(key.clone()), all: false, stream: stream.clone(), yes: *yes };
            sideline::skip(&context()?, &keys).await
        }
        Command::SelfTest { report, yes } => self_test::self_test(&context()?, &common, report, *yes).await,
        Command::Consumer(ConsumerCommand::Deregister { yes, .. }) => consumer::deregister(&context()?, *yes).await,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(*shell, &mut Cli::command(), "shardmux", &mut script);
            Ok(say(String::from_utf8_lossy(&script))?)
        }
        Command::SettingsSchema => Ok(say(format_args!("{:#}", Settings::json_schema(&SinkTypes::default())))?),
    }
}
