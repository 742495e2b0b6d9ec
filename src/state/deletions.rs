//! Notices a store that refuses deletes. No record is lost by that, but old objects pile up without end.

use parking_lot::Mutex;

use crate::record::ReportedProblem;
use crate::util::{Error, Result, WarningLimit};

/// Fewer failures in a row are taken for a passing fault.
const FAILURES_TO_REPORT: u32 = 3;
const REMEDY: &str = "allow deletes in the state (s3:DeleteObject); the old objects then go by themselves";

#[derive(Debug, Default)]
pub(super) struct DeleteMonitor {
    failures: Mutex<Option<Failures>>,
    warnings: WarningLimit,
}

#[derive(Debug)]
struct Failures {
    in_a_row: u32,
    last: Error,
}

impl DeleteMonitor {
    pub fn note(&self, outcome: &Result<()>) {
        let mut failures = self.failures.lock();
        let in_a_row = failures.as_ref().map_or(1, |earlier| earlier.in_a_row.saturating_add(1));
        *failures = outcome.clone().err().map(|last| Failures { in_a_row, last });
        drop(failures);
        if let Some(problem) = self.problem() {
            self.warnings.warn(format_args!("{}; {}", problem.cause, problem.remedy));
        }
    }

    pub fn problem(&self) -> Option<ReportedProblem> {
        let failures = self.failures.lock();
        let lasting = failures.as_ref().filter(|failures| failures.in_a_row >= FAILURES_TO_REPORT)?;
        let cause = format!("old objects pile up in the state: {}", lasting.last);
        Some(ReportedProblem { cause, remedy: REMEDY.into() })
    }
}
