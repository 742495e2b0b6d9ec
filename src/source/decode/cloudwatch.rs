//! The envelopes of a CloudWatch Logs subscription.

use std::ops::Range;

use serde::Deserialize;
use serde_json::Deserializer;
use serde_json::value::RawValue;

use super::values::{malformed, text_of};
use super::{Expansion, Room, Undecodable};

const EXPECTED: &str = "an envelope of CloudWatch Logs";

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
enum MessageType {
    DataMessage,
    /// CloudWatch's check that the stream can be written.
    ControlMessage,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Envelope<'a> {
    message_type: MessageType,
    #[serde(borrow)]
    owner: &'a RawValue,
    log_group: &'a RawValue,
    log_stream: &'a RawValue,
    log_events: Vec<LogEvent<'a>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct LogEvent<'a> {
    #[serde(borrow)]
    id: &'a RawValue,
    timestamp: &'a RawValue,
    message: &'a RawValue,
    /// Only where the subscription's pattern names fields.
    extracted_fields: Option<&'a RawValue>,
}

/// An object for each log event of the envelopes at `places`.
pub(super) fn open(bytes: &[u8], places: &[Range<u32>], room: Room) -> Result<Expansion, Undecodable> {
    let mut events =
        Expansion { bytes: Vec::with_capacity((bytes.len() * 3 / 2).min(room.bytes())), parts: Vec::new() };
    for place in places {
        let mut envelopes = Deserializer::from_str(text_of(bytes, place)?).into_iter::<Envelope<'_>>().peekable();
        if envelopes.peek().is_none() {
            return Err(Undecodable::Malformed(format!("it is empty, and not {EXPECTED}")));
        }
        for envelope in envelopes {
            let envelope = envelope.map_err(|cause| malformed(EXPECTED, &cause))?;
            if envelope.message_type == MessageType::DataMessage {
                add_events(&envelope, &mut events, room)?;
            }
        }
    }
    Ok(events)
}

fn add_events(envelope: &Envelope<'_>, events: &mut Expansion, room: Room) -> Result<(), Undecodable> {
    let Envelope { owner, log_group, log_stream, .. } = envelope;
    let head = format!(r#"{{"owner":{owner},"logGroup":{log_group},"logStream":{log_stream},"id":"#);
    for LogEvent { id, timestamp, message, extracted_fields } in &envelope.log_events {
        let extracted = extracted_fields.map_or(["", ""], |fields| [r#","extractedFields":"#, fields.get()]);
        let pieces = [
            &head,
            id.get(),
            r#","timestamp":"#,
            timestamp.get(),
            r#","message":"#,
            message.get(),
            extracted[0],
            extracted[1],
            "}",
        ];
        let start = events.bytes.len();
        let end = start + pieces.iter().map(|piece| piece.len()).sum::<usize>();
        if end > room.bytes() {
            return Err(Undecodable::TooLarge);
        }
        for piece in pieces.iter() {
            events.bytes.extend_from_slice(piece.as_bytes());
        }
        events.parts.push(start as u32..end as u32);
    }
    Ok(())
}
