//! Encodings. The top level has go-dmux's batches and durations, for the receivers of the HTTP sink.
//!
//! The modules are what sinks write records with. They can change in any release.

mod batch;
pub mod event_time;
pub mod json;
pub(crate) mod kpl;
pub mod lines;
pub mod pointer;
pub(crate) mod reply;
mod scanner;

pub use crate::util::duration::{format as format_duration, parse as parse_duration};
pub use batch::{
    DecodeError, Payload, decode, decode_payload, decode_v2, encode, encode_payload, encode_v2, put_v1, put_v2,
    v1_head_of_one, v2_head_of_one,
};

#[cfg(all(test, feature = "emulator"))]
mod tests;
