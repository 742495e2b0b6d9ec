//! Helpers for the unit tests.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use fastrand::Rng;

/// Runs a property with each of `count` seeds, and names the seed that breaks it.
pub fn for_seeds(count: u64, mut property: impl FnMut(&mut Rng)) {
    for seed in 0..count {
        let outcome = catch_unwind(AssertUnwindSafe(|| property(&mut Rng::with_seed(seed))));
        assert!(outcome.is_ok(), "the property fails with seed {seed}");
    }
}

/// Runs 10,000 cases, or as many as fit into `FUZZ_SECONDS`.
pub fn fuzz(mut case: impl FnMut(u64)) {
    let length = Duration::from_secs(std::env::var("FUZZ_SECONDS").map_or(0, |seconds| seconds.parse().unwrap()));
    let began = Instant::now();
    let count = (0..).take_while(|seed| *seed < 10_000 || began.elapsed() < length).map(&mut case).count();
    println!("{count} cases");
}

pub fn mutate(random: &mut Rng, bytes: &mut Vec<u8>) {
    const TELLING: &[u8] = b"\"\\{}[],:.-+eE09= \0\xff\x80\x1a\x0a";
    for _ in 0..random.u8(1..4) {
        let at = random.usize(..=bytes.len());
        let byte = if random.bool() { TELLING[random.usize(..TELLING.len())] } else { random.u8(..) };
        let end = bytes.len().min(at + random.usize(..3));
        match random.u8(..3) {
            0 => {
                bytes.drain(at..end);
            }
            1 => {
                bytes.splice(at..end, [byte]);
            }
            _ => {
                bytes.splice(at..at, bytes[at..bytes.len().min(at + random.usize(..60))].to_vec());
            }
        }
    }
}
