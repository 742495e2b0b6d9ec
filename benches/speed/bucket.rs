//! An archive's files and requests, as a stand-in for S3 counts them. It keeps only the content of small objects.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::ensure;
use axum::Router;
use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, State};
use axum::response::{IntoResponse, Response};
use http::{Method, StatusCode, Uri};
use parking_lot::Mutex;
use percent_encoding::percent_decode_str;

use crate::common::serve;
use crate::contest::{Consumer, Program, settled_records, wait_for};
use crate::feeder::{Data, Feeder};
use crate::payloads::{LINES, PARQUET};
use crate::percentile;
use crate::throughput::LARGE;

#[derive(Default)]
struct Bucket {
    own_objects: BTreeMap<String, Bytes>,
    file_mebibytes: Vec<f64>,
    writes_and_lists: usize,
    reads: usize,
}

async fn answer(State(bucket): State<Arc<Mutex<Bucket>>>, method: Method, uri: Uri, body: Bytes) -> Response {
    let bucket = &mut *bucket.lock();
    let key = uri.path().trim_start_matches("/lake/");
    let prefix = uri.query().and_then(|query| query.split('&').find_map(|pair| pair.strip_prefix("prefix=")));
    if method == Method::GET && prefix.is_none() {
        bucket.reads += 1;
        let Some(body) = bucket.own_objects.get(key) else { return StatusCode::NOT_FOUND.into_response() };
        let range = format!("bytes 0-{}/{}", body.len() - 1, body.len());
        return (StatusCode::PARTIAL_CONTENT, [("content-range", range)], body.clone()).into_response();
    }
    bucket.writes_and_lists += 1;
    if let Some(prefix) = prefix.map(|prefix| percent_decode_str(prefix).decode_utf8_lossy()) {
        let entry = |(key, body): (&String, &Bytes)| {
            let size = body.len();
            format!(
                "<Contents><Key>{key}</Key><Size>{size}</Size><LastModified>2026-01-01T00:00:00Z</LastModified></Contents>"
            )
        };
        let entries: String =
            bucket.own_objects.iter().filter(|(key, _)| key.starts_with(&*prefix)).map(entry).collect();
        return format!("<ListBucketResult>{entries}</ListBucketResult>").into_response();
    }
    if !key.starts_with('_') {
        bucket.file_mebibytes.push(body.len() as f64 / f64::from(1 << 20));
    } else if bucket.own_objects.insert(key.into(), body).is_some() {
        return StatusCode::PRECONDITION_FAILED.into_response();
    }
    [("etag", "1")].into_response()
}

pub async fn files_and_requests() -> anyhow::Result<()> {
    println!();
    for shards in [4, 100] {
        let data = Data { shards, records: 1_000_000, ..LARGE };
        let feeder = Feeder::start(data)?;
        for consumer in [LINES, PARQUET] {
            let bucket = Arc::<Mutex<Bucket>>::default();
            let url =
                serve(Router::new().fallback(answer).layer(DefaultBodyLimit::disable()).with_state(bucket.clone()))
                    .await?;
            let folder = tempfile::tempdir()?;
            let mut command = Consumer { program: Program::Binary("s3://lake"), ..consumer }
                .command(&feeder.addresses, folder.path())?;
            let child = command.env("AWS_ENDPOINT_URL_S3", url).spawn()?;
            let peak = tokio::task::block_in_place(|| wait_for(&child))?.peak_mebibytes;
            ensure!(settled_records(&folder.path().join("state"))? == data.records, "records are missing");

            let Bucket { file_mebibytes: sizes, writes_and_lists, reads, .. } = &*bucket.lock();
            let per_gibibyte = |count: usize| count as f64 * f64::from(1 << 30) / (data.records * data.bytes) as f64;
            println!(
                "{shards} shards, {}: peak {peak:.0} MiB; {} files, median {:.1} MiB, largest {:.1}; for each GiB read {:.0} PUT or LIST and {:.0} GET",
                consumer.name,
                sizes.len(),
                percentile(sizes, 0.5),
                percentile(sizes, 1.0),
                per_gibibyte(*writes_and_lists),
                per_gibibyte(*reads),
            );
        }
    }
    Ok(())
}
