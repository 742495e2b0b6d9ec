//! Shares out the process's file handles, so that connections to the sink leave enough for the store and the shards.

use rlimit::Resource;

/// For stdio, the runtime, the store and the listings.
const RESERVED: usize = 32;

fn limit() -> usize {
    Resource::NOFILE.get_soft().map_or(usize::MAX, |soft| soft.try_into().unwrap_or(usize::MAX))
}

pub(crate) fn most_admin_connections() -> usize {
    (limit() / 8).clamp(1, 256)
}

/// Lambda's pool may open a second connection while a worker's first becomes free, so workers get only a third.
pub(crate) fn most_workers() -> usize {
    (limit().saturating_sub(RESERVED) / 3).max(1)
}

/// Why `size` workers are too many, if they are.
pub(crate) fn shortage(size: usize) -> Option<String> {
    (size > most_workers()).then(|| {
        format!(
            "{size} workers need more than the {} file handles of this process, which serve {}; raise `ulimit -n`",
            limit(),
            most_workers()
        )
    })
}
