use std::fmt;
use std::sync::Arc;

/// The result of a library call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call or a run failed. The message names the cause and the way out.
#[derive(Clone, Debug)]
pub struct Error {
    kind: ErrorKind,
    message: Arc<str>,
}

/// The class of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A setting is missing or wrong.
    Settings,
    /// A stream is missing, out of reach or may not be read.
    Source,
    /// The state store did not answer or refused a request.
    Store,
    /// Stored state is damaged or of a newer format.
    State,
    /// The sink failed for good.
    Sink,
    /// The reader of a pipe has gone. What it may not have processed comes again in the next run.
    SinkClosed,
    /// Deliveries were still in flight when the drain timeout passed.
    DrainTimeout,
    /// A newer process with the same index, or a reset, took over.
    Replaced,
    /// Records may have expired unread.
    DataLoss,
    /// A stream was deleted and created again under the same name.
    StreamRecreated,
    /// A deserializer or other code of the caller failed.
    Hook,
    /// The call came after the stage or fetcher had stopped.
    Stopped,
    /// A task panicked.
    Panic,
}

impl Error {
    /// An error for a [`Source`](crate::dmux::Source) or other hook to return.
    pub fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self { kind, message: message.to_string().into() }
    }

    /// The class of this error.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// An error of the kind `Settings`, which names the key at fault.
    pub fn setting(key: &str, problem: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Settings, format_args!("{key}: {problem}"))
    }

    /// For a call to AWS that lacks a region.
    pub fn no_region() -> Self {
        Self::new(
            ErrorKind::Settings,
            "no AWS region is set; set AWS_REGION, pass --region, or name the stream by its ARN",
        )
    }

    /// For a task that did not come back.
    pub fn panicked(task: &str, cause: tokio::task::JoinError) -> Self {
        Self::new(ErrorKind::Panic, format_args!("{task} failed: {cause}"))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

impl From<anyhow::Error> for Error {
    fn from(error: anyhow::Error) -> Self {
        error.downcast().unwrap_or_else(|other| Self::new(ErrorKind::Hook, format_args!("{other:#}")))
    }
}

/// An error with its causes on one line, leaving out those that an outer message already quotes.
pub fn chain(error: &(dyn std::error::Error + 'static)) -> String {
    let mut text = error.to_string();
    for cause in std::iter::successors(error.source(), |cause| cause.source()) {
        let cause = cause.to_string();
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    text
}
