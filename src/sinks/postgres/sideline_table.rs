//! `shardmux_sideline`: parked records, in the order of their `id`. A key is parked for as long as it has a row.

use tokio_postgres::Row;
use tokio_postgres::types::Type;

use super::database::Session;
use super::failure::{Fault, Outcome};
use crate::sink::{ParkedKey, RecordParts};
use crate::util::digest;
use crate::{ParkedRecord, RawRecord};

pub(super) const TABLE: &str = "shardmux_sideline";
const MOST_BYTES_AT_ONCE: i64 = 4 << 20;
const PARKED_AT: &str = "(extract(epoch FROM parked_at) * 1000)::bigint";

pub(super) struct StoredKey {
    pub key: ParkedKey,
    pub last_id: i64,
}

pub(super) struct StoredRecord {
    pub id: i64,
    pub parked: ParkedRecord,
    pub is_change: bool,
}

/// A record on its way into the sideline.
pub(super) struct Parking<'a> {
    pub record: RawRecord<'a>,
    pub is_change: bool,
    /// None for one that only follows its key.
    pub refusal: Option<&'a str>,
}

/// A key can be too long for an index, and can hold a NUL. So it is kept as bytes, and found by this.
fn digest_of(stream: &str, key: Option<&str>) -> String {
    digest(&serde_json::json!([stream, key]).to_string())
}

fn key_in(row: &Row) -> Option<String> {
    row.get::<_, Option<&[u8]>>("key").map(|key| String::from_utf8_lossy(key).into())
}

pub(super) async fn create_if_absent(session: &Session) -> Outcome<()> {
    if session.table.has_sideline {
        return Ok(());
    }
    let sql = format!(
        "CREATE TABLE IF NOT EXISTS {} (
            job text, target text, key_digest text, id bigint GENERATED ALWAYS AS IDENTITY,
            stream text NOT NULL, key bytea, shard text NOT NULL, sequence text NOT NULL, subsequence bigint NOT NULL,
            record_offset bigint NOT NULL, generation bigint NOT NULL, arrival bigint NOT NULL, event_time bigint NOT NULL,
            is_change boolean NOT NULL, data bytea NOT NULL, error text NOT NULL, attempts bigint NOT NULL,
            parked_at timestamptz NOT NULL DEFAULT now(), PRIMARY KEY (job, target, key_digest, id))",
        session.table.beside(TABLE)
    );
    session.create(&sql).await
}

/// It steps through the index from key to key, so its cost does not grow with the records.
pub(super) async fn keys(session: &Session) -> Outcome<Vec<StoredKey>> {
    if !session.table.has_sideline {
        return Ok(Vec::new());
    }
    let sql = format!(
        "WITH RECURSIVE keys(digest) AS (
            SELECT min(key_digest) {0}
          UNION ALL
            SELECT (SELECT min(key_digest) {0} AND key_digest > digest) FROM keys WHERE digest IS NOT NULL)
         SELECT oldest.*, (SELECT max(id) {0} AND key_digest = digest) AS last_id
         FROM keys, LATERAL (
            SELECT stream, key, error, {PARKED_AT} AS parked_at {0} AND key_digest = digest ORDER BY id LIMIT 1) AS oldest
         ORDER BY stream, key",
        rows_of_job(session)
    );
    let stored = |row: &Row| StoredKey {
        key: ParkedKey {
            stream: row.get("stream"),
            key: key_in(row),
            error: row.get("error"),
            parked_at: row.get("parked_at"),
        },
        last_id: row.get("last_id"),
    };
    Ok(session.query(&sql, &[]).await?.iter().map(stored).collect())
}

fn rows_of_job(session: &Session) -> String {
    format!("FROM {} WHERE job = $1 AND target = $2", session.table.beside(TABLE))
}

/// Keeps a replay from handing these keys back before this transaction ends. False if it already has.
pub(super) async fn hold(session: &Session, keys: &[&StoredKey]) -> Outcome<bool> {
    let sql =
        format!("SELECT {} AND (key_digest, id) IN (SELECT * FROM unnest($3, $4)) FOR KEY SHARE", rows_of_job(session));
    let digests: Vec<_> = keys.iter().map(|stored| digest_of(&stored.key.stream, stored.key.key.as_deref())).collect();
    let ids: Vec<_> = keys.iter().map(|stored| stored.last_id).collect();
    Ok(session.query(&sql, &[(&digests, Type::TEXT_ARRAY), (&ids, Type::INT8_ARRAY)]).await?.len() == keys.len())
}

pub(super) async fn park(session: &Session, records: &[Parking<'_>]) -> Outcome<()> {
    fn each<'a, T>(records: &[Parking<'a>], part: impl Fn(RawRecord<'a>) -> T) -> Vec<T> {
        records.iter().map(|parking| part(parking.record)).collect()
    }
    let sql = format!(
        "INSERT INTO {} (job, target, key_digest, stream, key, shard, sequence, subsequence, record_offset, generation,
                         arrival, event_time, data, is_change, error, attempts)
         SELECT $1, $2, * FROM unnest($3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16)",
        session.table.beside(TABLE)
    );
    let changes: Vec<_> = records.iter().map(|parking| parking.is_change).collect();
    let errors: Vec<_> = records.iter().map(|parking| parking.refusal.unwrap_or("its key is parked")).collect();
    let attempts: Vec<_> = records.iter().map(|parking| i64::from(parking.refusal.is_some())).collect();
    session
        .query(
            &sql,
            &[
                (&each(records, |record| digest_of(record.shard().stream(), record.key())), Type::TEXT_ARRAY),
                (&each(records, |record| record.shard().stream()), Type::TEXT_ARRAY),
                (&each(records, |record| record.key().map(str::as_bytes)), Type::BYTEA_ARRAY),
                (&each(records, |record| record.shard().id()), Type::TEXT_ARRAY),
                (&each(records, RawRecord::sequence), Type::TEXT_ARRAY),
                (&each(records, |record| i64::from(record.subsequence())), Type::INT8_ARRAY),
                (&each(records, |record| record.offset() as i64), Type::INT8_ARRAY),
                (&each(records, |record| record.generation() as i64), Type::INT8_ARRAY),
                (&each(records, RawRecord::arrival), Type::INT8_ARRAY),
                (&each(records, RawRecord::timestamp), Type::INT8_ARRAY),
                (&each(records, RawRecord::data), Type::BYTEA_ARRAY),
                (&changes, Type::BOOL_ARRAY),
                (&errors, Type::TEXT_ARRAY),
                (&attempts, Type::INT8_ARRAY),
            ],
        )
        .await
        .map(drop)
}

/// Up to `limit` records of `key` that follow the one with the id `after`, and not many more bytes than fit a commit.
pub(super) async fn read(session: &Session, key: &ParkedKey, after: i64, limit: i64) -> Outcome<Vec<StoredRecord>> {
    let sql = format!(
        "SELECT *, {PARKED_AT} AS parked_millis FROM (
            SELECT *, sum(length(data)) OVER (ORDER BY id) - length(data) AS bytes_before
            {} AND key_digest = $3 AND id > $4 ORDER BY id LIMIT $5) AS oldest
         WHERE bytes_before < {MOST_BYTES_AT_ONCE} ORDER BY id",
        rows_of_job(session)
    );
    let digest = digest_of(&key.stream, key.key.as_deref());
    let rows = session.query(&sql, &[(&digest, Type::TEXT), (&after, Type::INT8), (&limit, Type::INT8)]).await?;
    rows.iter().map(restore).collect()
}

fn restore(row: &Row) -> Outcome<StoredRecord> {
    let number = |name| row.get::<_, i64>(name);
    let parts = RecordParts {
        stream: row.get("stream"),
        shard: row.get("shard"),
        sequence: row.get("sequence"),
        subsequence: number("subsequence") as u32,
        offset: number("record_offset") as u64,
        generation: number("generation") as u64,
        key: key_in(row),
        data: row.get("data"),
        arrival: number("arrival"),
        timestamp: number("event_time"),
    };
    let record = parts.into_record().map_err(|cause| Fault::Outage(cause.to_string()))?;
    let parked = ParkedRecord::new(record, row.get("error"), number("attempts") as u32, number("parked_millis"));
    Ok(StoredRecord { id: number("id"), parked, is_change: row.get("is_change") })
}

/// Removes the records of `key` up to the id `last`, and gives how many.
pub(super) async fn remove(session: &Session, key: &ParkedKey, last: i64) -> Outcome<u64> {
    let sql = format!(
        "WITH removed AS (DELETE {} AND key_digest = $3 AND id <= $4 RETURNING 1) SELECT count(*) FROM removed",
        rows_of_job(session)
    );
    let digest = digest_of(&key.stream, key.key.as_deref());
    Ok(session.query(&sql, &[(&digest, Type::TEXT), (&last, Type::INT8)]).await?[0].get::<_, i64>(0) as u64)
}

pub(super) async fn note_refusal(session: &Session, key: &ParkedKey, id: i64, error: &str) -> Outcome<()> {
    let sql = format!(
        "UPDATE {} SET error = $5, attempts = attempts + 1 WHERE job = $1 AND target = $2 AND key_digest = $3 AND id = $4",
        session.table.beside(TABLE)
    );
    let digest = digest_of(&key.stream, key.key.as_deref());
    session.query(&sql, &[(&digest, Type::TEXT), (&id, Type::INT8), (&error, Type::TEXT)]).await.map(drop)
}
