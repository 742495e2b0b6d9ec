//! JSON as producers write it. .NET begins it with a byte order mark, and Python writes `NaN` and `Infinity`.

const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";
const NON_FINITE: [&[u8]; 3] = [b"NaN", b"Infinity", b"-Infinity"];

/// The data from its first character on.
pub fn without_byte_order_mark(data: &[u8]) -> &[u8] {
    data.strip_prefix(BYTE_ORDER_MARK).unwrap_or(data)
}

/// A copy with quotes around each `NaN` and `Infinity`, for JSON that a parser has refused. None if there are none.
pub fn with_non_finite_quoted(data: &[u8]) -> Option<Vec<u8>> {
    quote_non_finite(data, |word| word)
}

/// A copy in standard JSON in which every value keeps its place, for several values that a parser has refused. Each may
/// have its own byte order mark. None if there is nothing to mask.
pub(crate) fn masked(data: &[u8]) -> Option<Vec<u8>> {
    let mut masked = quote_non_finite(data, |word| &word[2..]);
    for start in memchr::memmem::find_iter(data, BYTE_ORDER_MARK) {
        masked.get_or_insert_with(|| data.into())[start..start + BYTE_ORDER_MARK.len()].fill(b' ');
    }
    masked
}

fn quote_non_finite(data: &[u8], between_quotes: fn(&[u8]) -> &[u8]) -> Option<Vec<u8>> {
    let mut quoted = Vec::new();
    let mut copied = 0;
    let mut is_in_string = false;
    let mut place = 0;
    while let Some(byte) = data.get(place) {
        match byte {
            b'"' => is_in_string = !is_in_string,
            b'\\' if is_in_string => place += 1,
            b'N' | b'I' | b'-' if !is_in_string => {
                // A key must have quotes of its own, and plain text must not become JSON.
                let is_value = data[..place].trim_ascii_end().last().is_some_and(|last| b":,[".contains(last));
                if let Some(word) = NON_FINITE.iter().find(|word| is_value && data[place..].starts_with(word)) {
                    for piece in [&data[copied..place], b"\"", between_quotes(word), b"\""] {
                        quoted.extend_from_slice(piece);
                    }
                    copied = place + word.len();
                    place = copied - 1;
                }
            }
            _ => {}
        }
        place += 1;
    }
    if quoted.is_empty() {
        return None;
    }
    quoted.extend_from_slice(&data[copied..]);
    Some(quoted)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_bare_values_are_quoted() {
        let quoted =
            with_non_finite_quoted(br#"{"a": NaN, "b\"NaN": [-Infinity,Infinity, -1], "c": ": NaN"}"#).unwrap();
        assert_eq!(quoted, br#"{"a": "NaN", "b\"NaN": ["-Infinity","Infinity", -1], "c": ": NaN"}"#);
        assert_eq!(with_non_finite_quoted(b"NaN"), None);
    }
}
