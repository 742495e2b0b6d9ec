//! Keeps what the allocator holds back from taking the process past its memory bound.
//!
//! The allocator keeps freed memory for a while, which saves page faults. With many busy shards that can be as much as
//! the budget itself. So near the bound it is told to keep nothing.

use std::time::Duration;

use mimalloc::sys::mi_option_purge_delay;

/// Half of what the bound allows beside the budget. The other half is for growth between two checks.
const HEADROOM: usize = 64 << 20;
const CHECK_INTERVAL: Duration = Duration::from_millis(20);

/// Watches on a thread of its own until the process ends, since the runtime is busiest just when memory grows.
pub(crate) fn watch(max_buffer: usize) -> std::io::Result<()> {
    let threshold = max_buffer.saturating_add(HEADROOM);
    let usual_delay = mimalloc::option_get(mi_option_purge_delay);
    let check = move || {
        let is_near_bound = memory_stats::memory_stats().is_some_and(|stats| stats.physical_mem > threshold);
        mimalloc::option_set(mi_option_purge_delay, if is_near_bound { 0 } else { usual_delay });
        if is_near_bound {
            mimalloc::collect(true);
        }
    };
    std::thread::Builder::new().name("memory".into()).spawn(move || {
        loop {
            std::thread::sleep(CHECK_INTERVAL);
            check();
        }
    })?;
    Ok(())
}
