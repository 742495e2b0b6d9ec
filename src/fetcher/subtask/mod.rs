//! One subtask's coordinator: ownership, lineage, watermarks and snapshots.

mod absence;
pub(crate) mod assigner;
mod carried;
pub(crate) mod completion;
pub(crate) mod coordinator;
pub(crate) mod cycle;
pub(crate) mod destination;
pub(crate) mod handle;
mod handover;
pub(crate) mod lineage;
pub(crate) mod ownership;
pub(crate) mod peer_poller;
pub(crate) mod readers;
pub(crate) mod reset_watch;
mod single_flight;
pub(crate) mod snapshotter;
pub(crate) mod tracker;
pub(crate) mod watermark_emitter;
pub(crate) mod watermarks;
