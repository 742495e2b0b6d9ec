use super::number::Number;
use super::*;
use crate::codec::event_time::TimeReader;
use crate::codec::pointer::Pointer;
use crate::sink::RecordParts;

fn fits(kind: &str, json: &str, expected: Option<Value<'_>>) {
    let field = Field::of_json(json);
    assert_eq!(Value::read(&field, &kind.parse().unwrap(), &TimeReader::default()).ok(), expected, "{kind} {json}");
}

#[test]
fn a_column_takes_what_fits_without_loss() {
    fits("int64", "3.0", Some(Value::Whole(3)));
    fits("int64", r#""9223372036854775807""#, Some(Value::Whole(i64::MAX)));
    fits("double", "2", Some(Value::Double(2.0)));
    fits("double", "0.10000000000000001", Some(Value::Double(0.1)));
    fits("boolean", r#""0""#, Some(Value::Boolean(false)));
    fits("boolean", r#""True""#, Some(Value::Boolean(true)));
    fits("timestamp", r#""0001-01-01T00:00:00""#, Some(Value::Whole(-62_135_596_800_000)));
    fits("timestamp", r#""9999-12-31 23:59:59.999999""#, Some(Value::Whole(253_402_300_799_999)));
    fits("timestamp", "1700000000", Some(Value::Whole(1_700_000_000_000)));
    fits("string", r#""a\nb""#, Some(Value::Text("a\nb".into())));
    fits("string", "[1]", Some(Value::Text("[1]".into())));
    fits("string", "null", Some(Value::Null));
    fits("date", r#""1969-12-31""#, Some(Value::Date(-1)));
    fits("decimal(5, 2)", "-1.250e1", Some(Value::Decimal(-1250)));
    fits("list<int64>", "[1, null]", Some(Value::List(vec![Value::Whole(1), Value::Null])));
    fits("struct<a:int64,b:date>", r#"{"A": 1, "c": 2}"#, Some(Value::Struct(vec![Value::Whole(1), Value::Null])));
    for (kind, json) in [
        ("int64", "9223372036854775808"),
        ("int64", "3.0000000000000001"),
        ("double", "1e999"),
        ("double", "1e-999"),
        ("double", "9007199254740993"),
        ("double", r#""NaN""#),
        ("boolean", "2"),
        ("timestamp", "300000000000000"),
        ("date", r#""2024-03-05T10:00:00Z""#),
        ("date", "5"),
        ("decimal(5,2)", "1.005"),
        ("decimal(5,2)", "1000"),
        ("string", r#""\ud83d""#),
        ("map<string,int64>", r#"{"a": "x"}"#),
        ("list<string>", "1"),
    ] {
        fits(kind, json, None);
    }
}

#[test]
fn a_decimal_keeps_every_digit_wherever_its_point_stands() {
    crate::testing::for_seeds(500, |random| {
        let (whole, scale) = (random.i128(-(10i128.pow(38))..10i128.pow(38)), random.i64(0..38));
        let digits = format!("{:0>39}", whole.abs());
        let (before, after) = digits.split_at(39 - scale as usize);
        let sign = if whole < 0 { "-" } else { "" };
        for text in [format!("{sign}{before}.{after}00"), format!("{whole}e-{scale}")] {
            assert_eq!(Number::parse(&text).unwrap().scaled(scale), Some(whole), "{text}");
        }
        let double = f64::from_bits(random.u64(..0x7ff0 << 48));
        assert_eq!(Field::of_json(format!("{double:e}")).float(), Ok(double));
    });
}

#[test]
fn a_time_keeps_its_nanoseconds_and_no_unit_is_guessed() {
    let read = |json: &str| Field::of_json(json).nanoseconds(&TimeReader::default()).ok();
    for json in
        ["1700000000.123456", "1700000000123.456", "1700000000123456000", "\"2023-11-14T23:13:20.123456+01:00\""]
    {
        assert_eq!(read(json), Some(1_700_000_000_123_456_000), "{json}");
    }
    assert_eq!([read("5"), read("\"now\""), read("true")], [None; 3]);
}

#[test]
fn a_type_reads_back_as_it_is_shown_and_a_wrong_one_is_refused() {
    let kind: ColumnType = " List<Struct<order id: decimal(9, 2), tags: map<string, date>>> ".parse().unwrap();
    assert_eq!(kind.to_string(), "list<struct<order id:decimal(9,2),tags:map<string,date>>>");
    let deep = "list<".repeat(100_000);
    for text in
        ["decimal", "decimal(39,0)", "decimal(2,3)", "map<int64,date>", "struct<a:date,A:date>", "list<>", &deep]
    {
        assert!(text.parse::<ColumnType>().is_err());
    }
}

fn texts(data: &str, is_change: bool, sources: Vec<Source>) -> Vec<String> {
    let record =
        RecordParts { data: data.into(), sequence: "1".into(), ..RecordParts::default() }.into_record().unwrap();
    let text = |field: &Field<'_>| field.text().map_or_else(|misfit| misfit.to_string(), Into::into);
    FieldReader::new(sources).read(record.raw(), is_change, |row| row.fields.iter().map(text).collect())
}

#[test]
fn a_name_takes_its_own_case_first_and_never_chooses_between_two_others() {
    let data = "\u{feff}{\"Region\": 1, \"region\": 2, \"ID\": 3, \"Ab\": 4, \"aB\": 5, \"x\": NaN}";
    let found = texts(data, false, ["region", "id", "ab", "x", "y"].map(Source::for_name).into());
    assert_eq!(found, ["2", "3", "is in several fields whose names differ only in case", "NaN", "is missing"]);
}

#[test]
fn a_change_of_dynamodb_has_the_fields_of_its_new_image() {
    let number = "12345678901234567890123456789012345678";
    let data = format!(
        r#"{{"eventName": "MODIFY", "dynamodb": {{"Keys": {{"id": {{"S": "a"}}}},
            "NewImage": {{"n": {{"N": "{number}"}}, "m": {{"M": {{"l": {{"L": [{{"NULL": true}}, {{"NS": ["1"]}}]}}}}}}}}}}}}"#
    );
    let pointer = |text| Source::Pointer(Pointer::parse(text).unwrap());
    let found = texts(&data, true, vec![Source::for_name("n"), pointer("/m/l"), pointer("/eventName")]);
    assert_eq!(found, [number, "[null,[1]]", "MODIFY"]);
}

#[test]
fn the_inferred_columns_hold_every_sampled_value() {
    let records = [
        r#"{"n": 1, "price": 3, "big": 1, "at": "2024-03-05", "id": "20240305", "any": 1, "lines": [{"sku": "a"}]}"#,
        r#"{"N": null, "price": 0.5, "big": 9007199254740993.5, "at": "2024-03-05T10:00:00Z", "any": [], "lines": [{"n": 2}]}"#,
    ];
    let mut sample = Sample::default();
    for data in records.iter().chain(&["no JSON"]) {
        sample.add(data.as_bytes(), false);
    }
    let kinds: Vec<_> = sample.columns().iter().map(|column| column.kind.to_string()).collect();
    let lines = "list<struct<sku:string,n:int64>>";
    assert_eq!(kinds, ["int64", "double", "decimal(38,1)", "timestamp", "string", "string", lines]);
    assert_eq!((sample.objects, sample.others, sample.lacks_fields), (2, 1, false));
    sample.add(br#"{"e": 1, "E": 2}"#, false);
    assert!(sample.lacks_fields);
}
