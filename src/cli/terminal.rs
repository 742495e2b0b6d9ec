//! Output for people: lines, questions and progress bars.

use std::io::{self, Write};
use std::sync::LazyLock;
use std::time::Duration;

use anyhow::bail;
use indicatif::{MultiProgress, ProgressBar, ProgressStyle};

use crate::util::Error;

/// Writes a line to stdout. A reader that has gone is no error.
pub(crate) fn say(line: impl std::fmt::Display) -> io::Result<()> {
    writeln!(io::stdout(), "{line}")
        .or_else(|cause| if cause.kind() == io::ErrorKind::BrokenPipe { Ok(()) } else { Err(cause) })
}

pub(crate) fn confirm(question: &str, yes: bool) -> anyhow::Result<()> {
    if yes {
        return Ok(());
    }
    write!(io::stderr(), "{question} [y/N] ")?;
    let mut answer = String::new();
    if io::stdin().read_line(&mut answer)? == 0 {
        writeln!(io::stderr())?;
        bail!(Error::setting("--yes", "stdin gave no answer, so nothing was changed; pass --yes to confirm"));
    }
    if !matches!(answer.trim().to_lowercase().as_str(), "y" | "yes") {
        bail!("nothing was changed");
    }
    Ok(())
}

static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

/// Writes to stderr, with any progress bar kept below. It may block.
pub(crate) fn write_above_bars(line: &[u8]) -> io::Result<()> {
    BARS.suspend(|| io::stderr().write_all(line))
}

/// Runs `write` with any progress bar out of its way, if it writes to the terminal.
pub(crate) fn above_bars<R>(is_terminal: bool, write: impl FnOnce() -> R) -> R {
    if is_terminal { BARS.suspend(write) } else { write() }
}

/// It draws on stderr, and only if that is a terminal.
pub(crate) fn progress_bar(unit: &str) -> ProgressBar {
    bar_of(&format!("{{spinner}} [{{bar:30}}] {{pos}}/{{len}} {unit} {{msg}}"))
}

/// As [`progress_bar`], for work whose size is not known.
pub(crate) fn counter(unit: &str) -> ProgressBar {
    bar_of(&format!("{{spinner}} {{pos}} {unit}"))
}

fn bar_of(template: &str) -> ProgressBar {
    let bar = BARS
        .add(ProgressBar::new(0))
        .with_style(ProgressStyle::with_template(template).expect("the template is valid").progress_chars("=> "));
    if !bar.is_hidden() {
        bar.enable_steady_tick(Duration::from_millis(150));
    }
    bar.with_finish(indicatif::ProgressFinish::AndClear)
}
