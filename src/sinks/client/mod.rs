//! A program as the sink. It starts shardmux as its child, and they exchange frames on our stdin and stdout.
//!
//! docs/client-protocol.md has the protocol. Each mode is a sink of its own on one [`connection`]. A frame that is
//! malformed, or that does not fit the calls that are open, stops the job and settles nothing.

mod by_key;
mod by_shard;
mod connection;
mod incoming;
mod outgoing;
mod processors;
mod settings;

pub(crate) use settings::ClientSettings;
