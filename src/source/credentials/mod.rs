//! AWS keys, for the streams, the store and signed requests alike.

mod cache;
mod chain;
mod endpoints;
mod login;

pub(crate) use cache::{CredentialsCache, LookupFailure};
pub(crate) use chain::Chain;
pub use endpoints::{configured_endpoint, domain_of};
