//! An endpoint for the HTTP sink with `dmux.version = 2`. It decodes batches and ignores repeats.
//!
//! Given an address such as `127.0.0.1:8080`, it serves there. Given none, it posts one batch to itself twice.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use axum::Router;
use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, Path, State};
use axum::http::{HeaderMap, StatusCode};
use axum::routing::post;
use shardmux::codec::{Payload, decode_v2, encode_v2};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

/// Generation, stream, partition and offset name a record. Keys settle out of order, so a highest offset would not do.
///
/// A real service makes these a unique key in the transaction that applies the record.
type Seen = Arc<Mutex<HashSet<(u64, String, u32, i64)>>>;

async fn receive(
    State(seen): State<Seen>,
    Path(stream): Path<String>,
    headers: HeaderMap,
    body: Bytes,
) -> Result<(), StatusCode> {
    let generation = headers.get("x-shardmux-generation").and_then(|value| value.to_str().ok()?.parse().ok());
    let (generation, (partition, payloads)) = generation.zip(decode_v2(&body).ok()).ok_or(StatusCode::BAD_REQUEST)?;
    let mut seen = seen.lock().map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)?;
    for Payload { key, offset, data } in payloads {
        let verdict = if seen.insert((generation, stream.clone(), partition, offset)) { "new" } else { "repeat" };
        println!(
            "{verdict}: {partition}/{offset} {:?} {:?}",
            String::from_utf8_lossy(key),
            String::from_utf8_lossy(data)
        );
    }
    Ok(())
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let (given, seen) = (std::env::args().nth(1), Seen::default());
    let listener = TcpListener::bind(given.as_deref().unwrap_or("127.0.0.1:0")).await?;
    let address = listener.local_addr()?;
    let router = Router::new().route("/in/{stream}", post(receive)).layer(DefaultBodyLimit::max(11 << 20));
    let server = tokio::spawn(axum::serve(listener, router.with_state(seen.clone())).into_future());
    if given.is_some() {
        println!("SHARDMUX_DMUX__VERSION=2 shardmux run --stream orders --sink http://{address}/in");
        return Ok(server.await??);
    }

    let batch = encode_v2(
        0,
        [Payload { key: b"ann", offset: 7, data: b"paid" }, Payload { key: b"bo", offset: 8, data: b"sent" }],
    );
    let head =
        format!("POST /in/orders HTTP/1.0\r\nX-Shardmux-Generation: 0\r\nContent-Length: {}\r\n\r\n", batch.len());
    for _ in 0..2 {
        let mut connection = TcpStream::connect(address).await?;
        connection.write_all(&[head.as_bytes(), &batch].concat()).await?;
        connection.read_to_end(&mut Vec::new()).await?;
    }
    anyhow::ensure!(seen.lock().is_ok_and(|seen| seen.len() == 2));
    Ok(())
}
