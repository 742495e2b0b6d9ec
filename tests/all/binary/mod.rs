//! The binary as users run it, against the embedded endpoint.

mod admin;
mod archive;
mod client;
mod clients;
mod commands;
mod credentials;
mod edges;
mod exposure;
mod fleet;
mod generations;
mod handlers;
mod http;
#[cfg(feature = "iceberg")]
mod iceberg;
mod identity;
mod imports;
mod kcl_compatibility;
mod lambda_compatibility;
#[cfg(target_os = "linux")]
mod memory;
mod network;
mod on_call;
mod output;
mod page;
mod parked_lines;
mod payloads;
#[cfg(feature = "postgres")]
mod postgres;
mod readers;
mod run;
mod services;
mod settings;
mod settling;
mod slips;
mod state;
mod status;
mod stores;
mod surroundings;
mod upgrades;

use std::ops::{Deref, DerefMut};

use shardmux::emulator::Emulator;

use crate::support::orders::Written;
use crate::support::process::{Process, Site};
use crate::support::receiver::Receiver;

struct World {
    site: Site,
    kinesis: Emulator,
    http: Receiver,
    written: Written,
}

impl World {
    async fn new(shards: usize) -> Self {
        let kinesis = Emulator::start().await.unwrap();
        kinesis.create_stream("orders", shards);
        Self {
            site: Site::new(kinesis.url(), "orders"),
            kinesis,
            http: Receiver::start().await,
            written: Written::default(),
        }
    }

    async fn with_http(shards: usize) -> Self {
        let mut world = Self::new(shards).await;
        world.settings["sink"] = world.http.sink();
        world
    }

    fn write(&mut self, count: usize, keys: usize) {
        for (key, data) in self.written.batch(count, keys).iter() {
            self.kinesis.put("orders", key, data);
        }
    }

    fn put(&mut self, key: &str) {
        self.kinesis.put("orders", key, self.written.next(key).to_string().as_bytes());
    }

    /// A subtask that is ready, and the URL of its admin server.
    async fn with_admin(&self, host: &str) -> (Process, String) {
        let process = self.start(&format!("run --admin {host}:0"));
        process.until_stderr("its state is in").await;
        let port: String = process
            .stderr()
            .split(&format!("listens on {host}:"))
            .nth(1)
            .unwrap()
            .chars()
            .take_while(char::is_ascii_digit)
            .collect();
        let url = format!("http://127.0.0.1:{port}");
        crate::support::until_async("readiness", async || {
            crate::support::receiver::call("GET", &format!("{url}/readyz"), &[], "").await.0 == 200
        })
        .await;
        (process, url)
    }
}

impl Deref for World {
    type Target = Site;

    fn deref(&self) -> &Site {
        &self.site
    }
}

impl DerefMut for World {
    fn deref_mut(&mut self) -> &mut Site {
        &mut self.site
    }
}
