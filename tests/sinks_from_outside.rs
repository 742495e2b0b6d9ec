//! Compiles the built-in sinks outside the crate, which proves that they use nothing that a user's sink could not.
#![allow(dead_code, unused_imports, reason = "nothing here calls them")]

use shardmux::*;

#[cfg(not(test))]
#[path = "../src/sinks/mod.rs"]
mod sinks;
