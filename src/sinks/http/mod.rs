//! Requests to a service, as go-dmux sends them or as JSON.

mod body;
mod client;
mod connection;
pub(crate) mod connector;
pub(crate) mod endpoint;
mod factory;
mod renewal;
mod request;
mod settings;
pub(crate) mod sink;
mod tls;
pub(crate) mod token;

pub(crate) use endpoint::Endpoint;
pub(crate) use settings::HttpSettings;
