//! go-dmux's three encodings. All numbers are big-endian.

use bytes::{Buf, BufMut};

/// A body that does not follow the encoding.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the body's length differs from its contents")]
#[non_exhaustive]
pub struct DecodeError;

/// One record of a version 2 batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Payload<'a> {
    /// The record's key; empty where it has none.
    pub key: &'a [u8],
    /// The record's offset in its shard.
    pub offset: i64,
    /// The record's data.
    pub data: &'a [u8],
}

fn put_length(out: &mut Vec<u8>, length: usize) {
    out.put_u32(length.try_into().expect("the encodings hold lengths under 4 GiB"));
}

/// A version 1 batch: the count, then each record's length and data.
///
/// ```
/// use shardmux::codec::{decode, encode};
///
/// assert_eq!(decode(&encode([&b"one"[..], b"two"]))?, [b"one", b"two"]);
/// # Ok::<(), shardmux::codec::DecodeError>(())
/// ```
pub fn encode<'a>(records: impl IntoIterator<Item = &'a [u8], IntoIter: ExactSizeIterator>) -> Vec<u8> {
    let mut out = Vec::new();
    put_v1(&mut out, records.into_iter());
    out
}

/// Adds a batch of version 1 to `out`.
pub fn put_v1<'a>(out: &mut Vec<u8>, records: impl ExactSizeIterator<Item = &'a [u8]>) {
    put_length(out, records.len());
    for data in records {
        put_length(out, data.len());
        out.put_slice(data);
    }
}

/// One record as it lies in a version 2 batch: the data's length, the offset, the key's length, key and data.
pub fn encode_payload(payload: Payload<'_>) -> Vec<u8> {
    let mut out = Vec::new();
    put_payload(&mut out, payload);
    out
}

fn put_payload(out: &mut Vec<u8>, payload: Payload<'_>) {
    put_payload_head(out, &payload);
    out.put_slice(payload.data);
}

fn put_payload_head(out: &mut Vec<u8>, payload: &Payload<'_>) {
    put_length(out, payload.data.len());
    out.put_i64(payload.offset);
    put_length(out, payload.key.len());
    out.put_slice(payload.key);
}

/// What comes before the data in a version 1 batch of one record.
pub fn v1_head_of_one(data: &[u8]) -> Vec<u8> {
    let mut out = Vec::new();
    put_length(&mut out, 1);
    put_length(&mut out, data.len());
    out
}

/// What comes before the data in a version 2 batch of one record.
pub fn v2_head_of_one(partition: u32, payload: &Payload<'_>) -> Vec<u8> {
    let mut out = partition.to_be_bytes().to_vec();
    put_length(&mut out, 1);
    put_payload_head(&mut out, payload);
    out
}

/// A version 2 batch: the partition, the count, then each payload.
pub fn encode_v2<'a>(
    partition: u32,
    payloads: impl IntoIterator<Item = Payload<'a>, IntoIter: ExactSizeIterator>,
) -> Vec<u8> {
    let mut out = Vec::new();
    put_v2(&mut out, partition, payloads.into_iter());
    out
}

/// Adds a batch of version 2 to `out`.
pub fn put_v2<'a>(out: &mut Vec<u8>, partition: u32, payloads: impl ExactSizeIterator<Item = Payload<'a>>) {
    out.put_u32(partition);
    put_length(out, payloads.len());
    for payload in payloads {
        put_payload(out, payload);
    }
}

/// Reads what [`encode`] wrote.
pub fn decode(body: &[u8]) -> Result<Vec<&[u8]>, DecodeError> {
    whole(body, |rest| (0..length(rest)?).map(|_| length(rest).and_then(|size| rest.split_off(..size))).collect())
}

/// Reads what [`encode_payload`] wrote.
pub fn decode_payload(body: &[u8]) -> Result<Payload<'_>, DecodeError> {
    whole(body, payload)
}

/// Reads what [`encode_v2`] wrote: the partition and the payloads.
pub fn decode_v2(body: &[u8]) -> Result<(u32, Vec<Payload<'_>>), DecodeError> {
    whole(body, |rest| {
        Some((rest.try_get_u32().ok()?, (0..length(rest)?).map(|_| payload(rest)).collect::<Option<_>>()?))
    })
}

fn whole<'a, T>(mut body: &'a [u8], read: impl FnOnce(&mut &'a [u8]) -> Option<T>) -> Result<T, DecodeError> {
    match read(&mut body) {
        Some(value) if body.is_empty() => Ok(value),
        _ => Err(DecodeError),
    }
}

fn length(rest: &mut &[u8]) -> Option<usize> {
    rest.try_get_u32().ok().map(|length| length as usize)
}

fn payload<'a>(rest: &mut &'a [u8]) -> Option<Payload<'a>> {
    let data_length = length(rest)?;
    let offset = rest.try_get_i64().ok()?;
    let key_length = length(rest)?;
    Some(Payload { key: rest.split_off(..key_length)?, offset, data: rest.split_off(..data_length)? })
}
