pub mod children;
pub mod client;
#[cfg(feature = "iceberg")]
pub mod iceberg;
pub mod lake;
pub mod memory;
pub mod orders;
#[cfg(feature = "postgres")]
pub mod postgres;
pub mod process;
pub mod proxy;
pub mod receiver;
pub mod s3;
pub mod table;
pub mod tls;

use std::time::Duration;

/// Waits for a condition, on real or virtual time.
pub async fn until(what: &str, mut condition: impl FnMut() -> bool) {
    until_async(what, async || condition()).await;
}

pub async fn until_async(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    let wait = async {
        while !condition().await {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(90), wait).await.unwrap_or_else(|_| panic!("gave up waiting for {what}"));
}

/// Runs `test` on virtual time, with every random choice following from `seed`.
pub fn seeded<T>(seed: u64, test: impl Future<Output = T>) -> T {
    fastrand::seed(seed);
    tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap().block_on(test)
}

/// `LONG_TESTS=1` gives the seeded searches their full length, as in CI.
pub fn is_long_run() -> bool {
    std::env::var_os("LONG_TESTS").is_some()
}

pub fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub fn proptest_config(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { cases, rng_seed, failure_persistence: None, ..Default::default() }
}
