//! Serves HTTPS on loopback, with a certificate of its own.

use std::sync::Arc;

use axum::Router;
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use rustls::ServerConfig;
use rustls::pki_types::PrivatePkcs8KeyDer;
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;

pub struct Served {
    pub url: String,
    pub certificate: String,
}

pub async fn serve(router: Router) -> anyhow::Result<Served> {
    let made = rcgen::generate_simple_self_signed(["127.0.0.1".into()])?;
    let key = PrivatePkcs8KeyDer::from(made.signing_key.serialize_der());
    let config = ServerConfig::builder_with_provider(Arc::new(rustls::crypto::aws_lc_rs::default_provider()));
    let config = config.with_safe_default_protocol_versions()?.with_no_client_auth();
    let acceptor = TlsAcceptor::from(Arc::new(config.with_single_cert(vec![made.cert.der().clone()], key.into())?));
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let url = format!("https://{}", listener.local_addr()?);
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            socket.set_nodelay(true).ok();
            let handshake = acceptor.accept(socket);
            let service = TowerToHyperService::new(router.clone());
            tokio::spawn(async move {
                let connection = TokioIo::new(handshake.await?);
                anyhow::Ok(hyper::server::conn::http1::Builder::new().serve_connection(connection, service).await?)
            });
        }
    });
    Ok(Served { url, certificate: made.cert.pem() })
}
