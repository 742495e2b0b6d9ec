//! An HTTP proxy that passes each connection on to a loopback port.

use std::net::SocketAddr;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, copy_bidirectional};
use tokio::net::{TcpListener, TcpStream};

pub struct Proxy {
    pub address: SocketAddr,
    /// The head of each connection's first request.
    pub heads: Arc<Mutex<Vec<String>>>,
}

impl Proxy {
    pub async fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let proxy = Self { address: listener.local_addr().unwrap(), heads: Arc::default() };
        let heads = proxy.heads.clone();
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(pass_on(BufReader::new(client), heads.clone()));
            }
        });
        proxy
    }
}

async fn pass_on(mut client: BufReader<TcpStream>, heads: Arc<Mutex<Vec<String>>>) -> Option<()> {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") && client.read_line(&mut head).await.ok()? > 0 {}
    heads.lock().push(head.clone());
    let port = head.split(' ').nth(1)?.parse::<http::Uri>().ok()?.port_u16()?;
    let mut server = TcpStream::connect(("127.0.0.1", port)).await.ok()?;
    if head.starts_with("CONNECT") {
        client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await.ok()?
    } else {
        server.write_all(head.as_bytes()).await.ok()?
    }
    copy_bidirectional(&mut client, &mut server).await.ok().map(drop)
}
