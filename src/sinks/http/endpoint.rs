//! A URL from the settings, parted into what may be shown and what may hold a secret.

use http::header::AUTHORIZATION;
use http::{HeaderName, HeaderValue, Uri};
use percent_encoding::percent_decode_str;

use crate::{Error, Result};

/// A shorter segment is hidden only with the whole path, since a word like `orders` belongs in a service's complaint.
const SHORTEST_TOKEN_IN_PATH: usize = 16;

/// Such as `orders` or `v2`, which no token looks like.
fn is_plain_word(segment: &str) -> bool {
    let is_version = segment.strip_prefix('v').is_some_and(|number| number.parse::<u8>().is_ok());
    is_version || (segment.len() < SHORTEST_TOKEN_IN_PATH && segment.bytes().all(|byte| byte.is_ascii_lowercase()))
}

pub(super) fn secret(text: &str) -> Option<HeaderValue> {
    let mut value = HeaderValue::from_str(text).ok()?;
    value.set_sensitive(true);
    Some(value)
}

pub(crate) struct Endpoint {
    /// Scheme, host and port: the only part that may be shown.
    pub origin: String,

    pub path: String,
    pub(super) query: Option<String>,
    password: String,
    /// From a user and password in the URL.
    pub credentials: Option<(HeaderName, HeaderValue)>,
}

impl Endpoint {
    pub fn parse(key: &str, text: &str) -> Result<Self> {
        Self::recognize(text.trim())
            .ok_or_else(|| Error::setting(key, "must be a URL such as http://127.0.0.1:8080/in"))
    }

    fn recognize(text: &str) -> Option<Self> {
        let uri: Uri = text.parse().ok()?;
        let scheme = uri.scheme_str().filter(|scheme| matches!(*scheme, "http" | "https"))?;
        let authority = uri.authority()?;
        let (user, address) = authority.as_str().rsplit_once('@').unwrap_or(("", authority.as_str()));
        let basic =
            format!("Basic {}", base64_simd::STANDARD.encode_to_string(percent_decode_str(user).collect::<Vec<_>>()));
        let has_sound_port = address == authority.host() || authority.port_u16().is_some();
        if !has_sound_port || authority.host().trim_matches(['[', ']']).is_empty() {
            return None;
        }
        Some(Self {
            origin: format!("{scheme}://{address}"),

            path: uri.path().into(),
            password: user.split_once(':').unwrap_or_default().1.into(),
            query: uri.query().filter(|query| !query.is_empty()).map(Into::into),
            credentials: if user.is_empty() { None } else { secret(&basic).map(|value| (AUTHORIZATION, value)) },
        })
    }

    pub fn is_https(&self) -> bool {
        self.origin.starts_with("https")
    }

    /// What must not be shown, should the service quote it.
    pub fn secrets(&self) -> Vec<Vec<u8>> {
        let pairs = self.query.iter().flat_map(|query| query.split('&'));
        let values = pairs.map(|pair| pair.split_once('=').map_or(pair, |(_, value)| value));
        let tokens = self.path.split('/').filter(|segment| segment.len() >= SHORTEST_TOKEN_IN_PATH);
        let basic = self.credentials.iter().filter_map(|(_, value)| value.to_str().ok()?.strip_prefix("Basic "));
        let as_sent = values.chain(tokens).chain(basic).chain([&*self.path, &*self.password]);
        as_sent.flat_map(|text| [text.into(), percent_decode_str(text).collect()]).collect()
    }

    /// The address that `path` was requested at, without what may be a token.
    pub fn shown_url(&self, path: &str) -> String {
        let own = self.path.trim_end_matches('/');
        let shown = own.split('/').map(|segment| if is_plain_word(segment) { segment } else { "…" });
        format!("{}{}{}", self.origin, Vec::from_iter(shown).join("/"), path.strip_prefix(own).unwrap_or_default())
    }

    pub fn url(&self) -> String {
        let query = self.query.as_ref().map_or_else(String::new, |query| format!("?{query}"));
        format!("{}{}{query}", self.origin, self.path)
    }
}
