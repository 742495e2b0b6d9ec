//! Names the column of a value that does not fit, in a warning and a metric.

use std::collections::BTreeMap;

use parking_lot::Mutex;

use super::field::Misfit;
use crate::sink::{Counter, Metrics};
use crate::util::WarningLimit;

pub(crate) struct MisfitCounter {
    metrics: Metrics,
    columns: Mutex<BTreeMap<String, (Counter, WarningLimit)>>,
}

impl MisfitCounter {
    pub fn new(metrics: &Metrics) -> Self {
        Self { metrics: metrics.clone(), columns: Mutex::default() }
    }

    /// `outcome` says what the sink does about it.
    pub fn note(&self, column: &str, misfit: Misfit, outcome: &str) {
        let mut columns = self.columns.lock();
        let (counter, warnings) = columns.entry(column.into()).or_insert_with(|| {
            let help = "Values that do not fit their column.";
            (self.metrics.labelled_counter("misfit_values", help, "column", column), WarningLimit::default())
        });
        counter.add(1);
        warnings.warn(format_args!("a value for the column {column:?} {misfit}, so {outcome}"));
    }
}
