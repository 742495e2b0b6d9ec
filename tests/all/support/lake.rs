//! Reads an archive in a folder back.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::Path;

use super::orders::Pair;
use super::process::pair_of_line;

/// The content of each data file, by its path within the archive.
pub fn files(root: &Path) -> BTreeMap<String, Vec<u8>> {
    let entries = walkdir::WalkDir::new(root).into_iter().flatten().filter(|entry| entry.file_type().is_file());
    let visible = entries.filter(|entry| !entry.file_name().to_str().unwrap().starts_with(['_', '.']));
    let name = |path: &Path| path.strip_prefix(root).unwrap().to_str().unwrap().to_owned();
    visible.map(|entry| (name(entry.path()), std::fs::read(entry.path()).unwrap())).collect()
}

pub fn lines(name: &str, packed: &[u8]) -> Vec<String> {
    let mut text = String::new();
    match name.rsplit('.').next().unwrap() {
        "zst" => zstd::Decoder::new(packed).unwrap().read_to_string(&mut text),
        "gz" => flate2::read::MultiGzDecoder::new(packed).read_to_string(&mut text),
        _ => { packed }.read_to_string(&mut text),
    }
    .unwrap();
    text.lines().map(Into::into).collect()
}

pub fn all_lines(root: &Path) -> Vec<String> {
    files(root).iter().flat_map(|(name, packed)| lines(name, packed)).collect()
}

pub fn pairs(root: &Path) -> Vec<Pair> {
    all_lines(root).iter().map(|line| pair_of_line(&serde_json::from_str(line).unwrap())).collect()
}
