//! Text that comes from users and their services.

use std::borrow::Cow;

use sha2::{Digest, Sha256};

/// Users' text, with all that could steer a terminal spelled out.
pub fn printable(text: &str) -> Cow<'_, str> {
    let steers = |c: char| c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    if !text.contains(steers) {
        return text.into();
    }
    text.chars().map(|c| if steers(c) { c.escape_default().to_string() } else { c.into() }).collect::<String>().into()
}

pub(crate) fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Turns users' text into a name that is safe on any file system.
pub fn digest(text: &str) -> String {
    hex::encode(&Sha256::digest(text)[..16])
}
