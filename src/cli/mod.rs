//! The binary's commands. They are not part of the library's interface.

mod arguments;
mod commands;
mod flags;
mod log_queue;
mod logging;
mod memory;
mod signals;
mod status_table;
mod tables;
mod terminal;

use std::process::ExitCode;

use clap::Parser;
use tokio::runtime::{Builder, Runtime};

use crate::util::{Error, ErrorKind};

/// Each thread keeps a heap of its own, so one for each core of a large machine would breach the memory bound.
const MOST_THREADS: usize = 8;

/// Runs the command line, and gives the exit code.
pub fn main() -> ExitCode {
    crate::sinks::run_reaper_if_asked();
    let cli = arguments::Cli::parse();
    // The demo tells its own story.
    let is_demo = matches!(cli.command, arguments::Command::Demo { .. });
    logging::start(cli.common.log_format, if is_demo { "shardmux=error" } else { "shardmux=info" });
    // Each shard and each worker holds a connection.
    rlimit::increase_nofile_limit(u64::MAX).ok();
    let outcome = runtime().map_err(anyhow::Error::from).and_then(|runtime| {
        let outcome = runtime.block_on(commands::dispatch(cli));
        // A write to a pipe that nobody reads would never let the runtime end.
        runtime.shutdown_background();
        outcome
    });
    let code = outcome.inspect_err(logging::report).map_or_else(|error| exit_code(&error), |()| ExitCode::SUCCESS);
    log_queue::flush();
    code
}

fn runtime() -> std::io::Result<Runtime> {
    let mut builder = Builder::new_multi_thread();
    // Tokio reads the variable only if no number is given here.
    if std::env::var_os("TOKIO_WORKER_THREADS").is_none() {
        builder.worker_threads(std::thread::available_parallelism().map_or(1, usize::from).min(MOST_THREADS));
    }
    builder.enable_all().build()
}

fn exit_code(error: &anyhow::Error) -> ExitCode {
    if error.is::<signals::Unfinished>() {
        return ExitCode::from(5);
    }
    ExitCode::from(match error.downcast_ref().map(Error::kind) {
        Some(ErrorKind::Settings) => 2,
        Some(ErrorKind::Replaced) => 3,
        Some(ErrorKind::DataLoss | ErrorKind::StreamRecreated) => 4,
        _ => 1,
    })
}
