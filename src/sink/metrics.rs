//! A sink's own metrics.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;

/// Adds series to the job's `/metrics`. Their names get the prefix `shardmux_`.
#[derive(Clone, Default)]
pub struct Metrics(Arc<Mutex<Vec<Series>>>);

struct Series {
    name: &'static str,
    help: &'static str,
    is_counter: bool,
    label: Option<(&'static str, String)>,
    read: Box<dyn Fn() -> f64 + Send>,
}

/// One series as it is now.
pub(crate) struct Sample {
    pub name: &'static str,
    pub help: &'static str,
    pub is_counter: bool,
    pub label: Option<(&'static str, String)>,
    pub value: f64,
}

/// A number that only grows.
#[derive(Clone, Debug, Default)]
pub struct Counter(Arc<AtomicU64>);

impl Counter {
    /// Gives the new total.
    pub fn add(&self, count: u64) -> u64 {
        self.0.fetch_add(count, Relaxed) + count
    }
}

impl Metrics {
    /// `name` gets the suffix `_total`.
    pub fn counter(&self, name: &'static str, help: &'static str) -> Counter {
        self.add_counter(name, help, None)
    }

    /// One of several counters with the same name, which differ in the `value` of their `label`.
    pub fn labelled_counter(
        &self,
        name: &'static str,
        help: &'static str,
        label: &'static str,
        value: &str,
    ) -> Counter {
        self.add_counter(name, help, Some((label, value.into())))
    }

    fn add_counter(&self, name: &'static str, help: &'static str, label: Option<(&'static str, String)>) -> Counter {
        let counter = Counter::default();
        let total = counter.0.clone();
        self.0.lock().push(Series {
            name,
            help,
            is_counter: true,
            label,
            read: Box::new(move || total.load(Relaxed) as f64),
        });
        counter
    }

    /// `read` is called at each scrape.
    pub fn gauge(&self, name: &'static str, help: &'static str, read: impl Fn() -> f64 + Send + 'static) {
        self.0.lock().push(Series { name, help, is_counter: false, label: None, read: Box::new(read) });
    }

    /// Those of one name lie together.
    pub(crate) fn samples(&self) -> Vec<Sample> {
        let sample = |Series { name, help, is_counter, label, read }: &Series| Sample {
            name,
            help,
            is_counter: *is_counter,
            label: label.clone(),
            value: read(),
        };
        let mut samples: Vec<_> = self.0.lock().iter().map(sample).collect();
        samples.sort_by_key(|sample| sample.name);
        samples
    }
}

impl fmt::Debug for Metrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Metrics").finish_non_exhaustive()
    }
}
