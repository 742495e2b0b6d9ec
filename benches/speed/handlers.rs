//! The KCL and Lambda sinks with AWS's Python clients, whose handlers do nothing. `tests/clients/install.sh` installs them.

use std::path::Path;
use std::time::Instant;

use anyhow::ensure;
use nix::sys::wait::{Id, WaitPidFlag, waitid};
use nix::unistd::Pid;
use serde_json::json;

use crate::common::{Running, shardmux};
use crate::contest::settled_records;
use crate::feeder::{Data, Feeder};
use crate::throughput::LARGE;

pub fn python_children() -> anyhow::Result<()> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let python = root.join("target/clients/python/bin/python");
    ensure!(python.exists(), "run tests/clients/install.sh first");
    let data = Data { records: 400_000, ..LARGE };
    let feeder = Feeder::start(data)?;
    println!();
    for (sink, words) in
        [("kcl", &["-m", "idle_children"][..]), ("lambda", &["-m", "awslambdaric", "idle_children.handle"])]
    {
        let state = tempfile::tempdir()?;
        let mut command = shardmux(&feeder.addresses.http, state.path());
        command.arg("--until-caught-up").env("SHARDMUX_SOURCE__POLL_INTERVAL", "0").env("SHARDMUX_SINK__TYPE", sink);
        command.env("SHARDMUX_SINK__COMMAND", json!([&[&*python.to_string_lossy()], words].concat()).to_string());
        command.env("PYTHONPATH", root.join("benches/speed")).env("PYTHONDONTWRITEBYTECODE", "1");
        let began = Instant::now();
        let running = Running(command.spawn()?);
        // Until it is reaped, `/proc` has its own time apart from its children's.
        waitid(Id::Pid(Pid::from_raw(running.0.id() as i32)), WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT)?;
        let seconds = began.elapsed().as_secs_f64();
        let own_seconds = running.cpu_seconds()?;
        ensure!(settled_records(state.path())? >= data.records, "records are missing");
        println!(
            "{sink}: {:.0} records of 1 KiB a second; shardmux takes {:.1} µs for each, and {:.2} cores",
            data.records as f64 / seconds,
            own_seconds * 1e6 / data.records as f64,
            own_seconds / seconds
        );
    }
    Ok(())
}
