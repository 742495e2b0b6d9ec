//! What keeps web pages away from servers on loopback.

use std::net::IpAddr;

use http::HeaderMap;
use http::header::HOST;
use http::uri::Authority;

/// A foreign name that resolves to loopback is how a web page gets around its origin. No browser leaves `Host` out.
pub fn has_foreign_host(headers: &HeaderMap) -> bool {
    let Some(host) = headers.get(HOST) else { return false };
    let Ok(authority) = Authority::try_from(host.as_bytes()) else { return true };
    let name = authority.host();
    !name.eq_ignore_ascii_case("localhost")
        && !name.trim_matches(['[', ']']).parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
}
