//! The names in an archive. Readers pass over those that begin with `_` or a dot.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode_byte, utf8_percent_encode};
use serde::{Deserialize, Serialize};

use crate::sink::files::Naming;
use crate::util::digest;

/// What the names of [moved](super::moved) records' files begin with.
pub(super) const MOVED: &str = "moved-";
pub(super) const MARKER: &str = "_SUCCESS";

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
const DIGEST_LETTERS: usize = 16;
/// The least `limit` that [`put_escaped`] takes.
pub(super) const SHORTEST_LIMIT: usize = 2 * DIGEST_LETTERS;
const LONGEST_LABEL: usize = 64;

/// How letters beyond ASCII stand in names. It is fixed for an archive, so that one value has one folder.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Letters {
    /// As in format 2. Hive, Spark and Trino take each escaped byte for a letter.
    #[default]
    Escaped,
    Kept,
}

/// Adds `text` as a part of one name, percent-encoded. Past `limit` bytes it is cut, and ends in `~` and a digest.
pub(super) fn put_escaped(out: &mut String, text: &str, limit: usize, letters: Letters) {
    // S3's listings are XML, which cannot hold the last two.
    let is_kept = |letter: char| {
        letters == Letters::Kept
            && !letter.is_ascii()
            && !letter.is_control()
            && !matches!(letter, '\u{fffe}' | '\u{ffff}')
    };
    let start = out.len();
    let mut cut = start;
    for (place, letter) in text.char_indices() {
        match letter {
            '_' | '.' if place == 0 => out.push_str(percent_encode_byte(letter as u8)),
            _ if is_kept(letter) => out.push(letter),
            _ => out.extend(utf8_percent_encode(letter.encode_utf8(&mut [0; 4]), ESCAPED)),
        }
        if out.len() - start < limit - DIGEST_LETTERS {
            cut = out.len();
        }
        if out.len() - start > limit {
            out.truncate(cut);
            out.push('~');
            out.push_str(&digest(text)[..DIGEST_LETTERS]);
            return;
        }
    }
}

/// How the names of one shard's files begin: `STREAM-SHARD-gGENERATION-vLAYOUT`.
pub(super) fn shard_stem(stream: &str, shard: &str, generation: u64, layout: u64) -> String {
    let mut stem = String::new();
    for label in [stream, shard] {
        put_escaped(&mut stem, label, LONGEST_LABEL, Letters::Escaped);
        stem.push('-');
    }
    format!("{stem}g{generation}-v{layout}")
}

/// How the paths of one chain's files begin. The digest keeps chains apart where a file system ignores case.
pub(super) fn chain_prefix(folder: &str, stem: &str) -> String {
    format!("{folder}{stem}-{}-", &digest(&format!("{folder}{stem}"))[..8])
}

pub(super) fn file_path(chain_prefix: &str, number: u64, extension: &str) -> String {
    format!("{chain_prefix}{number:06}{extension}")
}

/// Names sort as their numbers do only up to this one.
pub(super) const LAST_PADDED_NUMBER: u64 = 999_999;

/// The files of each chain, as a series.
pub(super) const CHAINS: Naming = Naming {
    split: |path| {
        let (chain, rest) = path.split_at(path.rfind('-')? + 1);
        let (digits, _extension) = rest.split_once('.')?;
        if digits.len() == 6 { Some((chain, digits.parse().ok()?)) } else { None }
    },
    join: |chain, number| format!("{chain}{:06}", number.min(LAST_PADDED_NUMBER.into())),
};

/// A path that [`file_path`] could have given.
pub(super) struct FileName<'a> {
    pub stem: &'a str,
    pub chain_prefix: &'a str,
    pub number: u64,
}

impl<'a> FileName<'a> {
    pub fn parse(path: &'a str, extension: &str) -> Option<Self> {
        let (chain, digits) = path.strip_suffix(extension)?.rsplit_once('-')?;
        let (stem, _digest) = chain.rsplit('/').next()?.rsplit_once('-')?;
        Some(Self { stem, chain_prefix: &path[..=chain.len()], number: digits.parse().ok()? })
    }
}
