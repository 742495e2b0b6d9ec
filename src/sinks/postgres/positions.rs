//! `shardmux_positions`: one row for each job, table and shard.

use std::collections::BTreeMap;

use tokio_postgres::types::Type;

use super::database::Session;
use super::failure::Outcome;
use crate::sink::Move;

pub(super) const TABLE: &str = "shardmux_positions";

pub(super) async fn create_if_absent(session: &Session) -> Outcome<()> {
    if session.table.has_positions {
        return Ok(());
    }
    let sql = format!(
        "CREATE TABLE IF NOT EXISTS {} (
            job text, target text, shard text, position text NOT NULL, PRIMARY KEY (job, target, shard))",
        session.table.beside(TABLE)
    );
    session.create(&sql).await
}

pub(super) async fn read(session: &Session) -> Outcome<BTreeMap<String, String>> {
    let sql = format!("SELECT shard, position FROM {} WHERE job = $1 AND target = $2", session.table.beside(TABLE));
    let rows = session.query(&sql, &[]).await?;
    Ok(rows.iter().map(|row| (row.get(0), row.get(1))).collect())
}

/// False unless every move began where its position stands. The caller must then roll back.
pub(super) async fn make_moves(session: &Session, moves: &[Move]) -> Outcome<bool> {
    let sql = format!(
        "WITH moves AS (SELECT * FROM unnest($3, $4, $5) AS moves(shard, earlier, later)),
         moved AS (
            UPDATE {0} AS stored SET position = later FROM moves
            WHERE job = $1 AND target = $2 AND stored.shard = moves.shard AND position = earlier RETURNING 1),
         begun AS (
            INSERT INTO {0} (job, target, shard, position) SELECT $1, $2, shard, later FROM moves WHERE earlier IS NULL
            ON CONFLICT DO NOTHING RETURNING 1)
         SELECT (SELECT count(*) FROM moved) + (SELECT count(*) FROM begun)",
        session.table.beside(TABLE)
    );
    let keys: Vec<_> = moves.iter().map(|step| &step.key).collect();
    let earlier: Vec<_> = moves.iter().map(|step| &step.from).collect();
    let later: Vec<_> = moves.iter().map(|step| &step.to).collect();
    let arrays = [(&keys as _, Type::TEXT_ARRAY), (&earlier as _, Type::TEXT_ARRAY), (&later as _, Type::TEXT_ARRAY)];
    Ok(session.query(&sql, &arrays).await?[0].get::<_, i64>(0) == moves.len() as i64)
}
