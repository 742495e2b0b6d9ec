//! A Kinesis and DynamoDB Streams endpoint on loopback that the real AWS SDK talks to, for demos and tests.
//!
//! It keeps all in memory and checks no signature. The methods that set it up panic on a stream or shard it lacks.
//!
//! ```
//! use shardmux::emulator::Emulator;
//!
//! # tokio::runtime::Runtime::new().unwrap().block_on(async {
//! let kinesis = Emulator::start().await?;
//! kinesis.create_stream("orders", 2);
//! kinesis.put("orders", "customer-7", b"one order");
//! assert!(kinesis.url().starts_with("http://127.0.0.1:"));
//! # Ok::<(), std::io::Error>(())
//! # }).unwrap();
//! ```

mod behaviour;
mod control;
mod fanout;
mod reading;
mod server;
mod service;
mod streams;
mod wire;

use std::io;
use std::net::Ipv4Addr;
use std::sync::Arc;

use aws_config::{BehaviorVersion, Region, SdkConfig};
use aws_credential_types::Credentials;
use aws_credential_types::provider::SharedCredentialsProvider;
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;

pub use self::behaviour::{Call, Fault, Limits};
use self::service::Service;
use self::streams::{Stream, World};

/// The running endpoint. Dropping it stops it.
pub struct Emulator {
    service: Arc<Service>,
    url: String,
    _server: AbortOnDropHandle<io::Result<()>>,
}

impl Emulator {
    /// Serves on a free loopback port.
    pub async fn start() -> io::Result<Self> {
        Self::start_on(0).await
    }

    /// Serves on this loopback port.
    pub async fn start_on(port: u16) -> io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await?;
        let service = Arc::<Service>::default();
        let url = format!("http://{}", listener.local_addr()?);
        Ok(Self {
            url,
            _server: AbortOnDropHandle::new(tokio::spawn(server::serve(listener, service.clone()))),
            service,
        })
    }

    /// The value for `AWS_ENDPOINT_URL`.
    pub fn url(&self) -> &str {
        &self.url
    }

    /// This endpoint in `us-east-1`, with dummy credentials.
    pub fn sdk_config(&self) -> SdkConfig {
        Self::sdk_config_for(self.url())
    }

    /// The same for an emulator in another process, by its [`url`](Self::url).
    pub fn sdk_config_for(url: &str) -> SdkConfig {
        let credentials = SharedCredentialsProvider::new(Credentials::new("test", "test", None, None, "emulator"));
        let config = SdkConfig::builder().behavior_version(BehaviorVersion::latest()).region(Region::new("us-east-1"));
        config.endpoint_url(url).credentials_provider(credentials).build()
    }

    fn change<R>(&self, change: impl FnOnce(&mut World) -> Result<R, wire::Refusal>) -> R {
        let outcome = change(&mut self.service.world.lock());
        self.service.changed.notify_waiters();
        outcome.unwrap_or_else(|refusal| panic!("{}: {}", refusal.code, refusal.message))
    }

    /// Creates a Kinesis stream, in place of any of that name, and gives its ARN.
    pub fn create_stream(&self, name: &str, shards: usize) -> String {
        self.change(|world| Ok(world.create(Stream::new(name, shards, false))))
    }

    /// Creates the stream of a DynamoDB table, and gives its ARN.
    pub fn create_table_stream(&self, table: &str, shards: usize) -> String {
        self.change(|world| Ok(world.create(Stream::new(table, shards, true))))
    }

    /// Whether there is a stream of this name.
    pub fn has_stream(&self, name: &str) -> bool {
        self.service.world.lock().streams.contains_key(name)
    }

    /// Deletes a stream.
    pub fn delete_stream(&self, name: &str) {
        self.change(|world| world.stream(name).map(drop).map(|()| drop(world.streams.remove(name))));
    }

    /// Adds a record to the open shard of its key, and gives its sequence number.
    ///
    /// In a table's stream it is a change of the item `{"id": key}` whose new image has `data` as its attribute `data`.
    pub fn put(&self, stream: &str, key: &str, data: &[u8]) -> String {
        self.change(|world| Ok(world.stream(stream)?.put(None, Some(key), data, streams::now())?.1))
    }

    /// Adds a record to a shard, counted in order of creation, with any key or none and any arrival time.
    pub fn put_in_shard(
        &self,
        stream: &str,
        shard: usize,
        key: Option<&str>,
        data: &[u8],
        arrival: Option<i64>,
    ) -> String {
        self.change(|world| {
            Ok(world.stream(stream)?.put(Some(shard), key, data, arrival.unwrap_or_else(streams::now))?.1)
        })
    }

    /// Splits a shard in the middle.
    pub fn split(&self, stream: &str, shard: usize) {
        self.change(|world| world.stream(stream)?.split(shard, None));
    }

    /// Merges two neighbouring shards.
    pub fn merge(&self, stream: &str, shard: usize, adjacent: usize) {
        self.change(|world| world.stream(stream)?.merge(&[shard, adjacent]));
    }

    /// Closes a shard and gives it one child, as DynamoDB does every few hours.
    pub fn roll_over(&self, stream: &str, shard: usize) {
        self.change(|world| world.stream(stream)?.merge(&[shard]));
    }

    /// Hides a shard, as if it had expired or were not listed yet, or shows it again.
    pub fn set_listed(&self, stream: &str, shard: usize, is_listed: bool) {
        self.change(|world| world.stream(stream).map(|stream| stream.shards[shard].is_listed = is_listed));
    }

    /// Lets the records that a shard now has expire.
    pub fn trim(&self, stream: &str, shard: usize) {
        self.change(|world| {
            world.stream(stream).map(|stream| stream.shards[shard].trimmed = stream.shards[shard].records.len())
        });
    }

    /// Leaves a shard listed, while every other call says that it does not exist.
    pub fn lose_shard(&self, stream: &str, shard: usize) {
        self.change(|world| world.stream(stream).map(|stream| stream.shards[shard].is_gone = true));
    }

    /// Makes each new iterator of a shard give so many empty pages before its records.
    pub fn set_empty_pages(&self, stream: &str, shard: usize, pages: u32) {
        self.change(|world| world.stream(stream).map(|stream| stream.shards[shard].empty_pages = pages));
    }

    /// Disables a table's stream, which closes its shards.
    pub fn disable_table_stream(&self, table: &str) {
        self.change(|world| world.stream(table).map(Stream::disable));
    }

    /// Expires every iterator handed out so far.
    pub fn expire_iterators(&self) {
        self.service.world.lock().iterator_epoch += 1;
    }

    /// Changes the limits.
    pub fn limit(&self, change: impl FnOnce(&mut Limits)) {
        change(&mut self.service.world.lock().limits);
    }

    /// Shows each call to `hook`, in place of any earlier hook. It may make the call fail.
    pub fn on_call(&self, hook: impl FnMut(&Call) -> Option<Fault> + Send + 'static) {
        *self.service.hook.lock() = Some(Box::new(hook));
    }
}

impl std::fmt::Debug for Emulator {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Emulator").field(&self.url).finish()
    }
}
