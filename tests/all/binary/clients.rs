//! AWS's own clients as children. `tests/clients/install.sh` installs them, and says how to run these.

use std::path::PathBuf;

use serde_json::{Value, json};

use super::World;
use crate::support::process::Process;

fn installed(name: &str) -> PathBuf {
    [env!("CARGO_MANIFEST_DIR"), "target/clients", name].iter().collect()
}

fn ours(name: &str) -> PathBuf {
    [env!("CARGO_MANIFEST_DIR"), name].iter().collect()
}

impl World {
    /// Two shards of which one is split, with an aggregate among the records.
    async fn for_client(sink: Value) -> Self {
        let mut world = Self::new(2).await;
        world.settings["sink"] = sink;
        world.write(100, 10);
        let parts = world.written.batch(5, 1);
        world.kinesis.put("orders", "k0", &crate::support::orders::aggregate(&parts));
        world.kinesis.split("orders", 0);
        world.write(100, 10);
        world
    }

    async fn run_client(&self) -> String {
        let mut command = self.command("run --until-caught-up");
        command.env("PATH", std::env::var_os("PATH").unwrap()).env("NODE_PATH", installed("node_modules"));
        command.env("PYTHONPATH", ours("tests/clients")).env("PYTHONDONTWRITEBYTECODE", "1");
        Process::start(&mut command).exits(0).await.stderr()
    }
}

#[tokio::test]
#[ignore = "needs the real clients: run tests/clients/install.sh"]
async fn the_python_sample_of_aws_checkpoints_all() {
    let world =
        World::for_client(json!({"type": "kcl", "command": [installed("python/bin/sample_kclpy_app.py")]})).await;
    let log = world.run_client().await;
    assert!(!log.contains("WARN") && !log.contains("Traceback"), "{log}");
    let lines_run = world.succeeds("run --until-caught-up --sink stdout").await;
    assert_eq!(lines_run.pairs(), []);
    assert_eq!(world.json("state show --json").await["shards"][0]["ended"], true);
}

#[tokio::test]
#[ignore = "needs the real clients: run tests/clients/install.sh"]
async fn a_node_processor_gets_each_record_once() {
    let mut world =
        World::for_client(json!({"type": "kcl", "command": ["node", ours("tests/clients/processor.js")]})).await;
    world.run_client().await;
    world.write(50, 10);
    let log = world.run_client().await;
    assert!(!log.contains("WARN"), "{log}");
    world.written.assert_once_in_order(&world.handled());
}

#[tokio::test]
#[ignore = "needs the real clients: run tests/clients/install.sh"]
async fn powertools_reports_a_bad_record_and_only_its_key_is_parked() {
    let command = json!([installed("python/bin/python"), "-m", "awslambdaric", "powertools_handler.handle"]);
    let mut world = World::for_client(json!({"type": "lambda", "command": command, "retry_interval": "10ms"})).await;
    world.settings["dmux"] = json!({"sideline": {"retries": 2}});
    world.run_client().await;
    let parked = world.succeeds("sideline list --json").await.saying(&["BatchProcessingError"]).pairs();
    assert_eq!(parked, (7..20).map(|n| ("k3".into(), n)).collect::<Vec<_>>());
    world.written.assert_complete(&[world.handled(), parked].concat());
}
