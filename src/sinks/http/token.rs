//! `sink.token_file`: a bearer token that something else keeps fresh.

use std::path::Path;
use std::sync::{Arc, Weak};
use std::time::Duration;

use http::HeaderValue;
use parking_lot::RwLock;

use super::endpoint::secret;
use crate::util::WarningLimit;
use crate::util::text_file::read_text;
use crate::{Error, Result};

/// The file is read, not watched, since a swapped link or a write in place may leave its size and time as they were.
const READ_INTERVAL: Duration = Duration::from_millis(400);
const LARGEST_FILE: u64 = 1 << 20;

pub(crate) struct TokenFile(Arc<RwLock<HeaderValue>>);

impl TokenFile {
    pub fn open(path: &Path) -> Result<Self> {
        let header = Arc::new(RwLock::new(read(path)?));
        let watched = Arc::downgrade(&header);
        let path = path.to_owned();
        std::thread::spawn(move || keep_reading(&path, &watched));
        Ok(Self(header))
    }

    pub fn header(&self) -> HeaderValue {
        self.0.read().clone()
    }
}

fn read(path: &Path) -> Result<HeaderValue> {
    let refuse = |problem: &str| Error::setting("sink.token_file", format_args!("{path:?} {problem}"));
    let text = read_text(path, LARGEST_FILE).map_err(|cause| Error::setting("sink.token_file", cause))?;
    match text.trim() {
        "" => Err(refuse("is empty")),
        token => secret(&format!("Bearer {token}")).ok_or_else(|| refuse("must hold one token on one line")),
    }
}

/// A file that is caught in the middle of its rotation leaves the last token in use.
fn keep_reading(path: &Path, header: &Weak<RwLock<HeaderValue>>) {
    let warnings = WarningLimit::default();
    loop {
        std::thread::sleep(READ_INTERVAL);
        let Some(header) = header.upgrade() else { return };
        match read(path) {
            Ok(fresh) => *header.write() = fresh,
            Err(error) => warnings.warn(format_args!("{error}; the last token stays in use")),
        }
    }
}
