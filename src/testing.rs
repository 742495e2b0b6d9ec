//! Helpers for the unit tests.

use std::panic::{AssertUnwindSafe, catch_unwind};

/// Runs a property with each of `count` seeds, and names the seed that breaks it.
pub fn for_seeds(count: u64, mut property: impl FnMut(&mut fastrand::Rng)) {
    for seed in 0..count {
        let outcome = catch_unwind(AssertUnwindSafe(|| property(&mut fastrand::Rng::with_seed(seed))));
        assert!(outcome.is_ok(), "the property fails with seed {seed}");
    }
}
