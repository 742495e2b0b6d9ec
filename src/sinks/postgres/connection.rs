//! Opens connections, each with the password or token of that moment.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use tokio_postgres::Client;
use tokio_postgres_rustls::MakeRustlsConnect;
use tokio_util::task::AbortOnDropHandle;

use super::failure::{Fault, Outcome};
use super::settings::PostgresSettings;
use super::tls::tls_config;
use super::url::ServerUrl;
use crate::sink::aws::Signer;
use crate::sink::{Failure, SinkContext};
use crate::util::text_file::read_text;
use crate::{Error, Result};

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');
const TOKEN_LIFETIME: Duration = Duration::from_mins(15);
const LARGEST_PASSWORD_FILE: u64 = 1 << 20;

enum Password {
    InUrl,
    File(PathBuf),
    Iam(Signer),
}

pub(super) struct Connector {
    pub server: ServerUrl,
    password: Password,
}

/// Dropping it closes the socket, which rolls an open transaction back.
pub(super) struct Connection {
    pub client: Arc<Client>,
    _task: AbortOnDropHandle<Result<(), tokio_postgres::Error>>,
}

impl Connector {
    /// It refuses files that cannot be read, and connects to nothing.
    pub async fn new(settings: &PostgresSettings, context: &SinkContext<'_>) -> Result<Self> {
        let server = settings.server()?;
        tls_config(&server)?;
        let password = if let Some(path) = &settings.password_file {
            read_password(path)?;
            Password::File(path.clone())
        } else if settings.iam {
            if server.config.get_user().is_none() {
                return Err(Error::setting("sink.url", "must name the user, for sink.iam"));
            }
            Password::Iam(Signer::new("rds-db", region_of(&server.address()), context.aws().await?)?)
        } else {
            Password::InUrl
        };
        Ok(Self { server, password })
    }

    pub async fn connect(&self) -> Outcome<Connection> {
        let outage = |cause: &dyn std::fmt::Display| Fault::Outage(cause.to_string());
        let mut config = self.server.config.clone();
        match &self.password {
            Password::InUrl => {}
            Password::File(path) => {
                config.password(read_password(path).map_err(|cause| outage(&cause))?);
            }
            Password::Iam(signer) => {
                let user = self.server.config.get_user().unwrap_or_default();
                let token = iam_token(signer, &self.server.address(), user, SystemTime::now()).await;
                config.password(token.map_err(|cause| outage(&cause))?);
            }
        }
        let tls = MakeRustlsConnect::new(tls_config(&self.server).map_err(|cause| outage(&cause))?);
        match config.connect(tls).await {
            Ok((client, socket)) => {
                Ok(Connection { client: client.into(), _task: AbortOnDropHandle::new(tokio::spawn(socket)) })
            }
            Err(error) => {
                if let (Password::Iam(signer), Some(_)) = (&self.password, error.as_db_error()) {
                    signer.invalidate_credentials();
                }
                let words = Fault::from(error).into_words();
                let advice =
                    if words.contains("UnknownIssuer") { "; name its authority's file as sslrootcert" } else { "" };
                Err(Fault::Outage(format!("{words}, at {}{advice}", self.server.address().escape_debug())))
            }
        }
    }
}

/// Spaces may be a part of a password, so only line ends are left out.
fn read_password(path: &Path) -> Result<String> {
    let text = read_text(path, LARGEST_PASSWORD_FILE).map_err(|cause| Error::setting("sink.password_file", cause))?;
    match text.trim_matches(['\r', '\n']) {
        password if password.is_empty() || password.contains(['\r', '\n']) => Err(Error::setting(
            "sink.password_file",
            format_args!("{path:?} must hold the password alone, on one line"),
        )),
        password => Ok(password.into()),
    }
}

/// The database may lie in another region than the stream.
fn region_of(address: &str) -> Option<&str> {
    address.split_once(".rds.amazonaws.com:")?.0.rsplit('.').next()
}

async fn iam_token(signer: &Signer, address: &str, user: &str, time: SystemTime) -> Result<String, Failure> {
    let url = format!("https://{address}/?Action=connect&DBUser={}", utf8_percent_encode(user, RESERVED));
    Ok(signer.presign(&url, time, TOKEN_LIFETIME).await?.trim_start_matches("https://").into())
}

#[cfg(test)]
mod tests {
    use aws_credential_types::Credentials;
    use aws_credential_types::provider::SharedCredentialsProvider;

    use super::*;

    /// The signature is that of botocore's `generate_db_auth_token`, with the same keys and time.
    #[tokio::test]
    async fn an_iam_token_is_signed_as_botocore_signs_it() {
        let keys =
            SharedCredentialsProvider::new(Credentials::new("test", "dummy", Some("a/b+c".into()), None, "test"));
        let aws = crate::SdkConfig::builder().credentials_provider(keys).build();
        let address = "shop.abc.eu-west-1.rds.amazonaws.com:5432";
        let signer = Signer::new("rds-db", region_of(address), &aws).unwrap();
        let time = SystemTime::UNIX_EPOCH + Duration::from_secs(1_700_000_000);
        let token = iam_token(&signer, address, "app_user@shop", time).await.unwrap();
        assert!(token.starts_with(&format!("{address}/?Action=connect&DBUser=app_user%40shop&")), "{token}");
        assert!(
            token.contains("X-Amz-Signature=ea49c347bb22f349fe427620ff034858a6d4c1572c237520329a1f088a9dae8e"),
            "{token}"
        );
    }
}
