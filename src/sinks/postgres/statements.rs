//! The SQL that writes a batch. Each column is one array parameter, so a record's text never becomes SQL.

use tokio_postgres::Client;
use tokio_postgres::types::{ToSql, Type};

use super::batch::{Batch, BatchColumn};
use super::failure::{Fault, Outcome};
use super::names::quote;
use super::settings::{Mode, PostgresSettings};
use super::table::Table;

#[derive(Default)]
pub(super) struct Statement<'a> {
    pub sql: String,
    pub parameters: Vec<(&'a (dyn ToSql + Sync), Type)>,
}

impl<'a> Statement<'a> {
    /// Gives the name under which [`rows`](Self::rows) has the array's elements.
    fn bind(&mut self, array: &'a (dyn ToSql + Sync), kind: Type) -> String {
        self.parameters.push((array, kind));
        format!("v{}", self.parameters.len())
    }

    fn value_of(&mut self, column: &'a BatchColumn, rows: usize) -> String {
        let kind = column.kind.sql();
        let value = format!("{}::{kind}", self.bind(&column.values, Type::TEXT_ARRAY));
        match &column.default {
            Some(default) if column.given_rows < rows => {
                let is_given = self.bind(&column.is_given, Type::BOOL_ARRAY);
                format!("CASE WHEN {is_given} THEN {value} ELSE ({default})::{kind} END")
            }
            _ => value,
        }
    }

    /// A query for `values` in each row that `is_wanted`, in the order of the batch.
    fn rows(&mut self, values: &[String], is_wanted: &'a Vec<bool>) -> String {
        let condition = self.bind(is_wanted, Type::BOOL_ARRAY);
        let arrays: Vec<_> =
            (1..=self.parameters.len()).map(|number| format!("unnest(${number}) AS v{number}")).collect();
        format!("SELECT {} FROM (SELECT {}) AS sent WHERE {condition}", values.join(", "), arrays.join(", "))
    }
}

fn names<'a>(columns: impl IntoIterator<Item = &'a &'a BatchColumn>) -> String {
    columns.into_iter().map(|column| quote(&column.name)).collect::<Vec<_>>().join(", ")
}

fn insert<'a>(table: &Table, batch: &'a Batch<'_>, mode: Mode) -> Statement<'a> {
    let mut statement = Statement::default();
    // A column that no row has is left to the table. An empty batch is for `check`, which tries them all.
    let given: Vec<_> = batch.columns.iter().filter(|column| column.given_rows > 0 || batch.len() == 0).collect();
    let values: Vec<_> = given.iter().map(|column| statement.value_of(column, batch.len())).collect();
    let list = if given.is_empty() { String::new() } else { format!("({})", names(&given)) };
    statement.sql =
        format!("INSERT INTO {} {list} {}", table.beside(&table.name), statement.rows(&values, &batch.is_written));
    if mode == Mode::Upsert {
        let (keys, others): (Vec<_>, Vec<_>) = batch.columns.iter().partition(|column| column.is_key);
        // A change replaces the whole row, but a serial number stays.
        let replaced = others.iter().filter(|column| column.given_rows > 0 || !column.is_serial());
        let updates: Vec<_> = replaced.map(|column| format!("{0} = excluded.{0}", quote(&column.name))).collect();
        let action = if updates.is_empty() { "NOTHING".into() } else { format!("UPDATE SET {}", updates.join(", ")) };
        statement.sql += &format!(" ON CONFLICT ({}) DO {action}", names(&keys));
    }
    statement
}

pub(super) fn delete<'a>(table: &Table, batch: &'a Batch<'_>) -> Statement<'a> {
    let mut statement = Statement::default();
    let keys: Vec<_> = batch.columns.iter().filter(|column| column.is_key).collect();
    let values: Vec<_> = keys.iter().map(|column| statement.value_of(column, batch.len())).collect();
    let rows = statement.rows(&values, &batch.is_deletion);
    statement.sql = format!("DELETE FROM {} WHERE ({}) IN ({rows})", table.beside(&table.name), names(&keys));
    statement
}

fn own_statement<'a>(sql: &str, batch: &'a Batch<'_>) -> Statement<'a> {
    let mut statement = Statement::default();
    let mut values = Vec::new();
    for column in &batch.columns {
        // SQL reads `totalCents` as `totalcents`, unless it stands in quotes.
        let quoted = quote(&column.name);
        let name = if sql.contains(&quoted) { quoted } else { quoted.to_ascii_lowercase() };
        values.push(format!("{} AS {name}", statement.value_of(column, batch.len())));
    }
    statement.sql = with_batch(sql, &statement.rows(&values, &batch.is_written));
    statement
}

/// A statement can have only one `WITH`, so `batch` joins the user's if there is one.
fn with_batch(sql: &str, rows: &str) -> String {
    match after_keyword(sql, "with") {
        None => format!("WITH batch AS ({rows})\n{sql}"),
        Some(rest) => match after_keyword(rest, "recursive") {
            Some(rest) => format!("WITH RECURSIVE batch AS ({rows}),{rest}"),
            None => format!("WITH batch AS ({rows}),{rest}"),
        },
    }
}

/// What follows `keyword`, if that is the first word outside comments.
fn after_keyword<'a>(sql: &'a str, keyword: &str) -> Option<&'a str> {
    let mut sql = sql.trim_start();
    while let Some((_, end)) = [("--", "\n"), ("/*", "*/")].into_iter().find(|(start, _)| sql.starts_with(start)) {
        sql = sql.split_once(end)?.1.trim_start();
    }
    let (word, rest) = sql.split_at(sql.find(|character: char| !character.is_alphanumeric() && character != '_')?);
    word.eq_ignore_ascii_case(keyword).then_some(rest)
}

/// The insert, the upsert, or the user's own statement.
pub(super) fn main_statement<'a>(table: &Table, batch: &'a Batch<'_>, settings: &PostgresSettings) -> Statement<'a> {
    match &settings.statement {
        Some(sql) => own_statement(sql, batch),
        None => insert(table, batch, settings.mode),
    }
}

/// Deletions go first, since they may free a unique value that a written row takes.
pub(super) async fn write(
    client: &Client,
    table: &Table,
    batch: &Batch<'_>,
    settings: &PostgresSettings,
) -> Outcome<()> {
    // The driver answers a refusal with smaller batches.
    if batch.mixes_serial_numbers() {
        return Err(Fault::Refused("rows with and without their serial number".into()));
    }
    for column in batch.columns.iter().filter(|column| column.given_rows > 0 && column.kind.reads_its_own_text()) {
        let sql = format!("SELECT count(value::{}) FROM unnest($1) AS value", column.kind.sql());
        client.execute_typed(&sql, &[(&column.values, Type::TEXT_ARRAY)]).await.map_err(Fault::of_type_input)?;
    }
    if batch.is_deletion.contains(&true) {
        let Statement { sql, parameters } = delete(table, batch);
        client.execute_typed(&sql, &parameters).await?;
    }
    if batch.is_written.contains(&true) {
        let Statement { sql, parameters } = main_statement(table, batch, settings);
        client.execute_typed(&sql, &parameters).await?;
    }
    Ok(())
}
