//! TLS in front of a plain loopback server. Like AWS, it speaks HTTP/2 to a client that offers it.

use std::collections::BTreeSet;
use std::sync::Arc;

use http::{Request, Version};
use hyper::body::Incoming;
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::client::legacy::Client;
use hyper_util::rt::{TokioExecutor, TokioIo};
use parking_lot::Mutex;
use rustls::ServerConfig;
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;

pub struct TlsFront {
    pub url: String,
    pub certificate: String,
    /// The `X-Amz-Target` of the calls that came by HTTP/2.
    pub http2_calls: Arc<Mutex<BTreeSet<String>>>,
}

impl TlsFront {
    pub async fn start(backend: String) -> Self {
        Self::start_for(backend, None).await
    }

    /// With `client`, it takes only connections that show that certificate.
    pub async fn start_for(backend: String, client: Option<&rcgen::Certificate>) -> Self {
        let identity = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
        let config = ServerConfig::builder_with_provider(Arc::new(rustls::crypto::aws_lc_rs::default_provider()));
        let config = config.with_safe_default_protocol_versions().unwrap();
        let config = match client {
            None => config.with_no_client_auth(),
            Some(client) => {
                let mut roots = rustls::RootCertStore::empty();
                roots.add(client.der().clone()).unwrap();
                let provider = config.crypto_provider().clone();
                let verifier = rustls::server::WebPkiClientVerifier::builder_with_provider(roots.into(), provider);
                config.with_client_cert_verifier(verifier.build().unwrap())
            }
        };
        let key = identity.signing_key.serialize_der().try_into().unwrap();
        let mut config = config.with_single_cert(vec![identity.cert.der().clone()], key).unwrap();
        config.alpn_protocols = vec!["h2".into(), "http/1.1".into()];

        let (listener, acceptor) =
            (TcpListener::bind("127.0.0.1:0").await.unwrap(), TlsAcceptor::from(Arc::new(config)));
        let url = format!("https://{}", listener.local_addr().unwrap());
        let front = Self { url, certificate: identity.cert.pem(), http2_calls: Arc::default() };
        let (client, http2_calls) = (Client::builder(TokioExecutor::new()).build_http(), front.http2_calls.clone());
        let forward = service_fn(move |mut request: Request<Incoming>| {
            if request.version() == Version::HTTP_2 {
                http2_calls.lock().insert(request.headers()["x-amz-target"].to_str().unwrap().into());
            }
            *request.uri_mut() = format!("{backend}{}", request.uri().path_and_query().unwrap()).parse().unwrap();
            *request.version_mut() = Version::HTTP_11;
            client.request(request)
        });
        tokio::spawn(async move {
            while let Ok((connection, _)) = listener.accept().await {
                connection.set_nodelay(true).unwrap();
                let (handshake, forward) = (acceptor.accept(connection), forward.clone());
                tokio::spawn(async move {
                    let connection = handshake.await.ok()?;
                    match connection.get_ref().1.alpn_protocol() {
                        Some(b"h2") => http2::Builder::new(TokioExecutor::new())
                            .serve_connection(TokioIo::new(connection), forward)
                            .await
                            .ok(),
                        _ => http1::Builder::new().serve_connection(TokioIo::new(connection), forward).await.ok(),
                    }
                });
            }
        });
        front
    }
}
