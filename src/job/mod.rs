//! From settings to a running job, with its status, its admin server and its imports.

pub(crate) mod admin;
mod builder;
mod cloudwatch;
pub(crate) mod context;
mod handles;
pub(crate) mod import;
mod launch;
pub(crate) mod page;
mod running;
pub(crate) mod server;
pub(crate) mod settings;
pub(crate) mod status;
pub mod test_support;

pub use builder::JobBuilder;
pub use launch::Ending;
pub(crate) use launch::refuse_parked_keys;
pub use running::Job;
