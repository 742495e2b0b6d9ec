//! AWS keys, for the streams, the store and signed requests alike.

mod chain;
mod keyring;

pub(crate) use chain::Chain;
pub(crate) use keyring::Keyring;
