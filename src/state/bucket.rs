//! A prefix of an S3 bucket, reached as the SDK's own client would reach it.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use aws_config::SdkConfig;

use object_store::aws::{AmazonS3, AmazonS3Builder, AwsCredential, Checksum};
use object_store::path::Path;

use object_store::{ClientOptions, CredentialProvider, RetryConfig};

use super::bucket_region::{RegionFollower, regional_host};
use crate::source::credentials::{CredentialsCache, configured_endpoint};
use crate::util::{Error, Result, chain};

pub(crate) struct Bucket {
    pub s3: AmazonS3,
    pub prefix: Path,
    pub credentials: CredentialsCache,
}

impl Bucket {
    /// `place` is `bucket/prefix`, from the setting `key`.
    pub fn open(key: &str, place: &str, aws: &SdkConfig) -> Result<Self> {
        let (bucket, prefix) = place.split_once('/').unwrap_or((place, ""));
        if bucket.is_empty() || !bucket.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte)) {
            return Err(Error::setting(
                key,
                format_args!("{bucket:?} is not a bucket's name; write s3://bucket/prefix"),
            ));
        }
        if bucket.ends_with("--x-s3") || bucket.ends_with("--xa-s3") {
            let problem = format!("{bucket} is a directory bucket, which does not list its objects in order");
            return Err(Error::setting(key, format_args!("{problem}; use a general purpose bucket")));
        }
        let prefix = Path::parse(prefix).map_err(|cause| Error::setting(key, cause))?;
        let credentials = CredentialsCache::new(
            aws.credentials_provider().ok_or_else(|| Error::setting(key, "S3 needs AWS credentials"))?,
        );
        let region = aws.region().ok_or_else(Error::no_region)?.as_ref();
        let builder = AmazonS3Builder::new()
            // Callers set the time-outs, since an archive's file takes far longer than a snapshot.
            .with_client_options(ClientOptions::new().with_timeout_disabled())
            .with_bucket_name(bucket)
            .with_region(region)
            .with_credentials(Arc::new(credentials.clone()))
            .with_http_connector(RegionFollower {
                assumed_region: region.into(),
                aws: aws.clone(),
                credentials: credentials.clone(),
            })
            // Object Lock needs a checksum on each PUT. This one is the signature's, and so costs nothing.
            .with_checksum_algorithm(Checksum::SHA256)
            // Without it a requester-pays bucket gives a bare 403. Other buckets ignore it.
            .with_request_payer(true)
            .with_disable_bulk_delete(true)
            .with_retry(RetryConfig {
                max_retries: 2,
                retry_timeout: Duration::from_secs(5),
                ..RetryConfig::default()
            });
        let builder = match configured_endpoint("S3", aws) {
            Some(endpoint) => builder.with_endpoint(endpoint).with_allow_http(true),
            // FIPS endpoints take the bucket only as a part of the host's name.
            None if aws.use_fips() == Some(true) => builder
                .with_endpoint(format!("https://{bucket}.{}", regional_host(region, aws)))
                .with_virtual_hosted_style_request(true),
            None => builder.with_endpoint(format!("https://{}", regional_host(region, aws))),
        };
        let s3 = builder.build().map_err(|cause| Error::setting(key, cause))?;
        Ok(Self { s3, prefix, credentials })
    }
}

/// S3 answers an expired token with a plain 400, which only its text tells from others.
fn refuses_keys(error: &object_store::Error) -> bool {
    let text = chain(error);
    matches!(error, object_store::Error::PermissionDenied { .. } | object_store::Error::Unauthenticated { .. })
        || ["ExpiredToken", "InvalidToken", "TokenRefreshRequired", "403 Forbidden"]
            .iter()
            .any(|code| text.contains(code))
}

impl CredentialsCache {
    /// Has the keys read again if S3 has refused them.
    pub(crate) fn noting_refusal(&self, error: object_store::Error) -> anyhow::Error {
        if refuses_keys(&error) {
            self.invalidate();
        }
        error.into()
    }
}

#[async_trait]
impl CredentialProvider for CredentialsCache {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        let keys = self.keys().await.map_err(|cause| object_store::Error::Generic {
            store: "S3",
            source: format!("no AWS credentials: {}", chain(&cause)).into(),
        })?;
        Ok(Arc::new(AwsCredential {
            key_id: keys.access_key_id().into(),
            secret_key: keys.secret_access_key().into(),
            token: keys.session_token().map(Into::into),
        }))
    }
}
