use serde::{Deserialize, Serialize};

use crate::util::Error;

const MOST_SUBTASKS: u32 = 32_768;

/// One of the processes of a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Subtask {
    #[serde(rename = "subtask")]
    pub(crate) index: u32,
    pub(crate) parallelism: u32,
}

impl Subtask {
    /// Subtask `index` of `parallelism`, counted from 0.
    pub fn new(index: u32, parallelism: u32) -> Result<Self, Error> {
        if !(1..=MOST_SUBTASKS).contains(&parallelism) {
            return Err(Error::setting("subtask.parallelism", format_args!("must be from 1 to {MOST_SUBTASKS}")));
        }
        if index >= parallelism {
            let problem =
                format!("{index} must be below subtask.parallelism, which is {parallelism}; indexes count from 0");
            return Err(Error::setting("subtask.index", problem));
        }
        Ok(Self { index, parallelism })
    }

    /// This subtask's index.
    pub fn index(self) -> u32 {
        self.index
    }

    /// The number of subtasks in the job.
    pub fn parallelism(self) -> u32 {
        self.parallelism
    }
}

impl Default for Subtask {
    fn default() -> Self {
        Self { index: 0, parallelism: 1 }
    }
}
