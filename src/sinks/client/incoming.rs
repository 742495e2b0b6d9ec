//! The frames that a program sends, and their parser.

use std::io::{self, Read};

use bytes::Buf;

use crate::Position;
use crate::sink::Failure;
use crate::util::text::printable;

/// The most bytes after a frame's length. With that, it fits one atomic write to a pipe on Linux.
const LARGEST_FRAME: usize = 4092;

#[derive(Debug, PartialEq)]
pub(super) enum Incoming {
    Hello {
        version: u32,
    },
    /// The first `handled` records of a batch are done, and the call goes on.
    Progress {
        call: u64,
        handled: u32,
    },
    Answer {
        call: u64,
        answer: Answer,
    },
    Checkpoint {
        request: u64,
        session: u64,
        position: Position,
    },
    Stop,
}

/// It ends a call.
#[derive(Debug, PartialEq)]
pub(super) struct Answer {
    /// So many records from the start of the batch are done.
    pub handled: u32,
    /// What the next record, or the call itself, has failed with.
    pub failure: Option<ProgramFailure>,
}

#[derive(Debug, PartialEq)]
pub(super) struct ProgramFailure {
    pub is_rejection: bool,
    /// Safe for a terminal.
    pub message: String,
}

impl ProgramFailure {
    pub fn into_failure(self) -> Failure {
        if self.is_rejection { Failure::reject(self.message) } else { Failure::retry(self.message) }
    }
}

/// None once the program has closed its end. It may have been killed in the middle of a frame, which then does not count.
pub(super) fn read_frame(input: &mut impl Read) -> Result<Option<Incoming>, String> {
    let mut fill = |buffer: &mut [u8]| match input.read_exact(buffer) {
        Ok(()) => Ok(true),
        Err(cause) if matches!(cause.kind(), io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset) => {
            Ok(false)
        }
        Err(cause) => Err(format!("its pipe cannot be read ({cause})")),
    };
    let mut length = [0; 4];
    if !fill(&mut length)? {
        return Ok(None);
    }
    let length = u32::from_le_bytes(length) as usize;
    if !(1..=LARGEST_FRAME).contains(&length) {
        return Err(format!("a frame has {length} bytes, and must have from 1 to {LARGEST_FRAME}"));
    }
    let mut frame = vec![0; length];
    if !fill(&mut frame)? {
        return Ok(None);
    }
    let mut body = &frame[1..];
    match parse(frame[0], &mut body) {
        Some(incoming) if body.is_empty() => Ok(Some(incoming)),
        _ => Err(format!("a frame of type {} with {length} bytes is malformed", frame[0])),
    }
}

fn parse(kind: u8, body: &mut &[u8]) -> Option<Incoming> {
    Some(match kind {
        b'H' => Incoming::Hello { version: body.try_get_u32_le().ok()? },
        b'P' => Incoming::Progress { call: body.try_get_u64_le().ok()?, handled: body.try_get_u32_le().ok()? },
        b'D' | b'F' => {
            let call = body.try_get_u64_le().ok()?;
            let handled = body.try_get_u32_le().ok()?;
            let failure = if kind == b'F' { Some(failure(body)?) } else { None };
            Incoming::Answer { call, answer: Answer { handled, failure } }
        }
        b'K' => Incoming::Checkpoint {
            request: body.try_get_u64_le().ok()?,
            session: body.try_get_u64_le().ok()?,
            position: Position {
                sequence: str::from_utf8(text(body)?).ok()?.parse().ok()?,
                subsequence: body.try_get_u32_le().ok()?,
            },
        },
        b'S' => Incoming::Stop,
        _ => return None,
    })
}

fn failure(body: &mut &[u8]) -> Option<ProgramFailure> {
    let is_rejection = match body.try_get_u8().ok()? {
        0 => false,
        1 => true,
        _ => return None,
    };
    // A client may cut a long message anywhere.
    Some(ProgramFailure { is_rejection, message: printable(&String::from_utf8_lossy(text(body)?)).into_owned() })
}

fn text<'a>(body: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = body.try_get_u32_le().ok()?;
    body.split_off(..length as usize)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{fuzz, mutate};

    fn frame(kind: u8, fields: &[&[u8]]) -> Vec<u8> {
        let body = fields.concat();
        [&(body.len() as u32 + 1).to_le_bytes()[..], &[kind], &body].concat()
    }

    fn samples() -> [Vec<u8>; 6] {
        let (id, count) = (7u64.to_le_bytes(), 2u32.to_le_bytes());
        [
            frame(b'H', &[&count]),
            frame(b'P', &[&id, &count]),
            frame(b'D', &[&id, &count]),
            frame(b'F', &[&id, &count, &[1], &count, b"\x1b\xc3"]),
            frame(b'K', &[&id, &id, &count, b"42", &count]),
            frame(b'S', &[]),
        ]
    }

    #[test]
    fn a_frame_counts_only_whole_and_with_nothing_left_over() {
        for sample in samples() {
            assert!(matches!(read_frame(&mut &sample[..]), Ok(Some(_))));
            assert!((0..sample.len()).all(|cut| read_frame(&mut &sample[..cut]) == Ok(None)));
            assert!(read_frame(&mut &frame(sample[4], &[&sample[5..], &[0]])[..]).is_err());
        }
        assert!(read_frame(&mut &u32::MAX.to_le_bytes()[..]).unwrap_err().contains("from 1 to 4092"));
    }

    #[test]
    fn fuzzed_frames_never_panic_or_reach_a_terminal_raw() {
        fuzz(|seed| {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut bytes = random.choice(samples()).unwrap();
            mutate(&mut random, &mut bytes);
            if random.bool() && bytes.len() > 4 {
                bytes = frame(bytes[4], &[&bytes[5..]]);
            }
            if let Ok(Some(Incoming::Answer { answer: Answer { failure: Some(failure), .. }, .. })) =
                read_frame(&mut &bytes[..])
            {
                assert!(!failure.message.contains(char::is_control), "{seed}");
            }
        });
    }
}
