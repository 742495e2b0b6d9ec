//! Lambda handlers: as children behind the Runtime API, or as a function on AWS.

pub(crate) mod event;
mod factory;
mod function;
mod reply;
mod runtime;
mod runtime_api;
mod settings;
pub(crate) mod sink;

pub(crate) use settings::LambdaSettings;
