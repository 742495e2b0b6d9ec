//! The system's allocator, or the binary's where `MIMALLOC` is set, so that one program can play both sides.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::LazyLock;

use mimalloc::MiMalloc;

struct Chosen;

#[global_allocator]
static ALLOCATOR: Chosen = Chosen;

// SAFETY: the name ends in a NUL, and nothing here changes the environment. `std::env` would allocate.
static IS_MIMALLOC: LazyLock<bool> = LazyLock::new(|| unsafe { !nix::libc::getenv(c"MIMALLOC".as_ptr()).is_null() });

macro_rules! forward {
    ($(fn $method:ident($($name:ident: $kind:ty),*) -> $output:ty;)*) => {$(
        unsafe fn $method(&self, $($name: $kind),*) -> $output {
            // SAFETY: the choice never changes, so a block always returns to the allocator that gave it.
            unsafe { if *IS_MIMALLOC { MiMalloc.$method($($name),*) } else { System.$method($($name),*) } }
        }
    )*};
}

// SAFETY: every call goes unchanged to a sound allocator.
unsafe impl GlobalAlloc for Chosen {
    forward! {
        fn alloc(layout: Layout) -> *mut u8;
        fn alloc_zeroed(layout: Layout) -> *mut u8;
        fn dealloc(block: *mut u8, layout: Layout) -> ();
        fn realloc(block: *mut u8, layout: Layout, size: usize) -> *mut u8;
    }
}
