//! Exactly once into a destination that stores positions in the same commit as records. This is Trident's
//! transactional state, with a position for each shard in place of a transaction id.
//!
//! 1. The destination's position is the true one. Before a subtask opens a shard, `book.rs` puts it in the place of
//!    the snapshots' own. So a job that is behind skips ahead, and one that is ahead goes back.
//! 2. A commit moves each of its shards from the position that we last saw, or fails as a whole. So no frozen writer,
//!    and no commit that lands late, can store a record twice.
//! 3. After a conflict, or an answer that is lost, the positions are read again. Records that they cover are settled unsent.
//! 4. A position that has gone back means that the destination was restored. Every session of the process is then
//!    dropped, and each subtask starts again from step 1, ended parents included.
//! 5. A shard's first commit also checks that its parents are still ended, since a restore may have undone that.
//! 6. A record that is refused is found by bisection. With a sideline it is committed once more, to be parked.
//! 7. A sink that stages takes records before their commit, and cannot give single ones back. So if a shard among them is
//!    lost, or its position moves, all that is staged is discarded and those shards are read again (`committer/staging.rs`).
//!
//! `backlog.rs` decides what goes into each commit, and `committer.rs` is the one task that calls the sink.

mod api;
mod backlog;
mod book;
mod committer;
mod definition;
mod destination;
mod driver;
mod position;

pub use api::{Commit, Move, ParkedCounts, Staged, Transaction, TransactionalOptions, TransactionalSink};
pub(super) use driver::Transactional;
