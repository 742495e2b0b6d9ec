//! A fleet that writes an archive, while its members are killed, stopped and frozen.

use std::collections::HashSet;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::ensure;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde::Deserialize;
use shardmux::emulator::Emulator;

use crate::common::{Running, shardmux};

const MEMBERS: usize = 3;

#[derive(Deserialize, Hash, PartialEq, Eq)]
struct Line {
    key: String,
    data: String,
}

pub struct ArchivingFleet {
    endpoint: String,
    pub state: PathBuf,
    lake: PathBuf,
    members: Vec<Running>,
    kills: u32,
    stops: u32,
    freezes: u32,
}

fn signal(member: &Running, signal: Signal) -> nix::Result<()> {
    kill(Pid::from_raw(member.0.id() as i32), signal)
}

impl ArchivingFleet {
    pub fn new(kinesis: &Emulator, folder: &Path) -> Self {
        let state = folder.join("archiving");
        let lake = folder.join("lake");
        Self { endpoint: kinesis.url().into(), state, lake, members: Vec::new(), kills: 0, stops: 0, freezes: 0 }
    }

    fn member(&self) -> Command {
        let mut command = shardmux(&self.endpoint, &self.state);
        command.args([
            "--subtask-index",
            "any",
            "--parallelism",
            "6",
            "--sink",
            &format!("archive:{}", self.lake.display()),
        ]);
        command.envs([
            ("RUST_LOG", "error"),
            ("SHARDMUX_FLEET__HEARTBEAT", "500ms"),
            ("SHARDMUX_SINK__ROLL_INTERVAL", "2s"),
            ("SHARDMUX_SINK__PARTITION", "%Y-%m-%d/%H%M"),
            ("SHARDMUX_SOURCE__DISCOVERY_INTERVAL", "1s"),
        ]);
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

    /// Kills all members, lets a last one catch up, and counts what the archive holds.
    pub fn finish(mut self, written: u64) -> anyhow::Result<()> {
        self.members.clear();
        ensure!(self.member().arg("--until-caught-up").status()?.success(), "the archive did not catch up");
        let mut distinct = HashSet::new();
        let mut lines = 0;
        for entry in walkdir::WalkDir::new(&self.lake) {
            let path = entry?.into_path();
            if path.extension().is_some_and(|extension| extension == "zst") {
                for line in BufReader::new(zstd::Decoder::new(std::fs::File::open(path)?)?).lines() {
                    distinct.insert(serde_json::from_str::<Line>(&line?)?);
                    lines += 1;
                }
            }
        }
        let lost = written - distinct.len() as u64;
        let twice = lines - distinct.len();
        let Self { kills, stops, freezes, .. } = self;
        println!(
            "archiving fleet, with {kills} kills, {stops} stops and {freezes} freezes: {lost} lost, {twice} twice"
        );
        ensure!(lost == 0 && twice == 0, "a promise was broken");
        Ok(())
    }
}
