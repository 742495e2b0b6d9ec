//! Which failures heal, and what to tell the user about those that do not.

use aws_credential_types::provider::error::CredentialsError;
use aws_sdk_kinesis::config::http::HttpResponse;
use aws_sdk_kinesis::error::{ProvideErrorMetadata, SdkError};

use crate::source::credentials::LookupFailure;
use crate::source::error::{ReadError, ReadErrorKind};
use crate::util::{backoff, chain};

impl ReadError {
    pub(super) fn from_code(call: &str, code: &str, message: &str, status: u16) -> Self {
        let (kind, advice) = match code.trim_end_matches("Exception") {
            "ProvisionedThroughputExceeded"
            | "Throttling"
            | "KMSThrottling"
            | "LimitExceeded"
            | "RequestLimitExceeded" => (ReadErrorKind::Throttled, ""),
            "ExpiredIterator" => (ReadErrorKind::ExpiredIterator, ""),
            "ResourceInUse" => (ReadErrorKind::InUse, ""),
            "ResourceNotFound" => {
                (ReadErrorKind::NotFound, "; check the stream's name (source.streams), the region and the account")
            }
            "TrimmedDataAccess" => (ReadErrorKind::Trimmed, ""),
            "InvalidArgument" | "Validation" => (ReadErrorKind::BadPlace, ""),
            "ExpiredToken" | "RequestExpired" => (ReadErrorKind::KeysRefused, "; renew the AWS credentials"),
            // A signature is also refused when the process was frozen between signing and sending.
            "InvalidSignature" => (ReadErrorKind::KeysRefused, "; check the secret key and this machine's clock"),
            "AccessDenied" | "NotAuthorized" => (ReadErrorKind::Denied, "; allow this call in the IAM policy"),
            "UnrecognizedClient" | "InvalidClientTokenId" | "MissingAuthenticationToken" | "IncompleteSignature" => {
                (ReadErrorKind::KeysRefused, "; check the AWS credentials")
            }
            kms if kms.starts_with("KMS") => {
                (ReadErrorKind::Fatal, "; enable the stream's KMS key and allow kms:Decrypt on it")
            }
            _ if status == 429 => (ReadErrorKind::Throttled, ""),
            "ExpiredNextToken"
            | "RequestTimeout"
            | "InternalFailure"
            | "InternalServerError"
            | "ServiceUnavailable" => (ReadErrorKind::Transient, ""),
            _ if status >= 500 || status == 408 || status / 100 == 2 => (ReadErrorKind::Transient, ""),
            "" => (ReadErrorKind::Unreachable, "; check that the endpoint is that of the service"),
            _ => (ReadErrorKind::Fatal, ""),
        };
        let code = if code.is_empty() { format!("status {status}") } else { code.escape_debug().to_string() };
        let message = message.trim_end_matches('.').replace(char::is_control, " ");
        Self::new(kind, format_args!("{call} failed with {code}: {message}{advice}"))
    }

    pub(super) fn from_sdk<E>(call: &str, error: &SdkError<E, HttpResponse>) -> Self
    where
        E: ProvideErrorMetadata + std::error::Error + 'static,
    {
        let causes = || std::iter::successors(Some(error as &dyn std::error::Error), |cause| cause.source());
        if let Some(cause) = causes().find_map(|cause| cause.downcast_ref::<CredentialsError>()) {
            let failure = LookupFailure::of(cause);
            if failure.is_refusal {
                let advice = "check the profile or source.role_arn, the role's trust policy and source.external_id";
                let problem = format!("the source of AWS credentials refuses ({}); {advice}", failure.message);
                return Self::new(ReadErrorKind::KeysRefused, problem);
            }
            let advice = "set AWS_PROFILE or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, and check source.role_arn if it is set";
            return Self::new(
                ReadErrorKind::Unreachable,
                format_args!("no AWS credentials ({}); {advice}", chain(cause)),
            );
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
                    ReadErrorKind::Unreachable,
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
pub(super) async fn retry_briefly<T, F: Future<Output = Result<T, ReadError>>>(
    call: impl Fn() -> F,
) -> Result<T, ReadError> {
    const ATTEMPTS: u32 = 5;
    for failures in 1..ATTEMPTS {
        match call().await {
            Err(error) if error.kind == ReadErrorKind::Throttled => {
                tokio::time::sleep(backoff::usual(failures)).await;
            }
            outcome => return outcome,
        }
    }
    call().await
}
