//! Tables and paragraphs that fit 80 columns. What must be cut for that is whole in `--json`.

use console::measure_text_width;
use textwrap::core::Word;
use textwrap::{WordSeparator, WordSplitter};

use crate::record::SequenceNumber;
use crate::util::text::printable;
use crate::util::{duration, time};

const WIDTH: usize = 80;
const GAP: usize = 2;
const INDENT: &str = "    ";
/// Enough to see a position move.
const SEQUENCE_DIGITS: usize = 7;

pub(crate) struct Row<const N: usize> {
    pub cells: [String; N],
    /// Longer texts, which go below the row.
    pub notes: Vec<String>,
}

impl<const N: usize> From<[String; N]> for Row<N> {
    fn from(cells: [String; N]) -> Self {
        Self { cells, notes: Vec::new() }
    }
}

pub(crate) fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = impl Into<Row<N>>>) -> String {
    let mut rows: Vec<Row<N>> =
        [header.map(String::from).into()].into_iter().chain(rows.into_iter().map(Into::into)).collect();
    let mut widths = [0; N];
    for (cell, column) in rows.iter_mut().flat_map(|row| row.cells.iter_mut().zip(0..)) {
        *cell = printable(cell).into_owned();
        widths[column] = measure_text_width(cell).max(widths[column]).min(WIDTH);
    }
    while widths.iter().sum::<usize>() + GAP * (N - 1) > WIDTH {
        if let Some(widest) = widths.iter_mut().max() {
            *widest -= 1;
        }
    }

    let mut lines = Vec::new();
    for Row { cells, notes } in rows {
        let pad = |(cell, width): (&String, usize)| {
            console::pad_str(&shortened(cell, width), width + GAP, console::Alignment::Left, None).into_owned()
        };
        lines.push(cells.iter().zip(widths).map(pad).collect::<String>().trim_end().to_owned());
        lines.extend(notes.iter().map(|note| fill(note, INDENT)));
    }
    lines.join("\n")
}

/// Cuts in the middle, since a shard's name begins with its stream and ends with its number.
fn shortened(text: &str, width: usize) -> String {
    if measure_text_width(text) <= width {
        return text.into();
    }
    let reversed = |text: &str| text.chars().rev().collect::<String>();
    let front = console::truncate_str(text, width / 2, "");
    let back = reversed(&console::truncate_str(&reversed(text), width - width / 2 - 1, ""));
    format!("{front}…{back}")
}

/// A word that no line can hold is cut where the line ends, so that it stays with what comes before it.
fn words(text: &str) -> Box<dyn Iterator<Item = Word<'_>> + '_> {
    Box::new(WordSeparator::AsciiSpace.find_words(text).flat_map(|word| {
        if measure_text_width(&word) > WIDTH - INDENT.len() { word.break_apart(1).collect() } else { vec![word] }
    }))
}

fn fill(text: &str, first_indent: &str) -> String {
    let options = textwrap::Options::new(WIDTH)
        .word_separator(WordSeparator::Custom(words))
        .word_splitter(WordSplitter::NoHyphenation);
    textwrap::fill(&printable(text), options.initial_indent(first_indent).subsequent_indent(INDENT))
}

pub(crate) fn paragraph(text: impl ToString) -> String {
    fill(&text.to_string(), "")
}

/// `subject: words`, on two lines if `subject` is long.
pub(crate) fn headline(subject: impl ToString, words: impl ToString) -> String {
    let [subject, words] = [subject.to_string(), words.to_string()];
    if measure_text_width(&subject) + words.len() + 2 <= WIDTH {
        paragraph(format_args!("{subject}: {words}"))
    } else {
        format!("{}\n{}", paragraph(format_args!("{subject}:")), paragraph(words))
    }
}

pub(crate) fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or_else(|| "-".into(), |value| value.to_string())
}

/// Rounded down to the second.
pub(crate) fn time_cell(at: Option<i64>) -> String {
    or_dash(at.map(|at| time::format(at.saturating_sub(at.rem_euclid(1000)))))
}

pub(crate) fn span_cell(millis: Option<i64>) -> String {
    or_dash(millis.map(|millis| duration::format_rough(time::between(0, millis))))
}

pub(crate) fn sequence_cell(sequence: Option<&SequenceNumber>) -> String {
    or_dash(sequence.map(SequenceNumber::as_str).map(|digits| match digits.len().saturating_sub(SEQUENCE_DIGITS) {
        0 => digits.into(),
        cut => format!("…{}", &digits[cut..]),
    }))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::for_seeds;

    #[test]
    fn a_very_long_word_stays_with_its_phrase() {
        assert!(paragraph(format!("must be a number{}", ".".repeat(200))).starts_with("must be a number..."));
    }

    #[test]
    fn any_table_fits_and_holds_no_control_character() {
        for_seeds(200, |random| {
            let letters: Vec<_> = "a 漢\u{1b}\n-é🙂".chars().collect();
            let mut text = || (0..random.usize(..120)).map(|_| letters[random.usize(..letters.len())]).collect();
            let rows = [(); 3].map(|()| Row { cells: [text(), text(), text(), text()], notes: vec![text()] });
            for line in table(["A", "B", "C", "D"], rows).lines() {
                assert!(measure_text_width(line) <= WIDTH && !line.contains(char::is_control), "{line}");
            }
        });
    }
}
