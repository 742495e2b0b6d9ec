use std::collections::BTreeMap;
use std::io::Write;
use std::sync::Arc;

use fastrand::Rng;
use flate2::Compression;
use flate2::write::{GzEncoder, ZlibEncoder};
use serde_json::{Value, json};

use super::DecodeStep::{CloudwatchLogs, Gzip, JsonValues, Zlib, Zstd};
use super::*;
use crate::record::{Page, RecordBuffer, Shard, ShardSession};
use crate::testing::{for_seeds, fuzz, mutate};
use crate::util::time::LogicalTime;

fn compress(step: DecodeStep, data: &[u8]) -> Vec<u8> {
    let mut packed = Vec::new();
    match step {
        Gzip => GzEncoder::new(&mut packed, Compression::fast()).write_all(data).unwrap(),
        Zlib => ZlibEncoder::new(&mut packed, Compression::fast()).write_all(data).unwrap(),
        _ => zstd::stream::copy_encode(data, &mut packed, 1).unwrap(),
    }
    packed
}

fn parts(steps: &[DecodeStep], data: &[u8], room: Room) -> Result<Vec<Vec<u8>>, Undecodable> {
    decode(steps, data, room).map(|expansion| (0..expansion.len()).map(|index| expansion.part(index).into()).collect())
}

fn any_value(random: &mut Rng, depth: u32) -> Value {
    match random.u8(..if depth == 0 { 4 } else { 7 }) {
        0 => [Value::Null, true.into(), false.into()][random.usize(..3)].clone(),
        1 => random.i8(-2..3).into(),
        2 | 3 => ["a", "b", "}\n{", "],[", "\"é\\"][random.usize(..5)].into(),
        4 => (0..random.u8(..3)).map(|_| any_value(random, depth - 1)).collect(),
        _ => any_object(random, depth - 1),
    }
}

fn any_object(random: &mut Rng, depth: u32) -> Value {
    Value::Object((0..random.u8(..4)).map(|_| (random.char('a'..='c').into(), any_value(random, depth))).collect())
}

#[test]
fn every_member_is_decoded_and_a_record_that_is_cut_short_or_runs_on_is_not() {
    for (step, room) in [Gzip, Zlib, Zstd].into_iter().flat_map(|step| [(step, Room::Small), (step, Room::Large)]) {
        let first = compress(step, b"one ");
        let both = [first.clone(), compress(step, b"two")].concat();
        assert_eq!(parts(&[step], &both, room).unwrap(), [b"one two"]);
        for length in (0..both.len()).filter(|length| *length != first.len()) {
            assert!(decode(&[step], &both[..length], room).is_err(), "{step} cut at {length}");
        }
        assert!(decode(&[step], &[&both[..], b"more"].concat(), room).is_err());
    }
}

#[test]
fn a_record_may_fill_its_room_and_no_more() {
    for step in [Gzip, Zlib, Zstd] {
        let of_length =
            |length| decode(&[step], &compress(step, &vec![0; length]), Room::Small).map(|whole| whole.bytes.len());
        assert_eq!([of_length(1 << 20), of_length((1 << 20) + 1)], [Ok(1 << 20), Err(Undecodable::TooLarge)]);
    }
    assert_eq!(decode(&[JsonValues], &b"0 ".repeat(40_000), Room::Small).unwrap_err(), Undecodable::TooLarge);
}

#[test]
fn values_come_out_as_they_went_in_however_they_are_joined() {
    for_seeds(500, |random| {
        let values: Vec<_> = (0..random.usize(2..6)).map(|_| any_value(random, 3)).collect();
        let print = |value: &Value| if random.bool() { value.to_string() } else { format!("{value:#}") };
        let texts: Vec<_> = values.iter().map(print).collect();
        let has_edges = values.iter().all(|value| value.is_object() || value.is_array());
        let joined = match random.u8(..3) {
            0 => format!(" [{}]\n", texts.join(" ,")),
            1 if has_edges => texts.concat(),
            _ => texts.join(["\n", "\r\n\r\n", " "][random.usize(..3)]),
        };
        let found = parts(&[Gzip, JsonValues], &compress(Gzip, joined.as_bytes()), Room::Small).unwrap();
        assert!(found.iter().eq(texts.iter().map(String::as_bytes)), "{joined}");
    });
}

#[test]
fn values_with_nan_are_split_and_stay_as_they_were_written() {
    let lines = [&br#"{"a": NaN}"#[..], br#"{"b": [-Infinity, 1]}"#];
    assert_eq!(parts(&[JsonValues], &lines.join(&b'\n'), Room::Small).unwrap(), lines);
}

fn envelope(kind: &str) -> String {
    let events = [json!({"id": "1", "timestamp": 5, "message": "a \"b\""})];
    json!({"messageType": kind, "owner": "o", "logGroup": "g", "logStream": "s", "logEvents": events}).to_string()
}

#[test]
fn envelopes_open_packed_or_not_and_control_messages_go() {
    let event = br#"{"owner":"o","logGroup":"g","logStream":"s","id":"1","timestamp":5,"message":"a \"b\""}"#;
    let run = ["DATA_MESSAGE", "CONTROL_MESSAGE", "DATA_MESSAGE"].map(envelope);
    let members = run.each_ref().map(|one| compress(Gzip, one.as_bytes())).concat();
    assert_eq!(parts(&[CloudwatchLogs], &members, Room::Small).unwrap(), [event; 2]);
    assert_eq!(parts(&[JsonValues, CloudwatchLogs], run.concat().as_bytes(), Room::Small).unwrap(), [event; 2]);
    for other in ["", "{}", &envelope("a-secret")] {
        assert!(!decode(&[CloudwatchLogs], other.as_bytes(), Room::Small).unwrap_err().to_string().contains("secret"));
    }
}

#[test]
fn fuzzed_records_give_whole_json_values_or_nothing() {
    fuzz(|seed| {
        let mut random = Rng::with_seed(seed);
        let mut data = if random.bool() {
            envelope("DATA_MESSAGE")
        } else {
            format!("{} {}", any_value(&mut random, 3), any_value(&mut random, 2))
        }
        .into_bytes();
        mutate(&mut random, &mut data);
        for part in [JsonValues, CloudwatchLogs]
            .into_iter()
            .flat_map(|step| parts(&[step], &data, Room::Small).unwrap_or_default())
        {
            assert!(serde_json::from_slice::<&serde_json::value::RawValue>(&part).is_ok(), "seed {seed}");
        }
        let is_json = serde_json::from_slice::<&serde_json::value::RawValue>(&data).is_ok();
        assert!(is_json || !passes(&json!({"data": {"a": {"b": [{"exists": false}]}}}), &data), "seed {seed}");
        let mut pattern =
            br#"{"a":[{"anything-but":{"wildcard":["a*\\*"]}},{"numeric":[">",1]}],"$or":[{"b":[{"cidr":"::/8"}]}]}"#
                .to_vec();
        mutate(&mut random, &mut pattern);
        Filter::parse(&[String::from_utf8_lossy(&pattern).into()]).ok();
    });
}

fn passes_as(subject: &Subject, pattern: &Value, data: &[u8]) -> bool {
    let mut records = RecordBuffer::default();
    records.push("42", Some("ann"), data, 1500);
    let page = Page {
        session: Arc::new(ShardSession::new(Shard::new("s", "0"), 0, LogicalTime::now())),
        first_offset: 0,
        records,
    };
    Filter::parse(&[pattern.to_string()]).unwrap().unwrap().passes(page.record(0), subject)
}

fn passes(pattern: &Value, data: &[u8]) -> bool {
    passes_as(&Subject::Kinesis, pattern, data)
}

#[test]
fn each_operator_takes_what_it_should() {
    for (operator, taken, refused) in [
        (json!(5), json!([5.0, [1, [5]]]), json!(["5", 6, {"v": 5}])),
        (json!(null), json!([null]), json!(["", false])),
        (json!({"prefix": "é"}), json!(["é", "éa"]), json!(["aé", "É", 1])),
        (json!({"suffix": {"equals-ignore-case": ".PNG"}}), json!(["a.png", ".Png"]), json!(["png"])),
        (json!({"equals-ignore-case": "Él"}), json!(["éL"]), json!(["éla"])),
        (json!({"wildcard": "a*b*\\*"}), json!(["ab*", "axbb*"]), json!(["ab", "ba*", "a*"])),
        (json!({"wildcard": "a*a"}), json!(["aa"]), json!(["a"])),
        (json!({"cidr": "10.0.0.0/24"}), json!(["10.0.0.255"]), json!(["10.0.1.0", "::1", "x"])),
        (json!({"cidr": "2001:db8::/32"}), json!(["2001:DB8::1"]), json!(["2001:db9::"])),
        (json!({"numeric": [">", 0, "<=", 5]}), json!([5, 1e-9]), json!([0, 5.1, "3"])),
        (json!({"exists": true}), json!([null, [0]]), json!([{}, []])),
        (json!({"exists": false}), json!([{"v": 1}, []]), json!([null, ""])),
        (json!({"anything-but": ["a", 1]}), json!(["b", 2, ["a", "b"]]), json!(["a", 1.0, []])),
        (json!({"anything-but": {"prefix": ["a", "b"]}}), json!(["ca"]), json!(["ac", "b"])),
    ] {
        let is_taken =
            |value: &Value| passes(&json!({"data": {"v": [operator]}}), json!({"v": value}).to_string().as_bytes());
        assert!(taken.as_array().unwrap().iter().all(is_taken), "{operator}");
        assert!(!refused.as_array().unwrap().iter().any(is_taken), "{operator}");
    }
}

#[test]
fn patterns_see_metadata_lambdas_wrappers_and_its_spelling_of_a_change() {
    let either =
        json!({"$or": [{"data": {"a": [1]}}, {"partitionKey": ["ann"], "approximateArrivalTimestamp": [1.5]}]});
    assert!(passes(&either, b"\xff") && !passes(&json!({"data": [{"exists": false}]}), b"{"));
    assert!(passes(&json!({"Filters": [{"Pattern": r#"{"data": {"a.b": [1]}}"#}]}), br#" {"a": {"b": 1}}"#));
    assert!(!passes(&json!({"data": [1]}), ("[".repeat(100_000) + "1" + &"]".repeat(100_000)).as_bytes()));
    let by_ttl = json!({"userIdentity": {"type": ["Service"]}, "eventSourceARN": ["arn"]});
    assert!(passes_as(&Subject::Table("arn".into()), &by_ttl, br#"{"userIdentity": {"Type": "Service"}}"#));
}

#[test]
fn text_that_was_cut_inside_an_emoji_still_matches() {
    let errors = json!({"data": {"m": [{"prefix": "ERROR\n"}]}});
    assert!(passes(&errors, br#"{"m": "ERROR\n cut \ud83d"}"#));
    assert!(passes(&errors, br#"{"\ud83d": 1, "\u006d": "ERROR\n"}"#));
    assert!(!passes(&errors, br#"{"m": "\ud83d"}"#));
}

#[test]
fn a_wrong_pattern_is_refused_with_its_place() {
    for (pattern, words) in [
        (r#"{"data": {"a": 1}}"#, "source.filter[1]: /data/a must be a list"),
        (r#"{"$or": [{"a": [1, {"numeric": [">"]}]}]}"#, "/$or/0/a/1 needs"),
        (r#"{"a": [{"wildcard": "**"}]}"#, "two stars"),
        (r#"{"a": [{"like": "x"}]}"#, "unknown operator"),
        ("{}", "names a field"),
        ("{a", "column 2"),
    ] {
        let refusal = Filter::parse(&[r#"{"a": [1]}"#.into(), pattern.into()]).unwrap_err().to_string();
        assert!(refusal.contains(words), "{refusal}");
    }
}

#[test]
fn filters_agree_with_eventbridge_on_arrays_dots_and_long_integers() {
    let check = |pattern: &str, data: &str, expected: bool| {
        let mut records = RecordBuffer::default();
        records.push("42", None, data.as_bytes(), 0);
        let page = Page {
            session: Arc::new(ShardSession::new(Shard::new("s", "0"), 0, LogicalTime::now())),
            first_offset: 0,
            records,
        };
        let filter = Filter::parse(&[pattern.into()]).unwrap().unwrap();
        assert_eq!(filter.passes(page.record(0), &Subject::Kinesis), expected, "{pattern} on {data}");
    };
    let mixed = r#"{"lines": [{"refund": 1, "tax": 1}, {"sku": 2}]}"#;
    check(r#"{"data": {"lines": {"refund": [{"exists": false}]}}}"#, mixed, false);
    check(r#"{"data": {"lines": {"sku": [2], "tax": [{"exists": false}]}}}"#, mixed, true);
    check(r#"{"data": {"lines": {"sku": [2]}, "lines.refund": [1]}}"#, mixed, false);
    check(r#"{"data.lines.sku": [2]}"#, mixed, true);
    check(r#"{"data": {"a": {"b": [1], "c": [2]}}}"#, r#"{"a.b": 1, "a": {"c": 2}}"#, true);
    for id in ["1234567890123456789", "-123456789012345678901234567899"] {
        let neighbour = format!("{}8", &id[..id.len() - 1]);
        for (entry, expected) in [(id.into(), false), (format!(r#"{{"anything-but": [{id}]}}"#), true)] {
            let pattern = format!(r#"{{"data": {{"id": [{entry}]}}}}"#);
            check(&pattern, &format!(r#"{{"id": {neighbour}}}"#), expected);
            check(&pattern, &format!(r#"{{"id": {id}}}"#), !expected);
        }
    }
    check(r#"{"data": [{"numeric": [">", 9007199254740992]}]}"#, "9007199254740993", true);
    check(r#"{"data": {"a": [1]}}"#, "\u{feff}{\"x\": NaN, \"a\": 1}", true);
}

/// A value of a flattened record: its dotted name, and its index in each array around it.
type FlatField<'a> = (String, &'a Value, BTreeMap<*const Value, usize>);

fn flatten<'a>(name: &str, value: &'a Value, indexes: &BTreeMap<*const Value, usize>) -> Vec<FlatField<'a>> {
    match value {
        Value::Object(fields) => {
            fields.iter().flat_map(|(key, inner)| flatten(&format!("{name}.{key}"), inner, indexes)).collect()
        }
        Value::Array(elements) => {
            let within = |index| indexes.clone().into_iter().chain([(std::ptr::from_ref(value), index)]).collect();
            elements.iter().enumerate().flat_map(|(index, element)| flatten(name, element, &within(index))).collect()
        }
        _ => vec![(name.into(), value, indexes.clone())],
    }
}

/// Each way to choose among the `$or`s, as the lists of its fields by their dotted names.
fn rules_of<'a>(name: &str, pattern: &'a Value) -> Vec<Vec<(String, &'a Value)>> {
    let Value::Object(fields) = pattern else { return vec![vec![(name.into(), pattern)]] };
    fields.iter().fold(vec![Vec::new()], |before, (key, inner)| {
        let choices: Vec<_> = match key.as_str() {
            "$or" => inner.as_array().unwrap().iter().flat_map(|branch| rules_of(name, branch)).collect(),
            _ => rules_of(&format!("{name}.{key}"), inner),
        };
        before.iter().flat_map(|rule| choices.iter().map(|choice| [&rule[..], choice].concat())).collect()
    })
}

/// EventBridge's way: field by field in sorted order, with no two values from different elements of one array.
fn matches_flat(rule: &[(String, &Value)], fields: &[FlatField<'_>], chosen: &BTreeMap<*const Value, usize>) -> bool {
    let Some(((name, entries), rest)) = rule.split_first() else { return true };
    let mut candidates = fields.iter().filter(|(field, _, indexes)| {
        field == name && indexes.iter().all(|(array, index)| chosen.get(array).is_none_or(|known| known == index))
    });
    if entries[0]["exists"] == false {
        return candidates.next().is_none() && matches_flat(rest, fields, chosen);
    }
    candidates.any(|(_, value, indexes)| {
        let is_met = entries[0]["exists"] == true || entries.as_array().unwrap().contains(value);
        is_met && matches_flat(rest, fields, &chosen.clone().into_iter().chain(indexes.clone()).collect())
    })
}

fn any_pattern(random: &mut Rng, depth: u32) -> Value {
    let mut entry = |_| match random.u8(..if depth == 0 { 2 } else { 4 }) {
        0 => (random.char('a'..='c').into(), json!([{"exists": random.bool()}])),
        1 => (random.char('a'..='c').into(), json!([any_value(random, 0), any_value(random, 0)])),
        2 => (random.char('a'..='c').into(), any_pattern(random, depth - 1)),
        _ => ("$or".into(), json!([any_pattern(random, depth - 1), any_pattern(random, depth - 1)])),
    };
    Value::Object((0..=depth % 2).map(&mut entry).collect())
}

#[test]
fn a_filter_agrees_with_a_search_through_the_flattened_record() {
    let mut passed = 0;
    for_seeds(5000, |random| {
        let pattern = any_pattern(random, 2);
        let data = any_object(random, 3);
        let names_a_field_twice = |rule: &Vec<(String, &Value)>| {
            rule.iter().enumerate().any(|(place, (name, _))| rule[..place].iter().any(|(other, _)| other == name))
        };
        if rules_of("", &pattern).iter().any(names_a_field_twice) {
            assert!(Filter::parse(&[pattern.to_string()]).is_err(), "{pattern}");
            return;
        }
        let is_passed = passes(&json!({"data": pattern}), data.to_string().as_bytes());
        let fields = flatten("", &data, &BTreeMap::new());
        let is_expected = rules_of("", &pattern).iter_mut().any(|rule| {
            rule.sort_by(|left, right| left.0.cmp(&right.0));
            matches_flat(rule, &fields, &BTreeMap::new())
        });
        assert_eq!(is_passed, is_expected, "{pattern} on {data}");
        passed += usize::from(is_passed);
    });
    assert!((500..4500).contains(&passed));
}

#[test]
fn a_pattern_that_would_lose_a_condition_or_never_hold_is_refused() {
    for (pattern, cause) in [
        (r#"{"data.a": [1], "data": {"a": [2]}}"#, "two conditions"),
        (r#"{"data": {"a": [1], "$or": [{"a": [2]}, {"b": [2]}]}}"#, "two conditions"),
        (r#"{"data": {"a": [1]}, "data": {"b": [2]}}"#, "twice"),
        (r#"{"data": {"a": [{"numeric": [">", 5, "<", 1]}]}}"#, "no number"),
        (r#"{"data": {"a": [{"numeric": [">", 5, "<=", 5]}]}}"#, "no number"),
        (r#"{"a": [{"exists": false}]}"#, "no record has"),
        (r#"{"$or": [{"a": [1]}, {"data": {"a": [2]}}]}"#, "no record has"),
    ] {
        let filter = Filter::parse(&[pattern.into()]);
        let checked = filter.and_then(|filter| filter.unwrap().check(&[("orders", Subject::Kinesis)], false));
        assert!(checked.is_err_and(|error| error.to_string().contains(cause)), "{pattern}");
    }
    assert!(passes(&json!({"data": {"a": [{"numeric": ["<=", 5, ">=", 5]}]}}), br#"{"a": 5}"#));
}

#[test]
fn case_counts_in_a_payloads_names_and_not_under_equals_ignore_case() {
    assert!(!passes(&json!({"data": {"userIdentity": {"type": ["x"]}}}), br#"{"userIdentity": {"Type": "x"}}"#));
    for (lower, upper) in [("οδος", "ΟΔΟΣ"), ("straße", "STRASSE")] {
        let pattern = json!({"data": {"a": [{"equals-ignore-case": lower}]}});
        assert!(passes(&pattern, json!({"a": upper}).to_string().as_bytes()), "{lower}");
    }
}

#[test]
fn each_joined_value_may_have_its_own_byte_order_mark() {
    let joined = "\u{feff}{\"a\":1}\n\u{feff}{\"a\":\"\u{feff}\"}\n";
    let split = parts(&[DecodeStep::JsonValues], joined.as_bytes(), Room::Large).unwrap();
    assert_eq!(split, ["{\"a\":1}".as_bytes(), "{\"a\":\"\u{feff}\"}".as_bytes()]);
}
