//! The names of the objects in a store.

use super::job_state::NoticeId;
use super::series::Naming;

pub(super) const GENERATIONS: &str = "generations";
pub(super) const SUBTASKS: &str = "subtasks";

/// They lie beside the snapshots, so that one listing finds both.
pub(super) const DECODINGS: &str = "subtasks/decodings";

/// Padded, so that names sort as their numbers do.
pub(super) fn numbered(folder: &str, number: u64) -> String {
    format!("{folder}/{number:020}.json")
}

pub(super) fn split_numbered(name: &str) -> Option<(&str, u64)> {
    let (folder, digits) = name.strip_suffix(".json")?.rsplit_once('/')?;
    if digits.len() == 20 { Some((folder, digits.parse().ok()?)) } else { None }
}

/// The series of [`numbered`] names, one for each folder.
pub(super) const NUMBERED: Naming = Naming {
    split: |name| split_numbered(name).map(|(folder, number)| (folder, number.into())),
    join: |folder, number| format!("{folder}/{number:020}"),
};

/// As [`NUMBERED`], under [`SUBTASKS`]. Notices have random numbers, and each of them counts.
pub(super) const SNAPSHOTS: Naming =
    Naming { split: |name| (NUMBERED.split)(name).filter(|(folder, _)| !folder.ends_with("/ends")), ..NUMBERED };

pub(super) fn snapshot_folder(index: u32) -> String {
    format!("{SUBTASKS}/{index}")
}

/// Notices lie beside the snapshots, so that one listing finds both.
pub(super) fn notice_name(id: NoticeId) -> String {
    numbered(&format!("{}/ends", snapshot_folder(id.index)), id.number)
}

/// An object under [`SUBTASKS`].
pub(super) enum SubtaskObject {
    Snapshot { index: u32, id: u64 },
    Notice(NoticeId),
    Decoding { epoch: u64 },
}

impl SubtaskObject {
    pub fn parse(name: &str) -> Option<Self> {
        let (folder, number) = split_numbered(name)?;
        if folder == DECODINGS {
            return Some(Self::Decoding { epoch: number });
        }
        let within = folder.strip_prefix(SUBTASKS)?.strip_prefix('/')?;
        Some(match within.strip_suffix("/ends") {
            Some(index) => Self::Notice(NoticeId { index: index.parse().ok()?, number }),
            None => Self::Snapshot { index: within.parse().ok()?, id: number },
        })
    }
}

/// Whether shardmux could have written an object of this name. Editors and desktops leave copies and other files.
pub(super) fn is_ours(name: &str) -> bool {
    let Some((folder, stem)) = name.strip_suffix(".json").and_then(|name| name.rsplit_once('/')) else { return false };
    let is_folder = folder.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'/');
    is_folder && matches!(stem.len(), 20 | 32) && stem.bytes().all(|byte| byte.is_ascii_hexdigit())
}
