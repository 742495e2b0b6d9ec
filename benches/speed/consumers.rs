//! The consumers that are not the binary. Each prints how much it took.

use std::hint::black_box;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use aws_sdk_kinesis::Client;
use aws_sdk_kinesis::types::ShardIteratorType;
use axum::body::Bytes;
use http_body_util::{BodyExt, Full};
use hyper_util::rt::TokioExecutor;
use shardmux::dmux::{Dmux, DmuxSettings, Failure, Sink};
use shardmux::{Fetcher, Record, SourceSettings, StateStore};
use tokio::task::JoinSet;

/// The SDK's own loop, which only touches each record. As the floor it drops each body unread instead.
pub async fn bare(is_floor: bool) -> anyhow::Result<()> {
    let (client, mut shards) = (Client::new(&aws_config::load_from_env().await), JoinSet::new());
    for shard in client.list_shards().stream_name("orders").send().await?.shards() {
        let start = client.get_shard_iterator().stream_name("orders").shard_id(shard.shard_id());
        let iterator = start.shard_iterator_type(ShardIteratorType::TrimHorizon).send().await?.shard_iterator;
        if is_floor {
            shards.spawn(drop_bodies(iterator))
        } else {
            shards.spawn(touch_records(client.clone(), iterator))
        };
    }
    println!("{}", shards.join_all().await.into_iter().sum::<anyhow::Result<usize>>()?);
    Ok(())
}

async fn touch_records(client: Client, mut iterator: Option<String>) -> anyhow::Result<usize> {
    let mut count = 0;
    while let Some(current) = iterator {
        let page = client.get_records().shard_iterator(current).send().await?;
        for record in page.records() {
            black_box((record.partition_key(), record.data()));
            count += 1;
        }
        iterator = page.next_shard_iterator;
    }
    Ok(count)
}

async fn drop_bodies(mut iterator: Option<String>) -> anyhow::Result<usize> {
    let (client, url) = (
        hyper_util::client::legacy::Client::builder(TokioExecutor::new()).build_http(),
        std::env::var("AWS_ENDPOINT_URL")?,
    );
    while let Some(current) = iterator.take() {
        let request = Full::new(Bytes::from(format!(r#"{{"ShardIterator":"{current}"}}"#)));
        let mut body = client
            .request(http::Request::post(&url).header("x-amz-target", "Kinesis.GetRecords").body(request)?)
            .await?
            .into_body();
        let mut head = Vec::new();
        while let Some(frame) = body.frame().await {
            head.extend(frame?.data_ref().into_iter().flatten().take(100 - head.len()));
        }
        iterator = String::from_utf8(head)?
            .split_once(r#"Iterator":""#)
            .and_then(|(_, rest)| Some(rest.split_once('"')?.0.into()));
    }
    Ok(0)
}

#[derive(Clone, Default)]
struct Touch(Arc<AtomicUsize>);

impl Sink<Record> for Touch {
    async fn consume(&mut self, record: &Record) -> Result<(), Failure> {
        black_box((record.key(), record.data()));
        self.0.fetch_add(1, Relaxed);
        Ok(())
    }
}

/// `KeyOrdered` workers on a sink that touches each record.
pub async fn library() -> anyhow::Result<()> {
    let workers = std::env::var("WORKERS").map_or(Ok(64), |count| count.parse())?;
    let (mut source, mut dmux, sink) =
        (SourceSettings::for_stream("orders"), DmuxSettings::with_size(workers), Touch::default());
    (source.poll_interval, dmux.batch_size) = (Duration::ZERO, std::env::var("BATCH_SIZE")?.parse()?);
    let fetcher = Fetcher::builder(StateStore::folder("state")?).source(source).until_caught_up(true).start().await?;
    Dmux::new(dmux).connect(fetcher, sink.clone())?.join().await?;
    println!("{}", sink.0.load(Relaxed));
    Ok(())
}
