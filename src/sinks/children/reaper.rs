//! How no child outlives shardmux, even after SIGKILL.
//!
//! Each child joins a process group that a *reaper* leads, which only waits on a pipe from shardmux.
//! However shardmux ends, the pipe closes, and the reaper kills its group. That reaches the child's own children too.
//! It is this binary again, since an image may have no shell, and a shell where a program uses the library.
//! The group also keeps a terminal's Ctrl-C from them, so that they can be stopped in good order.

use std::io;
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rustix::process::{Pid, Signal, kill_current_process_group, kill_process_group};
use tokio::process::{Child, Command};

/// It does not contain "shardmux", so that `pkill shardmux` leaves the reapers to do their work.
const NAME: &str = "child-keeper";

/// Whether this program looks for [`NAME`] when it starts.
static CAN_BE_REAPER: AtomicBool = AtomicBool::new(false);

/// If this process was started as a reaper, it does that and never returns.
pub(crate) fn run_reaper_if_asked() {
    CAN_BE_REAPER.store(true, Relaxed);
    if std::env::args_os().next().is_some_and(|name| name == NAME) {
        io::copy(&mut io::stdin(), &mut io::sink()).ok();
        kill_current_process_group(Signal::KILL).ok();
        std::process::exit(1);
    }
}

fn reaper_command() -> io::Result<Command> {
    if !CAN_BE_REAPER.load(Relaxed) {
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", "read -r line; kill -s KILL 0"]);
        return Ok(shell);
    }
    // This name still works after an upgrade has replaced the file.
    let binary = if cfg!(target_os = "linux") { PathBuf::from("/proc/self/exe") } else { std::env::current_exe()? };
    Ok(Command::new(binary))
}

/// Dropping it kills the group.
pub(super) struct Reaper {
    /// It is not waited for before the drop, so its id names no other group.
    _process: Child,
    pub group: Pid,
}

impl Reaper {
    pub fn start() -> io::Result<Self> {
        let mut command = reaper_command()?;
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
