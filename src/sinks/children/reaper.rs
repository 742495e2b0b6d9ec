//! How no child outlives shardmux, even after SIGKILL.
//!
//! Each child joins a process group that a *reaper* leads: this binary again, which only waits on a pipe from shardmux.
//! However shardmux ends, the pipe closes, and the reaper kills its group. That reaches the child's own children too.
//! The group also keeps a terminal's Ctrl-C from them, so that they can be stopped in good order.

use std::io;
use std::path::PathBuf;
use std::process::Stdio;

use rustix::process::{Pid, Signal, kill_current_process_group, kill_process_group};
use tokio::process::{Child, Command};

/// It does not contain "shardmux", so that `pkill shardmux` leaves the reapers to do their work.
const NAME: &str = "child-keeper";

/// If this process was started as a reaper, it does that and never returns.
pub(crate) fn run_reaper_if_asked() {
    if std::env::args_os().next().is_some_and(|name| name == NAME) {
        io::copy(&mut io::stdin(), &mut io::sink()).ok();
        kill_current_process_group(Signal::KILL).ok();
        std::process::exit(1);
    }
}

/// Dropping it kills the group.
pub(super) struct Reaper {
    /// It is not waited for before the drop, so its id names no other group.
    _process: Child,
    pub group: Pid,
}

impl Reaper {
    pub fn start() -> io::Result<Self> {
        // This name still works after an upgrade has replaced the file.
        let binary = if cfg!(target_os = "linux") { PathBuf::from("/proc/self/exe") } else { std::env::current_exe()? };
        let mut command = Command::new(binary);
        command.arg0(NAME).process_group(0).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        let process = command.spawn()?;
        let group = process.id().and_then(|id| Pid::from_raw(id.try_into().ok()?)).ok_or(io::ErrorKind::NotFound)?;
        Ok(Self { _process: process, group })
    }

    pub fn kill_group(&self) {
        kill_process_group(self.group, Signal::KILL).ok();
    }
}

impl Drop for Reaper {
    fn drop(&mut self) {
        self.kill_group();
    }
}
