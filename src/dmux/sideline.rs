use std::sync::Arc;

use async_trait::async_trait;

use crate::util::Result;

pub(super) type SharedSideline<T> = Arc<dyn Sideline<T>>;

/// Why an item is parked.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Cause {
    /// The last failure.
    pub error: String,
    /// How often the sink was tried.
    pub attempts: u32,
    /// False where the item has no key or the distributor keeps no order, so no later item should follow it.
    pub holds_key: bool,
}

impl Cause {
    /// For an item that is parked by hand, untried, with the later items of its key.
    pub fn new(error: &str) -> Self {
        Self { error: error.into(), attempts: 0, holds_key: true }
    }
}

/// Keeps items that a sink cannot take, and the later items of their keys.
///
/// A failed call is made again, and a crash repeats items, so parking the same item twice must store it once.
#[async_trait]
pub trait Sideline<T: Sync>: Send + Sync + 'static {
    /// Whether the item must go to [`follow`](Self::follow) untried. It is asked for every item: do no I/O here.
    fn is_parked(&self, item: &T) -> bool;

    /// The number of keys that are parked, which `max_keys` limits.
    fn parked_keys(&self) -> usize;

    /// Stores the item durably, and parks its key.
    async fn park(&self, item: &T, cause: &Cause) -> Result<()>;

    /// Stores items of one key, oldest first, behind what is parked, and gives how many of them are now settled.
    ///
    /// `is_parked` is asked again about the first one left. If the key was released it must deny, and the sink gets it.
    async fn follow(&self, items: &[T]) -> Result<usize>;

    /// A chance to learn what other processes have parked or released.
    ///
    /// It is called before each batch enters the stage, and now and then with no items while keys are parked.
    async fn refresh(&self, _batch: &[T]) -> Result<()> {
        Ok(())
    }
}
