//! The byte budget: what a record costs, who may take how much, and the pool that tasks wait on.

mod allowance;
mod budget;
mod cost;
mod pool;

pub(crate) use allowance::Allowance;
pub use cost::MemoryCost;
pub(crate) use pool::{Account, DecodePermit, Memory, MemoryPool, Reservation};
