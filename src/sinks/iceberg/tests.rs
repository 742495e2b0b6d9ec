//! The rules of the specification, and the decisions on positions and expiry.

use serde_json::json;

use super::datum::{Datum, decimal_from_bytes, decimal_to_bytes};
use super::expiry::expired_snapshots;
use super::metadata::Metadata;
use super::new_columns::schema_with_missing_columns;
use super::partition::Transform;
use super::positions::{PositionKeys, PositionSource};
use crate::sinks::columns::{Column, ColumnType, Source};

#[test]
fn transforms_give_the_values_of_the_specification() {
    let hash = |value| Transform::Bucket(i32::MAX).apply(value);
    assert_eq!(hash(Datum::Int(34)), Some(Datum::Int(2_017_239_379)));
    assert_eq!(hash(Datum::Long(34)), Some(Datum::Int(2_017_239_379)));
    assert_eq!(hash(Datum::Text("iceberg".into())), Some(Datum::Int(1_210_000_089)));
    assert_eq!(hash(Datum::Decimal(1420)), Some(Datum::Int(-500_754_589 & i32::MAX)));
    assert_eq!(Transform::Truncate(10).apply(Datum::Int(-1)), Some(Datum::Int(-10)));
    assert_eq!(Transform::Truncate(2).apply(Datum::Text("ключ".into())), Some(Datum::Text("кл".into())));
    for transform in [Transform::Hour, Transform::Day, Transform::Month, Transform::Year] {
        assert_eq!(transform.apply(Datum::Long(-1)), Some(Datum::Int(-1)));
        assert_eq!(transform.apply(Datum::Long(0)), Some(Datum::Int(0)));
    }
    assert_eq!(Transform::Month.apply(Datum::Int(17_486)), Some(Datum::Int(574)));
}

#[test]
fn a_decimal_takes_the_fewest_bytes_that_keep_its_sign() {
    for (number, bytes) in [(0, &[0][..]), (127, &[127]), (128, &[0, 128]), (-128, &[128]), (-129, &[255, 127])] {
        assert_eq!(decimal_to_bytes(number), bytes);
        assert_eq!(decimal_from_bytes(bytes), number);
    }
}

/// `history` has a letter for each snapshot: `s` for ours, `o` for another writer's, and `-` for one that has expired.
/// Ids and sequence numbers count from 1.
fn table(history: &str, head: i64, more: serde_json::Value) -> Metadata {
    let snapshots = history.chars().zip(1..).filter(|(letter, _)| *letter != '-').map(|(letter, id): (_, i64)| {
        let summary = if letter == 's' { json!({"shardmux.job": "shardmux"}) } else { json!({}) };
        json!({"snapshot-id": id, "parent-snapshot-id": id - 1, "sequence-number": id, "timestamp-ms": id,
            "manifest-list": format!("list{id}"), "summary": summary})
    });
    let mut all = json!({"snapshots": Vec::from_iter(snapshots), "current-snapshot-id": head});
    all.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    serde_json::from_value(all).unwrap()
}

#[test]
fn the_positions_are_those_of_the_current_snapshot_through_expiry_and_rollbacks() {
    let job = PositionKeys::of_job("");
    for (history, head, first, last, expected) in [
        ("oss", 3, 2, 3, PositionSource::Properties),
        ("ossoo", 5, 2, 3, PositionSource::Properties),
        ("---oo", 5, 2, 3, PositionSource::Properties),
        ("osos", 3, 2, 4, PositionSource::ManifestList("list2")),
        ("oss", 1, 2, 3, PositionSource::Nowhere),
        ("--os", 3, 2, 4, PositionSource::Lost),
    ] {
        let properties = json!({
            "shardmux.first-sequence-number": first.to_string(), "shardmux.last-sequence-number": last.to_string(),
        });
        let metadata = table(history, head, json!({"properties": properties}));
        assert_eq!(job.source(&metadata), expected, "{history} at {head}");
        assert_eq!(PositionKeys::of_job("other").source(&metadata), PositionSource::Nowhere);
    }
    assert_eq!(job.source(&table("so", 2, json!({}))), PositionSource::ManifestList("list1"));
}

#[test]
fn a_rollback_that_another_job_has_written_over_is_not_missed_after_expiry() {
    let job = PositionKeys::of_job("");
    let properties = json!({"shardmux.first-sequence-number": "1", "shardmux.last-sequence-number": "2"});
    let mut rolled_back = table("ss", 1, json!({"properties": properties}));
    let changes = PositionKeys::of_job("other").changes(&rolled_back, &Default::default(), 3);
    rolled_back.properties.extend(changes.updates);
    assert_eq!(job.source(&rolled_back), PositionSource::ManifestList("list1"));
    assert_eq!(job.source(&table("---oo", 5, json!({"properties": rolled_back.properties}))), PositionSource::Lost);
}

#[test]
fn a_new_column_cannot_take_the_name_of_a_nested_field_or_of_a_partition() {
    let nested = json!({"type": "struct", "fields": [{"id": 2, "name": "b", "type": "long"}]});
    let schema = json!({"schema-id": 0, "fields": [{"id": 1, "name": "a", "type": nested}]});
    let spec =
        json!({"spec-id": 0, "fields": [{"source-id": 2, "field-id": 1000, "name": "part", "transform": "identity"}]});
    let metadata = table("", 0, json!({"schemas": [schema], "partition-specs": [spec]}));
    for (name, is_free) in [("a.b", false), ("part", false), ("a.c", true)] {
        let column = Column { name: name.into(), source: Source::Data, kind: Some(ColumnType::String) };
        assert_eq!(schema_with_missing_columns(&metadata, &[column]).is_ok(), is_free, "{name}");
    }
}

#[test]
fn only_our_own_snapshots_expire_and_only_if_nothing_needs_them() {
    let expired = |more| Vec::from_iter(expired_snapshots(&table("ssosss", 6, more), &PositionKeys::of_job(""), 2, 10));
    assert_eq!(expired(json!({})), [1, 2, 4, 5]);
    assert_eq!(expired(json!({"refs": {"audit": {"snapshot-id": 2, "type": "tag"}}})), [1, 4, 5]);
    assert_eq!(expired(json!({"refs": {"test": {"snapshot-id": 2, "type": "branch"}}})), [4, 5]);
    assert_eq!(expired(json!({"statistics": [{"snapshot-id": 4}]})), [1, 2, 5]);
    assert_eq!(expired(json!({"properties": {"history.expire.min-snapshots-to-keep": "4"}})), [1, 2]);
    assert_eq!(expired(json!({"properties": {"history.expire.max-snapshot-age-ms": "8"}})), [1]);
    assert!(expired(json!({"properties": {"gc.enabled": "false"}})).is_empty());
    let cut_short = table("ss-s-s", 6, json!({}));
    assert_eq!(Vec::from_iter(expired_snapshots(&cut_short, &PositionKeys::of_job(""), 3, 10)), [1, 2]);
}
