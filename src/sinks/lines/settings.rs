use std::path::PathBuf;

use serde::Deserialize;

use crate::util::{Error, Result};

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct FileSettings {
    pub path: PathBuf,
}

impl FileSettings {
    pub fn checked(self) -> Result<Self> {
        match self.path.as_os_str().is_empty() {
            true => Err(Error::setting("sink.path", "is needed for a file sink")),
            false => Ok(self),
        }
    }
}
