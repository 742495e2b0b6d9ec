//! One running child. Dropping it kills the child and all that it has started.

use std::io;
use std::process::Stdio;
use std::time::Duration;

use tokio::process::{self, Command};
use tokio::task::JoinHandle;
use tokio::time::timeout;

use super::output::Lines;
use super::reaper::Reaper;

/// A process that has left the group could hold the pipes open for ever.
const LAST_OUTPUT: Duration = Duration::from_millis(500);

pub(in crate::sinks) struct Child {
    /// Its stdin and stdout are the caller's to take.
    pub process: process::Child,
    reaper: Reaper,
    /// What the log calls it.
    pub label: String,
    loggers: Vec<JoinHandle<()>>,
}

impl Child {
    /// Its stderr is logged.
    pub fn start(command: &mut Command, label: String) -> io::Result<Self> {
        let reaper = Reaper::start()?;
        let mut process =
            command.process_group(reaper.group.as_raw_pid()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
        let loggers = process.stderr.take().map(|pipe| tokio::spawn(Lines::new(pipe).log_all(label.clone())));
        Ok(Self { process, reaper, label, loggers: loggers.into_iter().collect() })
    }

    pub fn log_stdout(&mut self) {
        let logger = self.process.stdout.take().map(|pipe| tokio::spawn(Lines::new(pipe).log_all(self.label.clone())));
        self.loggers.extend(logger);
    }

    /// Waits for its end, and says how that came. It is safe to cancel.
    pub async fn exit(&mut self) -> String {
        match self.process.wait().await {
            Ok(status) => format!("ended with {status}"),
            Err(cause) => format!("is lost ({cause})"),
        }
    }

    /// Kills what is left of it, and logs all that it has printed.
    pub async fn end(self) {
        self.reaper.kill_group();
        timeout(LAST_OUTPUT, futures_util::future::join_all(self.loggers)).await.ok();
    }
}
