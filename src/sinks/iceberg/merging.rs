//! Which manifests a commit merges. Each append adds one, and every query reads them all.

use super::manifest_list::ListedManifest;

const MERGE_FROM: usize = 100;
/// Fewer are not worth a merge. It matters only where most manifests are full, or are another writer's.
const FEWEST_TO_MERGE: usize = 16;
const TARGET_BYTES: i64 = 8 << 20;

/// Takes the small ones, and a larger one only once the others together have as many files. So an entry is copied a few
/// times in all, and not at every merge.
pub(super) fn choose(listed: &[ListedManifest], can_merge: impl Fn(&ListedManifest) -> bool) -> Vec<ListedManifest> {
    // The commit adds one more.
    if listed.len() + 1 < MERGE_FROM {
        return Vec::new();
    }
    let files_in = |manifest: &ListedManifest| i64::from(manifest.added_files + manifest.existing_files);
    let mut candidates: Vec<_> =
        listed.iter().filter(|found| can_merge(found) && found.length < TARGET_BYTES / 2).collect();
    if candidates.len() < FEWEST_TO_MERGE {
        return Vec::new();
    }
    candidates.sort_by_key(|manifest| files_in(manifest));
    let mut chosen = Vec::new();
    let mut files = 0;
    let mut bytes = 0;
    for manifest in &candidates {
        let is_much_larger = chosen.len() >= candidates.len() / 2 && files_in(manifest) > files;
        if is_much_larger || bytes + manifest.length > TARGET_BYTES {
            break;
        }
        files += files_in(manifest);
        bytes += manifest.length;
        chosen.push((*manifest).clone());
    }
    chosen.sort_by_key(|manifest| manifest.min_sequence_number);
    chosen
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_year_of_commits_keeps_the_list_short_and_copies_each_entry_only_a_few_times() {
        let manifest = |number: i32, files: i32| ListedManifest {
            sequence_number: number.into(),
            existing_files: files,
            length: 4000 + 100 * i64::from(files),
            ..ListedManifest::default()
        };
        let commits = 365 * 24 * 60;
        let mut listed = Vec::new();
        let mut copied = 0;
        for number in 0..commits {
            let chosen = choose(&listed, |_| true);
            if !chosen.is_empty() {
                listed.retain(|kept| chosen.iter().all(|merged| merged.sequence_number != kept.sequence_number));
                let files = chosen.iter().map(|merged| merged.existing_files).sum();
                copied += files;
                listed.push(manifest(-number, files));
            }
            listed.push(manifest(number, 1));
            assert!(listed.len() < MERGE_FROM);
        }
        assert_eq!(listed.iter().map(|kept| kept.existing_files).sum::<i32>(), commits);
        assert!(copied < 8 * commits, "{copied}");
    }
}
