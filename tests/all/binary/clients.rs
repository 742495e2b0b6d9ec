//! AWS's own clients as children, and readers of an archive. `tests/clients/install.sh` installs them, and says how to run these.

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
    world.succeeds("state switch-sink --sink stdout --yes").await;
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

#[tokio::test]
#[ignore = "needs tests/clients/install.sh"]
async fn pyarrow_and_duckdb_read_each_record_of_an_archive_once_after_a_crash() {
    let kinds = [
        ("json", "zstd"),
        ("json", "gzip"),
        ("raw", "zstd"),
        ("raw", "gzip"),
        ("parquet", "zstd"),
        ("parquet", "gzip"),
        ("parquet", "none"),
    ];
    for (format, compression) in kinds {
        let mut sink =
            json!({"format": format, "compression": compression, "partition": "dt=%Y-%m-%d/place={/region}"});
        if format == "parquet" {
            let types =
                [("n", "int64"), ("region", "string"), ("price", "double"), ("paid", "boolean"), ("time", "timestamp")];
            sink["columns"] =
                types.map(|(name, kind)| json!({"name": name, "pointer": format!("/{name}"), "type": kind})).into();
        }
        let mut world = World::with_archive(2, sink).await;
        let put = |world: &World, n: u64| {
            let price = if n == 7 && format == "parquet" { json!("free") } else { json!(1.5) };
            let order = json!({"n": n, "region": "e/u", "price": price, "paid": true, "time": 1_700_000_000, "note": "x".repeat(9000)});
            world.kinesis.put("orders", &n.to_string(), order.to_string().as_bytes());
        };
        for n in 0..100 {
            put(&world, n);
        }
        world.archive_and_crash().await;
        for n in 100..200 {
            put(&world, n);
        }
        world.succeeds("run --until-caught-up").await;

        let mut read = std::process::Command::new(installed("python/bin/python"));
        read.arg(ours("tests/clients/read_archive.py")).arg(world.path("lake")).arg(if format == "parquet" {
            format
        } else {
            "json"
        });
        let read = Process::start(read.stdout(std::process::Stdio::piped())).exits(0).await;
        assert_eq!(read.lines().len(), 2);
        for found in read.lines() {
            let context = format!("{format} {compression} {}", found["reader"]);
            let mut rows = found["rows"].as_array().unwrap().clone();
            let number = |row: &Value| row["n"].as_u64().or_else(|| row["key"].as_str()?.parse().ok()).unwrap();
            rows.sort_by_key(number);
            assert!(rows.iter().map(number).eq(0..200), "{context}");
            assert_eq!(rows[0]["place"], "e/u", "{context}");
            if format == "parquet" {
                let [sixth, seventh] = [&rows[6], &rows[7]];
                assert_eq!(
                    json!([sixth["price"], sixth["paid"], sixth["region"], seventh["price"]]),
                    json!([1.5, true, "e/u", null])
                );
                assert!(sixth["time"].as_str().unwrap().starts_with("2023-11-14 22:13:20"), "{context}");
                assert_eq!(crate::support::orders::number(seventh["data"].as_str().unwrap().as_bytes()), 7);
                assert!(
                    found["types"]["data"] == "binary"
                        && found["types"]["timestamp"].as_str().unwrap().starts_with("timestamp")
                );
            }
        }
    }
}

#[tokio::test]
#[ignore = "needs tests/clients/install.sh"]
async fn pyarrow_reads_the_nested_columns_that_schema_prints() {
    let mut world = World::with_archive(1, json!({"format": "parquet", "partition": "all"})).await;
    let records = [
        r#"{"day": "2024-03-05", "big": -9007199254740993.5, "lines": [{"n": [1, null], "m": {"a:b": 1}}, null, {"n": []}]}"#,
        r#"{"lines": []}"#,
        r#"{"lines": [{"m": {}}, {"m": {"c": 2, "d": null}}]}"#,
    ];
    for data in records {
        world.kinesis.put("orders", "k", data.as_bytes());
    }
    let printed: serde_json::Value = toml::from_str(&world.succeeds("schema orders").await.stdout()).unwrap();
    world.settings["sink"]["columns"] = printed["sink"]["columns"].clone();
    world.kinesis.put("orders", "k", br#"{"day": "soon"}"#);
    world.succeeds("run --until-caught-up").await.saying(&["column \"day\""]);

    let script = "import json, sys, pyarrow.parquet as p
print(json.dumps([list(row.values()) for row in p.read_table(sys.argv[1]).select(['day', 'big', 'lines']).to_pylist()], default=str))";
    let python = concat!(env!("CARGO_MANIFEST_DIR"), "/target/clients/python/bin/python");
    let output = std::process::Command::new(python).args(["-c", script]).arg(world.path("lake/all")).output().unwrap();
    let expected = json!([
        ["2024-03-05", "-9007199254740993.5", [{"n": [1, null], "m": [["a:b", 1]]}, null, {"n": [], "m": null}]],
        [null, null, []],
        [null, null, [{"n": null, "m": []}, {"n": null, "m": [["c", 2], ["d", null]]}]],
        [null, null, null],
    ]);
    assert_eq!(serde_json::from_slice(&output.stdout).ok(), Some(expected), "{output:?}");
}
