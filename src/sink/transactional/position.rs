//! A shard's position as a destination stores it.

use std::cmp::Ordering;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::record::{Checkpoint, Decoding, RawRecord, StreamStart, compare_sequences};
use crate::util::digest;

const FORMAT: u32 = 3;

/// Which reading of a stream a position belongs to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Era {
    /// When the stream was created, if it tells.
    pub created: Option<i64>,
    /// When the generation began, and 0 for the first. Numbers alone would start again if the state were lost.
    began: i64,
    generation: u64,
}

impl Era {
    pub fn new(start: &StreamStart, generation: u64) -> Self {
        Self { created: start.created, began: if generation == 0 { 0 } else { start.decided }, generation }
    }

    pub fn compare(self, other: Self) -> Ordering {
        let by_stream = self.created.zip(other.created).map_or(Ordering::Equal, |(ours, theirs)| ours.cmp(&theirs));
        by_stream.then((self.began, self.generation).cmp(&(other.began, other.generation)))
    }
}

#[derive(Serialize, Deserialize)]
struct Content {
    format: u32,
    #[serde(flatten)]
    era: Era,
    definition: String,
    position: Checkpoint,
}

#[derive(Clone, Debug)]
pub(super) struct StoredPosition {
    /// Exactly as the destination has it.
    pub text: String,
    pub era: Era,
    /// The digest of the filter and statement of the job that has stored it.
    pub definition: String,
    pub checkpoint: Checkpoint,
}

impl StoredPosition {
    pub fn new(era: Era, definition: String, mut checkpoint: Checkpoint) -> Self {
        checkpoint.committed = None;
        checkpoint.settled = Default::default();
        let content = Content { format: FORMAT, era, definition, position: checkpoint };
        let text = serde_json::to_string(&content).expect("a position holds only text and numbers");
        Self { text, era, definition: content.definition, checkpoint: content.position }
    }

    pub fn parse(text: String) -> Result<Self, String> {
        match serde_json::from_str::<Content>(&text) {
            Ok(content) if content.format > FORMAT => Err("has a newer format; upgrade shardmux".into()),
            Ok(Content { era, definition, position, .. }) => Ok(Self { text, era, definition, checkpoint: position }),
            Err(cause) => Err(format!("is unreadable ({cause}); restore it")),
        }
    }

    /// What a snapshot's checkpoint notes of the position that it builds on.
    pub fn digest(&self) -> Arc<str> {
        digest(&self.text).into()
    }

    /// Whether a writer of the same era can have got here from `earlier`.
    pub fn follows(&self, earlier: &Self) -> bool {
        fn progress(at: &Checkpoint) -> impl Ord {
            (at.ended, at.sequence.clone(), at.decoding.epoch, at.subsequence)
        }
        self.era.compare(earlier.era).is_eq() && progress(&self.checkpoint) >= progress(&earlier.checkpoint)
    }

    /// Whether the destination has `record`, which was read under `decoding`.
    pub fn covers(&self, record: RawRecord<'_>, decoding: &Decoding) -> bool {
        let Checkpoint { ended, sequence, subsequence, whole, .. } = &self.checkpoint;
        let Some(sequence) = sequence else { return *ended };
        *ended
            || match compare_sequences(record.sequence(), sequence.as_str()) {
                Ordering::Less => true,
                // Under other steps a record has other parts, so the numbers of its parts say nothing.
                Ordering::Equal => {
                    *whole || (self.checkpoint.decoding.steps == decoding.steps && record.subsequence() <= *subsequence)
                }
                Ordering::Greater => false,
            }
    }
}
