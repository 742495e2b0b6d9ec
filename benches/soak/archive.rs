//! A fleet that writes an archive, while its members are killed, stopped and frozen.

use std::collections::HashSet;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};

use anyhow::ensure;
use serde::Deserialize;
use shardmux::emulator::Emulator;

use crate::common::shardmux;
use crate::fleet::Fleet;

#[derive(Deserialize, Hash, PartialEq, Eq)]
struct Line {
    key: String,
    data: String,
}

pub struct ArchivingFleet {
    pub fleet: Fleet,
    pub state: PathBuf,
    lake: PathBuf,
}

impl ArchivingFleet {
    pub fn new(kinesis: &Emulator, folder: &Path) -> Self {
        let (state, lake) = (folder.join("archiving"), folder.join("lake"));
        let (endpoint, own_state, sink) =
            (kinesis.url().to_owned(), state.clone(), format!("archive:{}", lake.display()));
        let fleet = Fleet::new(move || {
            let mut command = shardmux(&endpoint, &own_state);
            command.args(["--sink", &sink]);
            command.envs([("SHARDMUX_SINK__ROLL_INTERVAL", "2s"), ("SHARDMUX_SINK__PARTITION", "%Y-%m-%d/%H%M")]);
            command
        });
        Self { fleet, state, lake }
    }

    /// Counts what the archive holds.
    pub fn finish(mut self, written: u64) -> anyhow::Result<()> {
        let troubles = self.fleet.catch_up()?;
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
        println!("archiving fleet, with {troubles}: {lost} lost, {twice} twice");
        ensure!(lost == 0 && twice == 0, "a promise was broken");
        Ok(())
    }
}
