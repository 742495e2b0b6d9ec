//! Listings whose cost does not grow with history.
//!
//! Snapshots, heartbeats, a parked key's slots and an archive's files each form a *series*: names that differ only in a
//! number of fixed width. Most readers need only the highest. So when a whole page lies within one series, the next
//! request starts further on, by a step that doubles while it still finds that series and shrinks once it does not.

use crate::util::Result;

/// One page of a listing, in ascending order of names.
pub(crate) struct ListPage<T> {
    pub entries: Vec<T>,
    pub is_last: bool,
}

/// How the names of one kind of series are made.
#[derive(Clone, Copy, Debug)]
pub struct Naming {
    /// What all names of the series begin with, and this one's number. None for a name that must not be skipped.
    pub split: fn(&str) -> Option<(&str, u128)>,
    /// What the name with this number begins with.
    pub join: fn(&str, u128) -> String,
}

/// A series that has filled a page, and may go on for long.
struct Skipping {
    prefix: String,
    highest: u128,
    /// The range of numbers that one page held. A shorter step saves no request.
    page_span: u128,
    step: u128,
}

impl Naming {
    fn number_in(self, prefix: &str, name: &str) -> Option<u128> {
        let (own_prefix, number) = (self.split)(name)?;
        (own_prefix == prefix).then_some(number)
    }

    /// None unless one series reaches from `first` to `last`.
    fn skip_after(self, first: &str, last: &str, last_step: u128) -> Option<Skipping> {
        let (prefix, highest) = (self.split)(last)?;
        let page_span = highest.checked_sub(self.number_in(prefix, first)?)?;
        Some(Skipping { prefix: prefix.into(), highest, page_span, step: page_span.max(2 * last_step) })
    }
}

/// Lists all but the middle of long series. The first entries of each series are there, and so is its highest.
///
/// `list_after` gives the page that follows a name, which need not exist.
pub(crate) async fn list_ends_of_series<T, F>(naming: Naming, list_after: impl Fn(String) -> F) -> Result<Vec<T>>
where
    T: AsRef<str>,
    F: Future<Output = Result<ListPage<T>>>,
{
    let mut entries: Vec<T> = Vec::new();
    let mut skipping: Option<Skipping> = None;
    loop {
        let after = match &skipping {
            Some(series) => (naming.join)(&series.prefix, series.highest + series.step),
            None => entries.last().map_or("", AsRef::as_ref).into(),
        };
        let page = list_after(after).await?;
        let first = page.entries.first().map(AsRef::as_ref);
        if let Some(series) = &mut skipping
            && first.and_then(|first| naming.number_in(&series.prefix, first)).is_none()
        {
            series.step /= 4;
            if series.step < series.page_span.max(1) {
                skipping = None;
            }
            continue;
        }
        let last_step = skipping.map_or(0, |series| series.step);
        let last = page.entries.last().map(AsRef::as_ref);
        skipping = first.zip(last).and_then(|(first, last)| naming.skip_after(first, last, last_step));
        entries.extend(page.entries);
        if page.is_last {
            return Ok(entries);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use futures_util::FutureExt;

    use super::*;
    use crate::state::names::{NUMBERED, numbered};

    const PAGE: usize = 20;

    /// The names that are found, and the number of requests.
    fn list(names: &[String]) -> (Vec<String>, usize) {
        let requests = Cell::new(0);
        let list_after = |after: String| {
            requests.set(requests.get() + 1);
            let rest = &names[names.partition_point(|name| *name <= after)..];
            let entries = rest.iter().take(PAGE).cloned().collect();
            std::future::ready(Ok(ListPage { entries, is_last: rest.len() <= PAGE }))
        };
        (list_ends_of_series(NUMBERED, list_after).now_or_never().unwrap().unwrap(), requests.get())
    }

    #[test]
    fn the_first_and_highest_of_every_series_are_found() {
        for seed in 0..300 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut names, mut ends) = (Vec::new(), Vec::new());
            for series in 0..random.usize(1..6) {
                let (start, mut number) = (names.len(), random.u64(..1000));
                let longest = [3, 50, 1000][random.usize(..3)];
                for _ in 0..random.usize(1..longest) {
                    number += if random.u8(..100) == 0 { random.u64(1..1 << 40) } else { 1 };
                    names.push(numbered(&format!("logs/{series}"), number));
                }
                ends.extend([names[start].clone(), names[names.len() - 1].clone()]);
            }
            let (found, _) = list(&names);
            assert!(found.is_sorted_by(|left, right| left < right), "seed {seed}");
            assert!(ends.iter().all(|end| found.contains(end)), "seed {seed}");
        }
    }

    #[test]
    fn a_long_series_takes_few_requests() {
        let names: Vec<_> = (0..100_000).map(|number| numbered("log", number)).collect();
        let (found, requests) = list(&names);
        assert_eq!(found.last(), names.last());
        assert!(requests < 50, "{requests} requests, where a whole listing takes 5,000");
    }
}
