//! The built binary as a process, with dummy credentials and a loopback endpoint.

use std::io::{BufRead, BufReader, Read};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::thread::JoinHandle;

use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, waitpid};
use nix::unistd::Pid;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::orders::{Pair, number};
use super::until;

/// A folder, an endpoint and the settings that commands are run with.
pub struct Site {
    folder: TempDir,
    endpoint: String,
    pub settings: Value,
    /// Added to each command's environment.
    pub variables: Vec<(&'static str, String)>,
}

impl Site {
    pub fn new(endpoint: &str, stream: &str) -> Self {
        let settings = json!({
            "state": "state",
            "source": {"streams": [stream], "poll_interval": "20ms", "discovery_interval": "300ms"},
            "snapshots": {"interval": "200ms"},
            "watermarks": {"interval": "50ms"},
        });
        Self { folder: TempDir::new().unwrap(), endpoint: endpoint.into(), settings, variables: Vec::new() }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Without the settings. `words` are split at spaces.
    pub fn bare(&self, words: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_shardmux"));
        command.args(words.split_whitespace()).current_dir(&self.folder).env_clear().env("HOME", self.folder.path());
        command.envs([
            ("AWS_ACCESS_KEY_ID", "test"),
            ("AWS_SECRET_ACCESS_KEY", "dummy-secret"),
            ("AWS_REGION", "us-east-1"),
        ]);
        command.envs([("AWS_ENDPOINT_URL", &*self.endpoint), ("AWS_EC2_METADATA_DISABLED", "true")]);
        command.envs(self.variables.clone());
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    pub fn command(&self, words: &str) -> Command {
        let (mut command, config) =
            (self.bare(words), tempfile::Builder::new().suffix(".json").tempfile_in(&self.folder).unwrap());
        serde_json::to_writer(&config, &self.settings).unwrap();
        command.arg("--config").arg(config.keep().unwrap().1);
        command
    }

    pub fn start(&self, words: &str) -> Process {
        Process::start(&mut self.command(words))
    }

    pub fn subtask(&self, index: u32, parallelism: u32, flags: &str) -> Process {
        self.start(&format!("run --subtask-index {index} --parallelism {parallelism} {flags}"))
    }

    pub async fn succeeds(&self, words: &str) -> Process {
        self.start(words).exits(0).await
    }

    pub async fn json(&self, words: &str) -> Value {
        self.succeeds(words).await.lines().remove(0)
    }

    /// The records that the children of a KCL or Lambda sink have handled.
    pub fn handled(&self) -> Vec<Pair> {
        super::children::journal(&self.path("journal"), "record")
    }

    /// Waits until the live members of a fleet run so many indexes each, in ascending order.
    pub async fn until_shares(&self, expected: &[usize]) {
        let is_shared = async || {
            let status = self.succeeds("status --json").await.lines().remove(0);
            let members = status["members"].as_array().unwrap().iter();
            let mut shares: Vec<_> = members.map(|member| member["subtasks"].as_array().unwrap().len()).collect();
            shares.sort_unstable();
            shares == expected
        };
        super::until_async(&format!("shares of {expected:?}"), is_shared).await;
    }

    /// Runs all subtasks until they are caught up, and gives what each printed.
    pub async fn catch_up(&self, parallelism: u32) -> Vec<Vec<Pair>> {
        let subtasks = (0..parallelism).map(|index| self.subtask(index, parallelism, "--until-caught-up"));
        futures_util::future::join_all(subtasks.map(async |subtask| subtask.exits(0).await.pairs())).await
    }
}

#[cfg(target_os = "linux")]
const RELEASE_CODE_MEBIBYTES: usize = 24;

type Text = Arc<Mutex<String>>;

/// It is killed when dropped.
pub struct Process {
    pub child: Child,
    stdout: Text,
    stderr: Text,
    readers: Vec<JoinHandle<()>>,
}

fn collect(pipe: impl Read + Send + 'static, text: Text) -> JoinHandle<()> {
    std::thread::spawn(move || {
        let (mut pipe, mut line) = (BufReader::new(pipe), String::new());
        while pipe.read_line(&mut line).is_ok() && line.ends_with('\n') {
            text.lock().extend(line.drain(..));
        }
    })
}

impl Process {
    pub fn start(command: &mut Command) -> Self {
        let (mut child, stdout, stderr) = (command.spawn().unwrap(), Text::default(), Text::default());
        let readers = [
            child.stdout.take().map(|pipe| collect(pipe, stdout.clone())),
            child.stderr.take().map(|pipe| collect(pipe, stderr.clone())),
        ];
        Self { child, stdout, stderr, readers: readers.into_iter().flatten().collect() }
    }

    pub fn stdout(&self) -> String {
        self.stdout.lock().clone()
    }

    pub fn stderr(&self) -> String {
        self.stderr.lock().clone()
    }

    pub fn lines(&self) -> Vec<Value> {
        self.stdout.lock().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    pub fn of_type(&self, kind: &str) -> Vec<Value> {
        self.lines().into_iter().filter(|line| line["type"] == kind).collect()
    }

    pub fn pairs(&self) -> Vec<Pair> {
        self.of_type("record").iter().map(pair_of_line).collect()
    }

    pub async fn until_stdout(&self, words: &str) {
        until(words, || self.stdout.lock().contains(words)).await;
    }

    pub async fn until_stderr(&self, words: &str) {
        until(words, || self.stderr.lock().contains(words)).await;
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.child.id() as i32), signal).unwrap();
    }

    #[cfg(target_os = "linux")]
    pub fn peak_mebibytes(&self) -> usize {
        self.try_peak_mebibytes().unwrap()
    }

    /// None once it has exited. An unoptimized binary maps over 50 MiB of code, so only as much counts as a release has.
    #[cfg(target_os = "linux")]
    pub fn try_peak_mebibytes(&self) -> Option<usize> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.child.id())).ok()?;
        let mebibytes =
            |field| Some(status.split_once(field)?.1.split_whitespace().next()?.parse::<usize>().ok()? >> 10);
        Some(mebibytes("VmHWM:")? - mebibytes("RssFile:")?.saturating_sub(RELEASE_CODE_MEBIBYTES))
    }

    /// The kernel ends the process in the middle of the first file that grows past `bytes`.
    #[cfg(target_os = "linux")]
    pub fn die_on_writing_past(&self, bytes: u64) {
        let id = self.child.id() as i32;
        rlimit::prlimit(id, rlimit::Resource::CORE, Some((0, 0)), None).unwrap();
        rlimit::prlimit(id, rlimit::Resource::FSIZE, Some((bytes, bytes)), None).unwrap();
    }

    /// Waits until a signal has ended it.
    #[cfg(target_os = "linux")]
    pub async fn dies(mut self) {
        assert_eq!(self.ended().await, None, "{}", self.stderr());
    }

    /// Returns once every thread stands still.
    pub fn freeze(&self) {
        self.signal(Signal::SIGSTOP);
        waitpid(Pid::from_raw(self.child.id() as i32), Some(WaitPidFlag::WUNTRACED)).unwrap();
    }

    async fn ended(&mut self) -> Option<i32> {
        until("the exit", || {
            self.child.try_wait().unwrap().is_some() && self.readers.iter().all(JoinHandle::is_finished)
        })
        .await;
        self.child.wait().unwrap().code()
    }

    pub async fn exits(mut self, code: i32) -> Self {
        assert_eq!(
            self.ended().await,
            Some(code),
            "{}{}",
            self.stderr(),
            self.stdout().chars().take(1000).collect::<String>()
        );
        self
    }

    pub async fn stop(self) -> Self {
        self.signal(Signal::SIGTERM);
        self.exits(0).await
    }

    pub async fn kill(mut self) -> Self {
        self.signal(Signal::SIGKILL);
        self.ended().await;
        self
    }

    #[track_caller]
    pub fn saying(self, words: &[&str]) -> Self {
        let output = self.stderr() + &self.stdout();
        for words in words.iter() {
            assert!(output.contains(words), "no {words:?} in:\n{output}");
        }
        self
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).ok();
    }
}

pub fn pair_of_line(line: &Value) -> Pair {
    (line["key"].as_str().unwrap_or_default().into(), number(line["data"].as_str().unwrap().as_bytes()))
}
