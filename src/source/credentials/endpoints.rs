//! Where a service is that we call without its SDK crate.

use aws_config::SdkConfig;
use aws_types::service_config::ServiceConfigKey;

/// The endpoint that a flag, a variable or the profile gives for the service with this id, such as `S3`.
pub fn configured_endpoint(service_id: &str, aws: &SdkConfig) -> Option<String> {
    let key = ServiceConfigKey::builder()
        .service_id(service_id)
        .env("AWS_ENDPOINT_URL")
        .profile("endpoint_url")
        .build()
        .ok()?;
    let configured = if !aws.get_origin("endpoint_url").is_client_config() { aws.service_config() } else { None };
    configured.and_then(|config| config.load_config(key)).or_else(|| aws.endpoint_url().map(str::to_owned))
}

/// What the names of hosts in a region end with.
pub fn domain_of(region: &str) -> &'static str {
    match region.split('-').next() {
        Some("cn") => "amazonaws.com.cn",
        Some("eusc") => "amazonaws.eu",
        _ => "amazonaws.com",
    }
}
