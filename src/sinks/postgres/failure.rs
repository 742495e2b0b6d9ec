//! Whether an error is the fault of a row or of the database.

use tokio_postgres::error::SqlState;

use crate::sink::Failure;
use crate::sinks::excerpt::excerpt;
use crate::util::chain;
use crate::{Error, ErrorKind};

#[derive(Debug)]
pub(super) enum Fault {
    /// Some row cannot be stored, and nothing was.
    Refused(String),
    /// Another session has held a lock for too long.
    Blocked(String),
    /// It has taken too long, perhaps for its size.
    Late(String),
    Outage(String),
}

pub(super) type Outcome<T> = Result<T, Fault>;

impl From<tokio_postgres::Error> for Fault {
    fn from(error: tokio_postgres::Error) -> Self {
        let Some(cause) = error.as_db_error() else { return Self::Outage(format!("PostgreSQL: {}", chain(&error))) };
        let code = cause.code();
        let words =
            format!("PostgreSQL: {} ({})", excerpt(cause.message().as_bytes(), std::iter::empty()), code.code());
        if *code == SqlState::LOCK_NOT_AVAILABLE {
            Self::Blocked(words)
        } else if *code == SqlState::QUERY_CANCELED {
            Self::Late(words)
        } else if is_about_a_row(code) {
            Self::Refused(words)
        } else {
            Self::Outage(words)
        }
    }
}

/// Bad data, a broken constraint, one key twice, a value past a limit, or an exception that a trigger has raised.
fn is_about_a_row(code: &SqlState) -> bool {
    let is_class = |class| code.code().starts_with(class);
    ["21", "22", "23", "44", "54", "P0"].into_iter().any(is_class)
        && *code != SqlState::SEQUENCE_GENERATOR_LIMIT_EXCEEDED
}

impl Fault {
    pub fn into_words(self) -> String {
        let (Self::Refused(words) | Self::Blocked(words) | Self::Late(words) | Self::Outage(words)) = self;
        words
    }

    /// For a statement that only has a type read values. Some, such as `tsvector` and `geometry`, refuse one with an unusual code.
    pub fn of_type_input(error: tokio_postgres::Error) -> Self {
        let is_refusal =
            error.code().is_some_and(|code| [SqlState::SYNTAX_ERROR, SqlState::INTERNAL_ERROR].contains(code));
        if is_refusal { Self::Refused(Self::from(error).into_words()) } else { error.into() }
    }

    /// For a statement that holds no record's values.
    pub fn not_a_refusal(error: tokio_postgres::Error) -> Self {
        match error.into() {
            Self::Refused(words) => Self::Outage(words),
            other => other,
        }
    }
}

impl From<Fault> for Failure {
    fn from(fault: Fault) -> Self {
        match fault {
            Fault::Refused(words) => Self::reject(words),
            Fault::Late(words) => Self::timeout(words),
            other => Self::outage(other.into_words()),
        }
    }
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        Self::new(ErrorKind::Sink, fault.into_words())
    }
}
