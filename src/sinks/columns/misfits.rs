//! Names the column of a value that does not fit: in a warning and a metric, and in `status` if that goes on.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;

use super::field::Misfit;
use super::value::Value;
use crate::sink::{Counter, JobSignals, Metrics, SinkContext};
use crate::util::WarningLimit;

/// A value that fits takes 1 off a column's score, so the score rises once more than a fifth do not.
const MISFIT_SCORE: u32 = 4;
/// A problem begins here, and ends at 0.
const PROBLEM_SCORE: u32 = 40;
const HIGHEST_SCORE: u32 = 100;

struct Tally {
    counter: Counter,
    warnings: WarningLimit,
    score: u32,
}

pub(crate) struct MisfitCounter {
    metrics: Metrics,
    signals: JobSignals,
    columns: Mutex<BTreeMap<String, Tally>>,
    /// The columns with a score. While there are none, a value that fits takes no lock.
    suspects: AtomicUsize,
}

impl MisfitCounter {
    pub fn new(context: &SinkContext<'_>) -> Self {
        let (metrics, signals) = (context.metrics.clone(), context.signals.clone());
        Self { metrics, signals, columns: Mutex::default(), suspects: AtomicUsize::new(0) }
    }

    /// `outcome` says what the sink does about it.
    pub fn note(&self, column: &str, misfit: Misfit, outcome: &str) {
        let mut columns = self.columns.lock();
        let tally = columns.entry(column.into()).or_insert_with(|| {
            let help = "Values that do not fit their column.";
            let counter = self.metrics.labelled_counter("misfit_values", help, "column", column);
            Tally { counter, warnings: WarningLimit::default(), score: 0 }
        });
        tally.counter.add(1);
        tally.warnings.warn(format_args!("a value for the column {column:?} {misfit}, so {outcome}"));
    }

    /// For a sink that goes on after a misfit, and so would show nothing in `status`. Gives the value if it fits.
    #[inline]
    pub fn judge<'a>(&self, column: &str, read: Result<Value<'a>, Misfit>, outcome: &str) -> Option<Value<'a>> {
        match read {
            Ok(value) => {
                if self.suspects.load(Relaxed) > 0 && value != Value::Null {
                    self.lower_score(column);
                }
                Some(value)
            }
            Err(misfit) => {
                self.note(column, misfit, outcome);
                self.raise_score(column, misfit, outcome);
                None
            }
        }
    }

    fn raise_score(&self, column: &str, misfit: Misfit, outcome: &str) {
        let mut columns = self.columns.lock();
        let Some(Tally { score, .. }) = columns.get_mut(column) else { return };
        let before = std::mem::replace(score, HIGHEST_SCORE.min(*score + MISFIT_SCORE));
        if before == 0 {
            self.suspects.fetch_add(1, Relaxed);
        }
        if before < PROBLEM_SCORE && *score >= PROBLEM_SCORE {
            let cause = format!("the values of the column {column:?} have stopped fitting: one {misfit}, so {outcome}");
            let remedy = "fix the producer, or read the field into a new column of its new type".into();
            self.signals.report_problem(column, cause, remedy);
        }
    }

    fn lower_score(&self, column: &str) {
        let mut columns = self.columns.lock();
        let Some(Tally { score: score @ 1.., .. }) = columns.get_mut(column) else { return };
        *score -= 1;
        if *score == 0 {
            self.suspects.fetch_sub(1, Relaxed);
            self.signals.clear_problem(column);
        }
    }
}
