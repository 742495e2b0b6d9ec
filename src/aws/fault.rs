//! Which failures heal, and what to tell the user about those that do not.

use std::fmt;

use aws_credential_types::provider::error::CredentialsError;
use aws_sdk_kinesis::config::http::HttpResponse;
use aws_sdk_kinesis::error::{ProvideErrorMetadata, SdkError};

use crate::model::{backoff, chain};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Trouble {
    Transient,
    Throttled,
    /// No connection or no credentials. At the start that is a mistake; later it is an outage.
    Unreachable,
    ExpiredIterator,
    InUse,
    NotFound,
    /// The service refuses the place to read from.
    BadPlace,
    Trimmed,
    Fatal,
}

/// Why a listing or a read failed. No error ends a shard.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct ReadError {
    pub(crate) trouble: Trouble,
    message: String,
}

impl ReadError {
    pub(crate) fn new(trouble: Trouble, message: impl fmt::Display) -> Self {
        Self { trouble, message: message.to_string() }
    }

    /// It is tried again, with backoff, for as long as it takes.
    pub fn transient(message: impl fmt::Display) -> Self {
        Self::new(Trouble::Transient, message)
    }

    /// As [`transient`](Self::transient), and later reads are smaller and further apart.
    pub fn throttled(message: impl fmt::Display) -> Self {
        Self::new(Trouble::Throttled, message)
    }

    /// Unread records have expired, so `source.on_data_loss` decides.
    pub fn trimmed(message: impl fmt::Display) -> Self {
        Self::new(Trouble::Trimmed, message)
    }

    /// It stops the fetcher.
    pub fn fatal(message: impl fmt::Display) -> Self {
        Self::new(Trouble::Fatal, message)
    }

    pub(super) fn from_code(call: &str, code: &str, message: &str, status: u16) -> Self {
        let (trouble, advice) = match code.trim_end_matches("Exception") {
            "ProvisionedThroughputExceeded"
            | "Throttling"
            | "KMSThrottling"
            | "LimitExceeded"
            | "RequestLimitExceeded" => (Trouble::Throttled, ""),
            "ExpiredIterator" => (Trouble::ExpiredIterator, ""),
            "ResourceInUse" => (Trouble::InUse, ""),
            "ResourceNotFound" => {
                (Trouble::NotFound, "; check the stream's name (source.streams), the region and the account")
            }
            "TrimmedDataAccess" => (Trouble::Trimmed, ""),
            "InvalidArgument" | "Validation" => (Trouble::BadPlace, ""),
            "ExpiredToken" | "RequestExpired" => (Trouble::Unreachable, "; renew the AWS credentials"),
            // A signature is also refused when the process was frozen between signing and sending.
            "InvalidSignature" => (Trouble::Unreachable, "; check the secret key and this machine's clock"),
            "AccessDenied" | "NotAuthorized" => (Trouble::Fatal, "; allow this call in the IAM policy"),
            "UnrecognizedClient" | "InvalidClientTokenId" | "MissingAuthenticationToken" | "IncompleteSignature" => {
                (Trouble::Fatal, "; check the AWS credentials")
            }
            kms if kms.starts_with("KMS") => {
                (Trouble::Fatal, "; enable the stream's KMS key and allow kms:Decrypt on it")
            }
            _ if status == 429 => (Trouble::Throttled, ""),
            "ExpiredNextToken" | "RequestTimeout" | "InternalFailure" => (Trouble::Transient, ""),
            _ if status >= 500 || status == 408 || status / 100 == 2 => (Trouble::Transient, ""),
            "" => (Trouble::Unreachable, "; check that the endpoint is that of the service"),
            _ => (Trouble::Fatal, ""),
        };
        let code = if code.is_empty() { format!("status {status}") } else { code.escape_debug().to_string() };
        let message = message.trim_end_matches('.').replace(char::is_control, " ");
        Self::new(trouble, format_args!("{call} failed with {code}: {message}{advice}"))
    }

    pub(super) fn from_sdk<E>(call: &str, error: &SdkError<E, HttpResponse>) -> Self
    where
        E: ProvideErrorMetadata + std::error::Error + 'static,
    {
        let causes = || std::iter::successors(Some(error as &dyn std::error::Error), |cause| cause.source());
        if let Some(cause) = causes().find_map(|cause| cause.downcast_ref::<CredentialsError>()) {
            let advice = "set AWS_PROFILE or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, and check source.role_arn if it is set";
            return Self::new(Trouble::Unreachable, format_args!("no AWS credentials ({}); {advice}", chain(cause)));
        }
        match error {
            SdkError::ServiceError(service) => {
                let code = error.code().unwrap_or_default();
                let message = error.message().unwrap_or_default();
                Self::from_code(call, code, message, service.raw().status().as_u16())
            }
            SdkError::ConstructionFailure(_) => Self::fatal(format_args!("{call} cannot be sent: {}", chain(error))),
            SdkError::DispatchFailure(_) | SdkError::TimeoutError(_) => {
                let advice = "check the network, the region and --endpoint-url or AWS_ENDPOINT_URL";
                Self::new(
                    Trouble::Unreachable,
                    format_args!("{call} did not reach the endpoint ({}); {advice}", chain(error)),
                )
            }
            _ => Self::transient(format_args!("{call} failed: {}", chain(error))),
        }
    }
}

/// Names the call in an SDK result's error.
pub(super) trait Called<T> {
    fn called(self, call: &str) -> Result<T, ReadError>;
}

impl<T, E: ProvideErrorMetadata + std::error::Error + 'static> Called<T> for Result<T, SdkError<E, HttpResponse>> {
    fn called(self, call: &str) -> Result<T, ReadError> {
        self.map_err(|error| ReadError::from_sdk(call, &error))
    }
}

/// Tries one call of a listing again for a while when it is throttled, so that the pages before it are not thrown away.
pub(super) async fn patiently<T, F: Future<Output = Result<T, ReadError>>>(
    call: impl Fn() -> F,
) -> Result<T, ReadError> {
    const ATTEMPTS: u32 = 5;
    for failures in 1..ATTEMPTS {
        match call().await {
            Err(error) if error.trouble == Trouble::Throttled => {
                tokio::time::sleep(backoff::delay(backoff::FIRST, backoff::LONGEST, failures)).await;
            }
            outcome => return outcome,
        }
    }
    call().await
}
