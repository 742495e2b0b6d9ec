//! Finds out which [`Dialect`] the processors speak. The protocol has no handshake, and a client exits on the wrong one.

use std::sync::Arc;

use parking_lot::Mutex;

use super::messages::Dialect;

/// Shared by all children of one command.
#[derive(Clone, Debug, Default)]
pub(super) struct DialectGuess(Arc<Mutex<Guess>>);

#[derive(Debug, Default)]
struct Guess {
    dialect: Dialect,
    /// A child has answered in it, so an exit has some other cause.
    is_confirmed: bool,
}

impl DialectGuess {
    pub fn current(&self) -> Dialect {
        self.0.lock().dialect
    }

    pub fn note_answer(&self, dialect: Dialect) {
        *self.0.lock() = Guess { dialect, is_confirmed: true };
    }

    /// A child has exited on a message in `dialect`.
    pub fn note_exit(&self, dialect: Dialect) {
        let mut guess = self.0.lock();
        if !guess.is_confirmed {
            guess.dialect = dialect.other();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exits_alternate_the_guess_until_a_child_answers() {
        let guess = DialectGuess::default();
        guess.note_exit(Dialect::Current);
        guess.note_exit(Dialect::Current);
        assert_eq!(guess.current(), Dialect::Shutdown, "two children have failed on the same guess");
        guess.note_exit(Dialect::Shutdown);
        guess.note_answer(guess.current());
        guess.note_exit(Dialect::Current);
        assert_eq!(guess.current(), Dialect::Current);
    }
}
