//! From settings to a running job, with its status, its admin server and its imports.

pub(crate) mod admin;
pub(crate) mod context;
mod handles;
pub(crate) mod import;
pub(crate) mod page;
pub mod rig;
pub(crate) mod server;
pub(crate) mod settings;
pub(crate) mod status;
