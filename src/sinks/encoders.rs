//! The threads that encode and compress files.

use std::sync::LazyLock;
use std::time::Duration;

use tokio::runtime::{Builder, Handle, Runtime};

const MOST_ENCODERS: usize = 4;

/// Each thread keeps a compressor and a heap of its own, so the many threads of the usual pool would breach the bound.
static ENCODERS: LazyLock<Runtime> = LazyLock::new(|| {
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(MOST_ENCODERS);
    Builder::new_current_thread()
        .max_blocking_threads(threads)
        .thread_keep_alive(Duration::from_mins(10))
        .build()
        .expect("a runtime without drivers needs nothing of the system")
});

pub(crate) fn encoders() -> Handle {
    ENCODERS.handle().clone()
}
