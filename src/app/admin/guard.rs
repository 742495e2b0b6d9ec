use std::net::IpAddr;

use http::header::{AUTHORIZATION, HOST, ORIGIN};
use http::uri::Authority;
use http::{HeaderMap, StatusCode};
use subtle::ConstantTimeEq;

/// Who may use the POST routes.
pub(super) struct Guard {
    pub token: Option<String>,
    pub is_loopback: bool,
}

impl Guard {
    pub fn admit(&self, headers: &HeaderMap) -> Result<(), (StatusCode, &'static str)> {
        // Browsers name the page's origin on every POST, and this server has no page of its own.
        if headers.contains_key(ORIGIN) || headers.contains_key("sec-fetch-site") {
            return Err((StatusCode::FORBIDDEN, "web pages may not use this route"));
        }
        let text = |name| headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
        let Some(token) = &self.token else {
            // A foreign name that resolves to loopback is how a page gets around its origin.
            let is_local = |host: &str| {
                host.eq_ignore_ascii_case("localhost")
                    || host.trim_matches(['[', ']']).parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
            };
            return match self.is_loopback && text(HOST).parse().is_ok_and(|host: Authority| is_local(host.host())) {
                true => Ok(()),
                false => {
                    Err((StatusCode::FORBIDDEN, "without admin.token this route works only on a loopback address"))
                }
            };
        };
        match text(AUTHORIZATION).split_once(' ') {
            Some((scheme, given))
                if scheme.eq_ignore_ascii_case("bearer")
                    && bool::from(given.trim().as_bytes().ct_eq(token.as_bytes())) =>
            {
                Ok(())
            }
            _ => Err((StatusCode::UNAUTHORIZED, "send admin.token as Authorization: Bearer TOKEN")),
        }
    }
}
