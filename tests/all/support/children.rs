//! A KCL processor and a Lambda handler. Each is this test binary again, started to run one ignored test.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::orders::{Pair, number};

#[derive(Default, Deserialize, Serialize)]
pub struct Plan {
    /// The processor checkpoints only at these, and not when it is closed.
    pub only_checkpoints: Option<Vec<Pair>>,
    /// The child exits at these, once each.
    pub dies_at: Vec<Pair>,
    pub hangs_at: Vec<Pair>,
    /// The handler reports these, until a file `cured` exists.
    pub refuses: Vec<Pair>,
    /// The child takes up its work only once a file `go` exists.
    pub starts_late: bool,
    /// One in so many records makes the child exit, or the handler fail in some way.
    pub frailty: Option<u32>,
    /// The processor knows `shutdown` in place of `shardEnded` and `leaseLost`, and writes sequences as numbers.
    pub is_of_kcl_1: bool,
}

impl Plan {
    /// `kind` is `kcl` or `lambda`.
    pub fn sink(&self, kind: &str) -> Value {
        let test = format!("support::children::{kind}");
        let plan = json!(self).to_string();
        json!({"type": kind, "command": [std::env::current_exe().unwrap(), "--exact", test, "--ignored", "--nocapture", "--skip", plan]})
    }

    fn given() -> Option<Self> {
        let plan: Self = serde_json::from_str(&std::env::args().next_back()?).ok()?;
        let variables: BTreeMap<_, _> =
            std::env::vars().filter(|(name, _)| name.starts_with("AWS_") || name == "TZ").collect();
        note(json!({"started": variables}));
        while plan.starts_late && !Path::new("go").exists() {
            std::thread::sleep(std::time::Duration::from_millis(10));
        }
        Some(plan)
    }

    fn strikes(&self) -> bool {
        self.frailty.is_some_and(|one_in| fastrand::u32(..one_in) == 0)
    }

    fn handle(&self, pair: &Pair) {
        let is_first_time = |what: &str| std::fs::File::create_new(format!("{what}-{}-{}", pair.0, pair.1)).is_ok();
        if self.strikes() || (self.dies_at.contains(pair) && is_first_time("died")) {
            std::process::exit(7);
        }
        if self.hangs_at.contains(pair) && is_first_time("hung") {
            note(json!({"hung": std::process::id()}));
            std::thread::sleep(std::time::Duration::from_secs(100));
        }
        note(json!({"record": pair}));
    }
}

fn note(entry: Value) {
    let mut journal = std::fs::File::options().create(true).append(true).open("journal").unwrap();
    journal.write_all(format!("{entry}\n").as_bytes()).unwrap();
}

/// The entries of one kind that the children have noted in `path`.
pub fn journal<T: serde::de::DeserializeOwned>(path: &Path, kind: &str) -> Vec<T> {
    let text = std::fs::read_to_string(path).unwrap_or_default();
    let entries = text.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok()?.get(kind).cloned());
    entries.map(|entry| serde_json::from_value(entry).unwrap()).collect()
}

fn pair_of(record: &Value) -> Pair {
    let data = base64_simd::STANDARD.decode_to_vec(record["data"].as_str().unwrap()).unwrap();
    (record["partitionKey"].as_str().unwrap().into(), number(&data))
}

#[test]
#[ignore = "it is a child of other tests"]
fn kcl() {
    let Some(plan) = Plan::given() else { return };
    let mut messages = std::io::stdin().lines().map(|line| serde_json::from_str::<Value>(&line.unwrap()).unwrap());
    while let Some(message) = messages.next() {
        let unknown: &[_] = if plan.is_of_kcl_1 { &["shardEnded", "leaseLost"] } else { &["shutdown"] };
        assert!(!unknown.contains(&message["action"].as_str().unwrap()));
        let mut checkpoint = |at: &Value| {
            let (sequence, part) = (&at["sequenceNumber"], &at["subSequenceNumber"]);
            if plan.is_of_kcl_1 {
                println!("\n{{\"action\": \"checkpoint\", \"checkpoint\": {}}}", sequence.as_str().unwrap_or("null"));
            } else {
                println!(
                    "\n{}",
                    json!({"action": "checkpoint", "sequenceNumber": sequence, "subSequenceNumber": part})
                );
            }
            note(json!({"checkpoint": messages.next().unwrap()["error"]}));
        };
        note(json!({"action": message["action"]}));
        for record in message["records"].as_array().into_iter().flatten() {
            plan.handle(&pair_of(record));
            if plan.only_checkpoints.as_ref().map_or(fastrand::u8(..20) == 0, |only| only.contains(&pair_of(record))) {
                checkpoint(record);
            }
        }
        if plan.only_checkpoints.is_none() && message["action"] != "processRecords" {
            checkpoint(&Value::Null);
        }
        println!("\n{}\n{}", json!(["status", "ok"]), json!(["checkpoint"]));
        println!("stray \x1b[31m output\n{}", json!({"action": "status", "responseFor": message["action"]}));
    }
}

/// Gives the reply's request id and body.
fn call_runtime(method: &str, path: &str, body: &str) -> (String, String) {
    let mut socket = TcpStream::connect(std::env::var("AWS_LAMBDA_RUNTIME_API").unwrap()).unwrap();
    let head = format!(
        "{method} /2018-06-01/runtime/invocation/{path} HTTP/1.1\r\nconnection: close\r\ncontent-length: {}",
        body.len()
    );
    socket.write_all(format!("{head}\r\n\r\n{body}").as_bytes()).unwrap();
    let mut reply = BufReader::new(socket);
    let head: Vec<_> = reply.by_ref().lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
    if let Some(trace) = head.iter().find_map(|line| line.strip_prefix("Lambda-Runtime-Trace-Id: ")) {
        note(json!({"trace": trace}));
    }
    let id = head.iter().find_map(|line| line.strip_prefix("Lambda-Runtime-Aws-Request-Id: ")).unwrap_or_default();
    (id.into(), std::io::read_to_string(reply).unwrap())
}

#[test]
#[ignore = "it is a child of other tests"]
fn lambda() {
    let Some(plan) = Plan::given() else { return };
    loop {
        let (id, event) = call_runtime("GET", "next", "");
        if plan.strikes() {
            call_runtime("POST", &format!("{id}/error"), r#"{"errorType": "ValueError", "errorMessage": "no"}"#);
            continue;
        }
        let event: Value = serde_json::from_str(&event).unwrap();
        note(json!({"event": event}));
        let mut failures = Vec::new();
        for record in event["Records"].as_array().unwrap().iter().map(|record| &record["kinesis"]) {
            if plan.strikes() || (plan.refuses.contains(&pair_of(record)) && !Path::new("cured").exists()) {
                failures.push(json!({"itemIdentifier": record["sequenceNumber"]}));
                break;
            }
            plan.handle(&pair_of(record));
        }
        call_runtime("POST", &format!("{id}/response"), &json!({"batchItemFailures": failures}).to_string());
    }
}
