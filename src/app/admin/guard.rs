use http::header::{AUTHORIZATION, ORIGIN};
use http::{HeaderMap, StatusCode};
use subtle::ConstantTimeEq;

use crate::app::server::{Refusal, names_loopback};

/// Who may use the POST routes.
pub(super) struct Guard {
    pub token: Option<String>,
    pub is_loopback: bool,
}

impl Guard {
    pub fn admit(&self, headers: &HeaderMap) -> Result<(), Refusal> {
        // Browsers name the page's origin on every POST, and our own page only reads.
        if headers.contains_key(ORIGIN) || headers.contains_key("sec-fetch-site") {
            return Err(Refusal::new(StatusCode::FORBIDDEN, "web pages may not use this route"));
        }
        match &self.token {
            Some(token) if bears(headers, token) => Ok(()),
            Some(_) => Err(Refusal::new(StatusCode::UNAUTHORIZED, "send admin.token as Authorization: Bearer TOKEN")),
            None if self.is_loopback && names_loopback(headers) => Ok(()),
            None => Err(Refusal::new(
                StatusCode::FORBIDDEN,
                "without admin.token this route works only on a loopback address",
            )),
        }
    }
}

fn bears(headers: &HeaderMap, token: &str) -> bool {
    let authorization = headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    authorization.is_some_and(|(scheme, given)| {
        scheme.eq_ignore_ascii_case("bearer") && bool::from(given.trim().as_bytes().ct_eq(token.as_bytes()))
    })
}
