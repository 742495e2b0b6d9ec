//! For a sink that calls an AWS service without its SDK crate: endpoints, TLS and Signature Version 4.

use std::time::{Duration, SystemTime};

use aws_config::SdkConfig;
use aws_credential_types::Credentials;
use aws_sigv4::http_request::{SignableBody, SignableRequest, SignatureLocation, SigningSettings, sign};
use aws_sigv4::sign::v4::SigningParams;
use http::Request;

use crate::dmux::Failure;
use crate::source::credentials::CredentialsCache;
use crate::util::{Error, Result, chain};

pub use crate::source::aws::transport::tls_config;
pub use crate::source::credentials::{configured_endpoint, domain_of};

/// The URL of `service`, such as `lambda`, with FIPS and dual stack as `aws` says.
pub fn regional_endpoint(service: &str, region: &str, aws: &SdkConfig) -> String {
    let fips = if aws.use_fips() == Some(true) { "-fips" } else { "" };
    let domain = match (aws.use_dual_stack() == Some(true), domain_of(region)) {
        (true, "amazonaws.com") => "api.aws",
        (true, "amazonaws.com.cn") => "api.amazonwebservices.com.cn",
        (_, domain) => domain,
    };
    format!("https://{service}{fips}.{region}.{domain}")
}

/// Signs requests with the job's credentials, which it keeps while their source is down.
pub struct Signer {
    service: String,
    region: String,
    credentials: CredentialsCache,
}

impl Signer {
    /// `region` stands in for that of `aws`.
    pub fn new(service: &str, region: Option<&str>, aws: &SdkConfig) -> Result<Self> {
        let region = region.or(aws.region().map(AsRef::as_ref));
        let region =
            region.ok_or_else(|| Error::setting("sink", "signing needs a region; set AWS_REGION or pass --region"))?;
        let provider =
            aws.credentials_provider().ok_or_else(|| Error::setting("sink", "signing needs AWS credentials"))?;
        Ok(Self { service: service.into(), region: region.into(), credentials: CredentialsCache::new(provider) })
    }

    /// The keys that the next request is signed with.
    pub async fn find_credentials(&self) -> Result<Credentials, Failure> {
        let keys = self.credentials.keys().await;
        keys.map_err(|cause| Failure::outage(format_args!("no AWS credentials ({})", chain(&cause))))
    }

    /// Has the keys looked up again, after the service has refused them.
    pub fn invalidate_credentials(&self) {
        self.credentials.invalidate();
    }

    /// Gives `url` with a signature in its query, for a GET between `time` and `lifetime` later.
    pub async fn presign(&self, url: &str, time: SystemTime, lifetime: Duration) -> Result<String, Failure> {
        let mut settings = SigningSettings::default();
        settings.signature_location = SignatureLocation::QueryParams;
        settings.expires_in = Some(lifetime);
        let mut request = Request::get(url).body(()).map_err(Failure::fatal)?;
        self.sign_with(&mut request, |()| SignableBody::empty(), time, settings).await?;
        Ok(request.uri().to_string())
    }

    /// Nothing that it signs may change afterwards.
    pub async fn sign<B>(
        &self,
        request: &mut Request<B>,
        signable_body: impl FnOnce(&B) -> SignableBody<'_>,
    ) -> Result<(), Failure> {
        self.sign_with(request, signable_body, SystemTime::now(), SigningSettings::default()).await
    }

    async fn sign_with<B>(
        &self,
        request: &mut Request<B>,
        signable_body: impl FnOnce(&B) -> SignableBody<'_>,
        time: SystemTime,
        settings: SigningSettings,
    ) -> Result<(), Failure> {
        let identity = self.find_credentials().await?.into();
        let unsignable =
            |cause: &dyn std::fmt::Display| Failure::retry(format_args!("a request that cannot be signed ({cause})"));
        let parameters = SigningParams::builder().identity(&identity).region(&self.region).name(&self.service);
        let parameters = parameters.time(time).settings(settings).build();
        let parameters = parameters.map_err(|cause| unsignable(&cause))?.into();
        let headers = request.headers().iter().filter_map(|(name, value)| Some((name.as_str(), value.to_str().ok()?)));
        let body = signable_body(request.body());
        let signable = SignableRequest::new(request.method().as_str(), request.uri().to_string(), headers, body);
        let signed = signable.and_then(|signable| sign(signable, &parameters)).map_err(|cause| unsignable(&cause))?;
        signed.into_parts().0.apply_to_request_http1x(request);
        Ok(())
    }
}
