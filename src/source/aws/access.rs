//! With whose keys, and within which time limits, a stream is reached.

use std::time::Duration;

use aws_config::identity::IdentityCache;
use aws_config::retry::RetryConfig;
use aws_config::stalled_stream_protection::StalledStreamProtectionConfig;
use aws_config::sts::AssumeRoleProvider;
use aws_config::timeout::TimeoutConfig;
use aws_config::{Region, SdkConfig};
use aws_credential_types::provider::SharedCredentialsProvider;

use super::{Service, StreamName};
use crate::source::credentials::CredentialsCache;
use crate::util::{Error, Result};

pub(super) const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone, Debug)]
pub(crate) struct Access {
    pub role_arn: Option<String>,
    pub external_id: Option<String>,
    /// For Kinesis alone, where the configuration names no endpoint.
    pub kinesis_endpoint: Option<String>,
    pub consumer: Option<String>,
    pub request_timeout: Duration,
}

/// The SDK's settings for one stream, and the keys that they sign with.
pub(super) struct Reach {
    pub config: SdkConfig,
    pub credentials: Option<CredentialsCache>,
}

pub(super) async fn reach(aws: &SdkConfig, stream: &StreamName, access: &Access) -> Result<Reach> {
    let region =
        stream.region.clone().map(Region::new).or_else(|| aws.region().cloned()).ok_or_else(Error::no_region)?;
    // The fetcher retries, so that each attempt keeps to the shard's quota and is seen in its status.
    let config = aws
        .to_builder()
        .region(region)
        .identity_cache(IdentityCache::no_cache())
        .time_source(aws.time_source().unwrap_or_default())
        .retry_config(RetryConfig::disabled())
        .stalled_stream_protection(StalledStreamProtectionConfig::disabled())
        .timeout_config(
            TimeoutConfig::builder().connect_timeout(CONNECT_TIMEOUT).operation_timeout(access.request_timeout).build(),
        )
        .build();
    let source = match &access.role_arn {
        None => config.credentials_provider(),
        Some(role) => {
            let mut role = AssumeRoleProvider::builder(role).session_name("shardmux").configure(&config);
            if let Some(id) = &access.external_id {
                role = role.external_id(id);
            }
            Some(SharedCredentialsProvider::new(role.build().await))
        }
    };
    let credentials = source.map(CredentialsCache::new);
    let has_endpoint = config.endpoint_url().is_some();
    let mut config = config.into_builder();
    if stream.service == Service::Kinesis && !has_endpoint {
        config.set_endpoint_url(access.kinesis_endpoint.clone());
    }
    config.set_credentials_provider(credentials.clone().map(SharedCredentialsProvider::new));
    Ok(Reach { config: config.build(), credentials })
}
