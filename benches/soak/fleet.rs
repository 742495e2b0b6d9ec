//! A fleet whose members are killed, stopped and frozen.

use std::process::Command;

use anyhow::ensure;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::common::Running;

const MEMBERS: usize = 3;

pub struct Fleet {
    run: Box<dyn Fn() -> Command>,
    members: Vec<Running>,
    kills: u32,
    stops: u32,
    freezes: u32,
}

fn signal(member: &Running, signal: Signal) -> nix::Result<()> {
    kill(Pid::from_raw(member.0.id() as i32), signal)
}

impl Fleet {
    /// `run` gives the command with its state and its sink.
    pub fn new(run: impl Fn() -> Command + 'static) -> Self {
        Self { run: Box::new(run), members: Vec::new(), kills: 0, stops: 0, freezes: 0 }
    }

    fn member(&self) -> Command {
        let mut command = (self.run)();
        command.args(["--subtask-index", "any", "--parallelism", "6"]).env("RUST_LOG", "error");
        command.envs([("SHARDMUX_FLEET__HEARTBEAT", "500ms"), ("SHARDMUX_SOURCE__DISCOVERY_INTERVAL", "1s")]);
        command
    }

    pub fn supervise(&mut self) -> anyhow::Result<()> {
        for mut member in std::mem::take(&mut self.members) {
            match member.0.try_wait()? {
                Some(status) => ensure!(status.success(), "a member ended with {status}"),
                None => self.members.push(member),
            }
        }
        while self.members.len() < MEMBERS {
            self.members.push(Running(self.member().spawn()?));
        }
        Ok(())
    }

    /// It takes the oldest member, which has long had its signal handlers.
    pub fn disturb(&mut self) -> anyhow::Result<()> {
        match fastrand::u8(..10) {
            0..2 => {
                self.members.remove(0);
                self.kills += 1;
            }
            2 => {
                signal(&self.members[0], Signal::SIGTERM)?;
                self.stops += 1;
            }
            3..5 => {
                signal(&self.members[0], Signal::SIGSTOP)?;
                self.freezes += 1;
            }
            5..8 => self.members.iter().try_for_each(|member| signal(member, Signal::SIGCONT))?,
            _ => {}
        }
        Ok(())
    }

    /// Kills all members and lets a last one catch up. Says what the fleet has been through.
    pub fn catch_up(&mut self) -> anyhow::Result<String> {
        self.members.clear();
        ensure!(self.member().arg("--until-caught-up").status()?.success(), "the fleet did not catch up");
        Ok(format!("{} kills, {} stops and {} freezes", self.kills, self.stops, self.freezes))
    }
}
