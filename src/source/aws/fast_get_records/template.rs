//! A request of the SDK, kept so that others can be made like it.
//!
//! Most of what is signed never changes, so it is put in order once. The SDK's signer gives the key and the signature.

use std::time::{Duration, Instant};

use aws_credential_types::Credentials;
use aws_sigv4::sign::v4::{calculate_signature, generate_signing_key};
use aws_smithy_runtime_api::client::orchestrator::HttpRequest;
use aws_smithy_types::body::SdkBody;
use http::header::{AUTHORIZATION, CONTENT_LENGTH};
use http::{HeaderMap, HeaderName, HeaderValue, Method, Request, Uri};
use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::Offset;
use sha2::{Digest, Sha256};

use crate::util::time;

pub(super) const INVOCATION_ID: HeaderName = HeaderName::from_static("amz-sdk-invocation-id");
const DATE: HeaderName = HeaderName::from_static("x-amz-date");
const DATE_FORMAT: &str = "%Y%m%dT%H%M%SZ";
const ALGORITHM: &str = "AWS4-HMAC-SHA256";

/// Invariant: given the body and time of the SDK's request, it makes that request's signature. Where it would not, as
/// after a change in how the SDK signs, there is no template.
///
/// Not `Debug`, since it holds secrets.
pub(super) struct RequestTemplate {
    uri: Uri,
    headers: HeaderMap,
    /// The canonical request up to the length, from there up to the date, and from there up to the body's hash.
    canonical: [String; 3],
    /// Day, region and service.
    scope: String,
    /// The header `Authorization`, up to the signature.
    preamble: String,
    signing_key: Vec<u8>,
    /// The endpoint too can depend on the account of the keys.
    pub keys: Credentials,
    signed_at: Timestamp,
    pub seen_at: Instant,
}

impl RequestTemplate {
    pub fn of(request: &HttpRequest, keys: Credentials) -> Option<Self> {
        let uri: Uri = request.uri().parse().ok()?;
        let header = |name: &HeaderName| request.headers().get(name);
        let authorization = header(&AUTHORIZATION)?;
        let (preamble, _signature) = authorization.split_at(authorization.rfind('=')? + 1);
        let (scope, signed_names) =
            preamble.split_once('/')?.1.strip_suffix(", Signature=")?.split_once(", SignedHeaders=")?;
        let [_day, region, service, _] = scope.split('/').collect::<Vec<_>>()[..] else { return None };
        let date = header(&DATE)?;
        let signed_at = Offset::UTC.to_timestamp(DateTime::strptime(DATE_FORMAT, date).ok()?).ok()?;
        let signing_key = generate_signing_key(keys.secret_access_key(), signed_at.try_into().ok()?, region, service);

        let mut canonical = vec![format!("POST\n{}\n\n", uri.path())];
        for name in signed_names.split(';') {
            let piece = canonical.last_mut()?;
            piece.extend([name, ":"]);
            match name {
                "content-length" | "x-amz-date" => canonical.push("\n".into()),
                "host" => piece.extend([uri.authority()?.as_str(), "\n"]),
                _ => piece.extend([request.headers().get(name)?, "\n"]),
            }
        }
        canonical.last_mut()?.extend(["\n", signed_names, "\n"]);

        let headers = request.headers().iter().map(|(name, value)| Some((name.parse().ok()?, hidden(value)?)));
        let template = Self {
            headers: headers.collect::<Option<_>>()?,
            canonical: canonical.try_into().ok()?,
            scope: scope.into(),
            preamble: preamble.into(),
            signing_key: signing_key.as_ref().into(),
            seen_at: time::now(),
            uri,
            keys,
            signed_at,
        };
        (template.authorization(request.body().bytes()?, date) == authorization).then_some(template)
    }

    fn authorization(&self, body: &[u8], date: &str) -> String {
        let [to_length, to_date, to_hash] = &self.canonical;
        let mut digits = itoa::Buffer::new();
        let body_hash = hex::encode(Sha256::digest(body));
        let canonical = [to_length, digits.format(body.len()), to_date, date, to_hash, &body_hash];
        let hash = hex::encode(canonical.into_iter().fold(Sha256::new(), Sha256::chain_update).finalize());
        let to_sign = [ALGORITHM, date, &self.scope, &hash].join("\n");
        [&*self.preamble, &calculate_signature(&self.signing_key, to_sign.as_bytes())].concat()
    }

    /// Signed by the SDK's clock, which has gone on by `age`. None on another day, which needs another key.
    pub fn request(&self, body: Vec<u8>, age: Duration) -> Option<HttpRequest> {
        let date = self.signed_at.checked_add(age).ok()?.strftime(DATE_FORMAT).to_string();
        if !self.scope.starts_with(date.split('T').next()?) {
            return None;
        }
        let id = uuid::Builder::from_random_bytes(fastrand::u128(..).to_le_bytes()).into_uuid();
        let mut headers = self.headers.clone();
        headers.insert(AUTHORIZATION, hidden(&self.authorization(&body, &date))?);
        headers.insert(CONTENT_LENGTH, body.len().into());
        headers.insert(DATE, date.try_into().ok()?);
        headers.insert(INVOCATION_ID, id.hyphenated().encode_lower(&mut [0; 36]).parse().ok()?);

        let mut request = Request::new(SdkBody::from(body));
        *request.method_mut() = Method::POST;
        *request.uri_mut() = self.uri.clone();
        *request.headers_mut() = headers;
        request.try_into().ok()
    }
}

fn hidden(text: &str) -> Option<HeaderValue> {
    let mut value = HeaderValue::from_str(text).ok()?;
    value.set_sensitive(true);
    Some(value)
}
