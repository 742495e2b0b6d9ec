//! AWS keys, for the streams, the store and signed requests alike.

mod chain;
mod endpoints;
mod keyring;
mod login;

pub(crate) use endpoints::{configured_endpoint, domain_of};

pub(crate) use chain::Chain;
pub(crate) use keyring::{Keyring, LookupFailure};
