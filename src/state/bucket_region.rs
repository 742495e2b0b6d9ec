//! Follows a bucket into its own region. S3 refuses a request that is signed for another one, and names the right one.

use std::sync::Arc;

use async_trait::async_trait;
use aws_config::SdkConfig;
use object_store::aws::AwsAuthorizer;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService, ReqwestConnector,
};
use object_store::{ClientOptions, CredentialProvider};
use parking_lot::Mutex;

use crate::source::credentials::{CredentialsCache, domain_of};

/// `object_store` knows only `s3.REGION.amazonaws.com`.
pub(super) fn regional_host(region: &str, aws: &SdkConfig) -> String {
    let service = if aws.use_fips() == Some(true) { "s3-fips" } else { "s3" };
    let stack = if aws.use_dual_stack() == Some(true) { ".dualstack" } else { "" };
    let domain = domain_of(region);
    format!("{service}{stack}.{region}.{domain}")
}

#[derive(Clone, Debug)]
pub(super) struct RegionFollower {
    /// The one that requests are addressed to and signed for when they come here.
    pub assumed_region: String,
    pub aws: SdkConfig,
    pub credentials: CredentialsCache,
}

impl HttpConnector for RegionFollower {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        let client = ReqwestConnector::default().connect(options)?;
        Ok(HttpClient::new(Following { follower: self.clone(), client, found_region: Mutex::default() }))
    }
}

#[derive(Debug)]
struct Following {
    follower: RegionFollower,
    client: HttpClient,
    found_region: Mutex<Option<Arc<str>>>,
}

/// The name goes into a host's, so nothing but a region's is taken.
fn region_named_in(response: &HttpResponse) -> Option<&str> {
    let name = response.headers().get("x-amz-bucket-region")?.to_str().ok()?;
    let is_plain = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-';
    (matches!(response.status().as_u16(), 301 | 400) && !name.is_empty() && name.bytes().all(is_plain)).then_some(name)
}

impl Following {
    async fn send_to(&self, region: &str, mut request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let RegionFollower { assumed_region, aws, credentials } = &self.follower;
        let unsendable = |cause| HttpError::new_boxed(HttpErrorKind::Unknown, cause);
        let uri =
            request.uri().to_string().replacen(&regional_host(assumed_region, aws), &regional_host(region, aws), 1);
        *request.uri_mut() = uri.parse().map_err(|cause| unsendable(Box::new(cause)))?;
        let digest = request.headers().get("x-amz-content-sha256").and_then(|digits| hex::decode(digits).ok());
        request.headers_mut().remove("x-amz-security-token");
        let keys = credentials.get_credential().await.map_err(|cause| unsendable(Box::new(cause)))?;
        let signed = AwsAuthorizer::new(&keys, "s3", region).try_authorize(&mut request, digest.as_deref());
        signed.map_err(|cause| unsendable(Box::new(cause)))?;
        self.client.execute(request).await
    }
}

#[async_trait]
impl HttpService for Following {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let found = self.found_region.lock().clone();
        if let Some(region) = found {
            return self.send_to(&region, request).await;
        }
        let response = self.client.execute(request.clone()).await?;
        match region_named_in(&response) {
            Some(region) if region != self.follower.assumed_region => {
                *self.found_region.lock() = Some(region.into());
                self.send_to(region, request).await
            }
            _ => Ok(response),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_host_follows_the_partition_and_the_sdks_switches() {
        let plain = SdkConfig::builder().build();
        let both = SdkConfig::builder().use_fips(true).use_dual_stack(true).build();
        assert_eq!(regional_host("eu-west-1", &plain), "s3.eu-west-1.amazonaws.com");
        assert_eq!(regional_host("cn-north-1", &plain), "s3.cn-north-1.amazonaws.com.cn");
        assert_eq!(regional_host("us-gov-west-1", &both), "s3-fips.dualstack.us-gov-west-1.amazonaws.com");
    }
}
