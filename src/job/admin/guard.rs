use http::header::ORIGIN;
use http::{HeaderMap, StatusCode};

use crate::job::server::{Audience, Refusal, Token};

/// Who may use the POST routes.
pub(crate) struct Guard {
    pub token: Token,
    pub is_loopback: bool,
}

impl Guard {
    pub fn admit(&self, headers: &HeaderMap) -> Result<(), Refusal> {
        // Browsers name the page's origin on every POST, and our own page only reads.
        if headers.contains_key(ORIGIN) || headers.contains_key("sec-fetch-site") {
            return Err(Refusal::new(StatusCode::FORBIDDEN, "web pages may not use this route"));
        }
        if self.token.audience(headers) == Audience::Public {
            return Err(Refusal::new(StatusCode::UNAUTHORIZED, "send admin.token as Authorization: Bearer TOKEN"));
        }
        if self.token.0.is_none() && !self.is_loopback {
            let why = "without admin.token this route works only on a loopback address";
            return Err(Refusal::new(StatusCode::FORBIDDEN, why));
        }
        Ok(())
    }
}
