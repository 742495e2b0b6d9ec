//! Folders, S3 and memory, all through `object_store`.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use aws_config::SdkConfig;
use aws_credential_types::Credentials;
use aws_credential_types::provider::{ProvideCredentials, SharedCredentialsProvider};
use aws_types::service_config::ServiceConfigKey;
use futures_util::TryStreamExt;
use object_store::aws::{AmazonS3Builder, AwsCredential};
use object_store::local::LocalFileSystem;
use object_store::memory::InMemory;
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{CredentialProvider, ObjectStore, ObjectStoreExt, PutMode, RetryConfig};

use super::{StateStore, Storage};
use crate::model::{Error, Result, chain};

/// Credentials are renewed this long before they expire.
const RENEWAL_MARGIN: Duration = Duration::from_secs(120);

impl StateStore {
    /// Opens `s3://bucket/prefix` with the region, credentials and endpoint of `aws`, or else a folder.
    pub fn open(location: &str, aws: &SdkConfig) -> Result<Self> {
        match location.split_once("://") {
            None => Self::folder(location),
            Some(("s3", place)) => Ok(Self::new(location, s3(place, aws)?)),
            Some((scheme, _)) => Err(Error::setting(
                "state",
                format_args!("{scheme}:// is not supported; use a folder or s3://bucket/prefix"),
            )),
        }
    }

    /// A folder, which is made at the first write.
    pub fn folder(path: impl Into<PathBuf>) -> Result<Self> {
        let path = path.into();
        let unusable = |cause: &dyn std::fmt::Display| {
            Error::setting("state", format_args!("{path:?} cannot be a state folder: {cause}"))
        };
        let folder = resolve(&path).map_err(|cause| unusable(&cause))?;
        if folder.is_file() {
            return Err(unusable(&"it is a file"));
        }
        let prefix = Path::from_absolute_path(&folder).map_err(|cause| unusable(&cause))?;
        let files = PrefixStore::new(LocalFileSystem::new().with_fsync(true), prefix);
        Ok(Self::new(&path.to_string_lossy(), Objects { store: Box::new(files), folder: Some(folder) }))
    }

    /// State that ends with the process. Clones share it.
    pub fn memory() -> Self {
        Self::new("memory", Objects { store: Box::new(InMemory::new()), folder: None })
    }
}

/// The canonical form of a path whose last parts may not exist yet.
fn resolve(path: &std::path::Path) -> io::Result<PathBuf> {
    let path = std::path::absolute(path)?;
    match (path.canonicalize(), path.parent(), path.file_name()) {
        (Err(cause), Some(parent), Some(name)) if cause.kind() == io::ErrorKind::NotFound => {
            Ok(resolve(parent)?.join(name))
        }
        (outcome, ..) => outcome,
    }
}

fn s3(place: &str, aws: &SdkConfig) -> Result<Objects> {
    let (bucket, prefix) = place.split_once('/').unwrap_or((place, ""));
    if bucket.is_empty() || !bucket.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte)) {
        return Err(Error::setting(
            "state",
            format_args!("{bucket:?} is not a bucket's name; write s3://bucket/prefix"),
        ));
    }
    let prefix = Path::parse(prefix).map_err(|cause| Error::setting("state", cause))?;
    let provider = aws.credentials_provider().ok_or_else(|| Error::setting("state", "S3 needs AWS credentials"))?;
    let mut builder = AmazonS3Builder::new()
        .with_bucket_name(bucket)
        .with_region(aws.region().ok_or_else(Error::no_region)?.as_ref())
        .with_credentials(Arc::new(ChainCredentials { provider, cached: tokio::sync::Mutex::default() }))
        .with_disable_bulk_delete(true)
        .with_retry(RetryConfig { max_retries: 2, retry_timeout: Duration::from_secs(5), ..RetryConfig::default() });
    if let Some(endpoint) = s3_endpoint(aws) {
        builder = builder.with_endpoint(endpoint).with_allow_http(true);
    }
    let bucket = builder.build().map_err(|cause| Error::setting("state", cause))?;
    Ok(Objects { store: Box::new(PrefixStore::new(bucket, prefix)), folder: None })
}

/// The endpoint that the SDK's own S3 client would take.
fn s3_endpoint(aws: &SdkConfig) -> Option<String> {
    let key =
        ServiceConfigKey::builder().service_id("S3").env("AWS_ENDPOINT_URL").profile("endpoint_url").build().ok()?;
    let configured = aws.service_config().filter(|_| !aws.get_origin("endpoint_url").is_client_config());
    configured.and_then(|config| config.load_config(key)).or_else(|| aws.endpoint_url().map(str::to_owned))
}

#[derive(Debug)]
struct ChainCredentials {
    provider: SharedCredentialsProvider,
    cached: tokio::sync::Mutex<Option<Credentials>>,
}

#[async_trait]
impl CredentialProvider for ChainCredentials {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        let mut cached = self.cached.lock().await;
        let is_fresh =
            |held: &Credentials| held.expiry().is_none_or(|expiry| SystemTime::now() + RENEWAL_MARGIN < expiry);
        let credentials = match cached.take().filter(is_fresh) {
            Some(credentials) => credentials,
            None => self.provider.provide_credentials().await.map_err(|cause| object_store::Error::Generic {
                store: "S3",
                source: format!("no AWS credentials: {}", chain(&cause)).into(),
            })?,
        };
        let credentials = cached.insert(credentials);
        Ok(Arc::new(AwsCredential {
            key_id: credentials.access_key_id().into(),
            secret_key: credentials.secret_access_key().into(),
            token: credentials.session_token().map(Into::into),
        }))
    }
}

struct Objects {
    store: Box<dyn ObjectStore>,
    folder: Option<PathBuf>,
}

/// `object_store` writes a file as `NAME#1`, or the next free number, and neither lists nor removes what a kill leaves.
///
/// These go only with their object. Any earlier, a frozen writer could wake and publish another's file as its own.
async fn remove_unfinished_writes(folder: &std::path::Path, name: &str) {
    let mut attempt = 1;
    while tokio::fs::remove_file(folder.join(format!("{name}#{attempt}"))).await.is_ok() {
        attempt += 1;
    }
}

#[async_trait]
impl Storage for Objects {
    async fn create(&self, name: &str, body: Vec<u8>) -> anyhow::Result<bool> {
        match self.store.put_opts(&name.into(), body.into(), PutMode::Create.into()).await {
            Err(object_store::Error::AlreadyExists { .. }) => Ok(false),
            outcome => Ok(outcome.map(|_| true)?),
        }
    }

    async fn read(&self, name: &str) -> anyhow::Result<Option<Vec<u8>>> {
        match self.store.get(&name.into()).await {
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            outcome => Ok(Some(outcome?.bytes().await?.into())),
        }
    }

    async fn list(&self, folder: &str) -> anyhow::Result<Vec<String>> {
        Ok(self.store.list(Some(&folder.into())).map_ok(|object| object.location.into()).try_collect().await?)
    }

    async fn delete(&self, name: &str) -> anyhow::Result<()> {
        if let Some(folder) = &self.folder {
            remove_unfinished_writes(folder, name).await;
        }
        match self.store.delete(&name.into()).await {
            Err(object_store::Error::NotFound { .. }) => Ok(()),
            outcome => Ok(outcome?),
        }
    }
}
