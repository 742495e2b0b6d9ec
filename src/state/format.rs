//! Which format each stored object has.
//!
//! A release ignores unknown fields and refuses a newer format. So an object has a higher format only where ignoring
//! one of its fields would be wrong, and a job that uses nothing new can be upgraded one subtask at a time.

use super::heartbeat::Heartbeat;
use super::job_state::{EndNotice, Generation};
use crate::record::{Checkpoint, Decoding, Snapshot, StreamStart};

pub(crate) trait Stored {
    /// The highest format of this kind of object that this release reads.
    const HIGHEST_FORMAT: u32 = 1;

    /// The lowest format whose readers understand this object.
    fn format(&self) -> u32 {
        1
    }
}

impl Stored for Snapshot {
    const HIGHEST_FORMAT: u32 = 2;

    /// A reader of format 1 would take a live member's index, or take decoded parts for those of an aggregate.
    fn format(&self) -> u32 {
        if self.running_member().is_some() || self.entries().any(is_decoded) { 2 } else { 1 }
    }
}

impl Stored for Heartbeat {
    const HIGHEST_FORMAT: u32 = 2;

    fn format(&self) -> u32 {
        2
    }
}

impl Stored for EndNotice {}

impl Stored for StreamStart {}

impl Stored for Generation {
    const HIGHEST_FORMAT: u32 = 2;

    /// A reader of format 1 would give every stream the job's generation, or misread decoded parts.
    fn format(&self) -> u32 {
        if self.streams.iter().any(|start| start.generation.is_some()) || self.shards.iter().any(is_decoded) {
            2
        } else {
            1
        }
    }
}

impl Stored for Decoding {
    const HIGHEST_FORMAT: u32 = 2;

    fn format(&self) -> u32 {
        2
    }
}

fn is_decoded(checkpoint: &Checkpoint) -> bool {
    !checkpoint.decoding.is_default()
}
