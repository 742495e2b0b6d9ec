//! A throw-away PostgreSQL on loopback. It refuses to run as root, so root's belongs to `nobody`.
#![allow(dead_code, reason = "the tests and the benchmarks each use a part")]

use std::io::Write;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tempfile::TempDir;

pub const PASSWORD: &str = "dummy-hunter2";
const NOBODY: u32 = 65534;

pub struct Postgres {
    pub port: u16,
    folder: TempDir,
    is_root: bool,
    server: Option<Child>,
    pooler: Option<Child>,
}

/// Debian keeps the server's programs off the `PATH`.
fn program(name: &str) -> PathBuf {
    let versions = std::fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
    let folders = versions.map(|version| version.path().join("bin")).chain(["/usr/sbin".into()]);
    folders.map(|folder| folder.join(name)).filter(|path| path.exists()).max().unwrap_or(name.into())
}

fn free_port() -> u16 {
    std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

pub fn url_at(port: u16) -> String {
    format!("postgres://writer:{PASSWORD}@127.0.0.1:{port}/shop")
}

pub fn psql(url: &str, sql: &str) -> Result<String, String> {
    let mut command = Command::new(program("psql"));
    command.args(["-XAtqw", "-vON_ERROR_STOP=1", url]).env_clear().env("PGCLIENTENCODING", "UTF8").env("PGTZ", "UTC");
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(sql.as_bytes()).ok();
    let output = child.wait_with_output().unwrap();
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).trim_end().to_owned();
    if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
}

fn wait_until_it_answers(url: &str) {
    let began = Instant::now();
    while let Err(error) = psql(url, "SELECT") {
        assert!(began.elapsed() < Duration::from_mins(1), "{error}");
        std::thread::sleep(Duration::from_millis(50));
    }
}

impl Postgres {
    /// It has the database `shop`, whose owner `writer` is no superuser.
    pub fn start() -> Self {
        let folder = tempfile::tempdir_in("/tmp").unwrap();
        let is_root = folder.path().metadata().unwrap().uid() == 0;
        let mut this = Self { port: free_port(), folder, is_root, server: None, pooler: None };
        this.hand_over(this.folder.path());
        this.write_file("password", PASSWORD);
        let flags = ["--username=admin", "--pwfile=password", "--auth=scram-sha-256", "--encoding=UTF8", "--no-sync"];
        let outcome = this.command("initdb").args(flags).arg("data").status();
        assert!(outcome.expect("install the package postgresql").success());
        this.resume();
        this.as_admin(&format!("CREATE ROLE writer LOGIN PASSWORD '{PASSWORD}'; CREATE DATABASE shop OWNER writer"));
        this
    }

    fn hand_over(&self, path: &Path) {
        if self.is_root {
            chown(path, Some(NOBODY), Some(NOBODY)).unwrap();
        }
    }

    fn command(&self, name: &str) -> Command {
        let mut command = Command::new(program(name));
        command
            .current_dir(&self.folder)
            .env("LC_ALL", "C")
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        if self.is_root {
            command.uid(NOBODY).gid(NOBODY);
        }
        command
    }

    pub fn write_file(&self, name: &str, text: &str) {
        let path = self.folder.path().join(name);
        std::fs::write(&path, text).unwrap();
        std::fs::set_permissions(&path, PermissionsExt::from_mode(0o600)).unwrap();
        self.hand_over(&path);
    }

    pub fn resume(&mut self) {
        let flags = ["-D", "data", "-h", "127.0.0.1", "-k", "", "-p", &self.port.to_string()];
        self.server = Some(self.command("postgres").args(flags).spawn().unwrap());
        wait_until_it_answers(&self.admin_url());
    }

    /// It stops without a checkpoint.
    pub fn crash(&mut self) {
        if let Some(mut server) = self.server.take() {
            kill(Pid::from_raw(server.id() as i32), Signal::SIGQUIT).ok();
            server.wait().ok();
        }
    }

    pub fn process_id(&self) -> u32 {
        self.server.as_ref().unwrap().id()
    }

    /// Gives the URL of a PgBouncer in transaction mode, whose clients share two sessions.
    pub fn start_pooler(&mut self) -> String {
        let port = free_port();
        self.write_file("users", &format!("\"writer\" \"{PASSWORD}\"\n"));
        let settings = format!(
            "[databases]\nshop = host=127.0.0.1 port={}\n[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\n\
             unix_socket_dir =\nauth_type = scram-sha-256\nauth_file = users\npool_mode = transaction\n\
             default_pool_size = 2\nserver_round_robin = 1\n",
            self.port
        );
        self.write_file("pooler.ini", &settings);
        self.pooler = Some(self.command("pgbouncer").arg("pooler.ini").spawn().expect("install the package pgbouncer"));
        wait_until_it_answers(&url_at(port));
        url_at(port)
    }

    fn admin_url(&self) -> String {
        format!("postgres://admin:{PASSWORD}@127.0.0.1:{}/postgres", self.port)
    }

    pub fn url(&self) -> String {
        url_at(self.port)
    }

    #[track_caller]
    pub fn as_admin(&self, sql: &str) -> String {
        psql(&self.admin_url(), sql).unwrap()
    }

    /// Gives a line for each row, with `|` between its values.
    #[track_caller]
    pub fn sql(&self, sql: &str) -> String {
        psql(&self.url(), sql).unwrap()
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        if let Some(pooler) = &mut self.pooler {
            pooler.kill().and_then(|()| pooler.wait()).ok();
        }
        self.crash();
    }
}
