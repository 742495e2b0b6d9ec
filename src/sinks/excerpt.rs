//! What is shown of a service's own words.

use crate::util::text::printable;

const SHOWN_BYTES: usize = 200;
/// Anything shorter is no secret, and would blot out ordinary words.
const SHORTEST_SECRET: usize = 6;

/// The start of `body`, safe for a terminal. A service may quote the request, so each of `secrets` is blotted out.
pub(super) fn excerpt<'a>(body: &[u8], secrets: impl Iterator<Item = &'a [u8]>) -> String {
    let mut shown = body[..body.len().min(SHOWN_BYTES)].to_vec();
    for secret in secrets.filter(|secret| secret.len() >= SHORTEST_SECRET).flat_map(spellings) {
        for start in memchr::memmem::find_iter(body, &secret) {
            for byte in shown.iter_mut().skip(start).take(secret.len()) {
                *byte = b'*';
            }
        }
    }
    printable(String::from_utf8_lossy(&shown).trim_end_matches(char::REPLACEMENT_CHARACTER).trim()).into_owned()
}

/// As it is, and as in the JSON of services that escape each `/`.
fn spellings(secret: &[u8]) -> [Vec<u8>; 2] {
    let between_slashes: Vec<_> = secret.split(|byte| *byte == b'/').collect();
    [secret.into(), between_slashes.join(&b"\\/"[..])]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_is_short_escaped_and_shows_no_part_of_a_secret() {
        let secrets = || [&b"s3cr3t-token"[..], b"id"].into_iter();
        assert_eq!(excerpt(b"bad id: s3cr3t-token\r\n\x1b[0m\n", secrets()), "bad id: ************\\r\\n\\u{1b}[0m");
        assert!(excerpt(format!("{}s3cr3t-token", ".".repeat(195)).as_bytes(), secrets()).ends_with(".*****"));
        assert_eq!(excerpt(format!(".{}", "é".repeat(150)).as_bytes(), secrets()), format!(".{}", "é".repeat(99)));
    }
}
