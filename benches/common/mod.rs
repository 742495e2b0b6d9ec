//! What the benchmark and the soak share. Both read `/proc`, so they run on Linux.

use std::path::Path;
use std::process::{Child, Command, Stdio};

use axum::Router;
use axum::serve::ListenerExt;
use tokio::net::TcpListener;

/// A command with dummy credentials for a loopback endpoint.
pub fn command(program: impl AsRef<Path>, endpoint: &str) -> Command {
    let mut command = Command::new(program.as_ref());
    command.env_clear().stdin(Stdio::null()).env("AWS_ENDPOINT_URL", endpoint).env("RUST_LOG", "warn");
    command.envs([("AWS_ACCESS_KEY_ID", "test"), ("AWS_SECRET_ACCESS_KEY", "test")]);
    command.envs([("AWS_REGION", "us-east-1"), ("AWS_EC2_METADATA_DISABLED", "true")]);
    command
}

/// `shardmux run` on the stream `orders`.
pub fn shardmux(endpoint: &str, state: &Path) -> Command {
    run_with(env!("CARGO_BIN_EXE_shardmux"), endpoint, state)
}

/// As [`shardmux`], with any build of it.
pub fn run_with(binary: &str, endpoint: &str, state: &Path) -> Command {
    let mut command = command(binary, endpoint);
    command.args(["run", "--stream", "orders", "--state"]).arg(state);
    command
}

/// A child that is killed when dropped.
pub struct Running(pub Child);

/// A process's user and system time, without that of its children.
pub fn cpu_seconds_of(id: u32) -> anyhow::Result<f64> {
    const TICKS_PER_SECOND: f64 = 100.0;
    let stat = std::fs::read_to_string(format!("/proc/{id}/stat"))?;
    Ok(stat.split(' ').skip(13).take(2).map(str::parse::<f64>).sum::<Result<f64, _>>()? / TICKS_PER_SECOND)
}

/// A field of `/proc/PID/status` that counts kibibytes, in mebibytes.
pub fn mebibytes_of(id: u32, field: &str) -> anyhow::Result<f64> {
    let status = std::fs::read_to_string(format!("/proc/{id}/status"))?;
    let value = status.lines().find_map(|line| line.strip_prefix(field)?.split_whitespace().nth(1));
    Ok(value.unwrap_or_default().parse::<f64>()? / 1024.0)
}

impl Running {
    #[allow(dead_code, reason = "the soak does not ask")]
    pub fn cpu_seconds(&self) -> anyhow::Result<f64> {
        cpu_seconds_of(self.0.id())
    }

    pub fn mebibytes(&self, field: &str) -> anyhow::Result<f64> {
        mebibytes_of(self.0.id(), field)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).ok();
    }
}

/// Serves on a free loopback port, and gives the URL.
pub async fn serve(router: Router) -> std::io::Result<String> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let url = format!("http://{}", listener.local_addr()?);
    tokio::spawn(axum::serve(listener.tap_io(|connection| drop(connection.set_nodelay(true))), router).into_future());
    Ok(url)
}

/// The words after `cargo bench --bench NAME --`.
pub fn arguments() -> Vec<String> {
    std::env::args().skip(1).filter(|word| word != "--bench").collect()
}
