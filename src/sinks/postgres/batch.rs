//! The rows of one commit, column by column.

use foldhash::HashMap;

use super::failure::{Fault, Outcome};
use super::settings::{Mode, PostgresSettings};
use super::sql_type::SqlType;
use super::table::Table;
use super::text_array::TextArray;
use crate::RawRecord;
use crate::codec::event_time::TimeReader;
use crate::sinks::columns::{
    Change, Column, ColumnType, Field, FieldReader, Misfit, MisfitCounter, OWN_NAMES, Row, Source,
};

pub(super) struct BatchColumn {
    pub name: String,
    pub kind: SqlType,
    /// As SQL.
    pub default: Option<String>,
    /// A part of the key that an upsert goes by.
    pub is_key: bool,
    source: Source,
    pub values: TextArray,
    /// Whether each row has the field, if only as null. It ends with the last row that has.
    pub is_given: Vec<bool>,
    pub given_rows: usize,
}

pub(super) struct Batch<'a> {
    pub columns: Vec<BatchColumn>,
    /// Whether each row is written, or deletes. One that a later change of its key replaces does neither.
    pub is_written: Vec<bool>,
    pub is_deletion: Vec<bool>,
    is_upsert: bool,
    /// The last row of each key, in an upsert.
    last_rows: HashMap<String, usize>,
    /// Whether a record that is no JSON object is refused.
    needs_object: bool,
    reader: std::sync::Arc<FieldReader>,
    text: String,
    times: &'a TimeReader,
    misfits: &'a MisfitCounter,
}

impl BatchColumn {
    pub fn is_serial(&self) -> bool {
        self.default.as_ref().is_some_and(|sql| sql.starts_with("nextval("))
    }

    fn new(name: &str, source: Source, kind: SqlType) -> Self {
        let values = TextArray::default();
        Self {
            name: name.into(),
            kind,
            default: None,
            is_key: false,
            source,
            values,
            is_given: Vec::new(),
            given_rows: 0,
        }
    }
}

fn columns_of_table(table: &Table, settings: &PostgresSettings) -> Outcome<Vec<BatchColumn>> {
    let mut columns = Vec::new();
    for column in table.columns.iter().filter(|column| !column.is_generated) {
        columns.push(BatchColumn {
            default: column.default.clone(),
            is_key: column.is_key && settings.mode == Mode::Upsert,
            ..BatchColumn::new(&column.name, Source::for_name(&column.name), column.kind.clone())
        });
    }
    for Column { name, source, .. } in &settings.columns {
        let exact = columns.iter().position(|column| column.name == *name);
        let found =
            exact.or_else(|| columns.iter().position(|column| column.name.to_lowercase() == name.to_lowercase()));
        let missing = || Fault::Outage(format!("the table {:?} has no column {name:?} of sink.columns", table.name));
        columns[found.ok_or_else(missing)?].source = source.clone();
    }
    let keys: Vec<_> = table.columns.iter().filter(|column| column.is_key).collect();
    if settings.mode == Mode::Upsert && (keys.is_empty() || keys.iter().any(|column| column.is_generated)) {
        let problem = format!("an upsert needs a primary key of {:?} that is taken from the records", table.name);
        return Err(Fault::Outage(problem));
    }
    Ok(columns)
}

/// The record and its key can hold what PostgreSQL refuses, so they are sent only to a statement that names them.
fn columns_of_statement(statement: &str, entries: &[Column]) -> Vec<BatchColumn> {
    let usual_type = |source: &Source| match source {
        Source::Subsequence => SqlType::of_column(&ColumnType::Int64),
        Source::Time => SqlType::of_column(&ColumnType::Timestamp),
        Source::Data => SqlType::json(),
        _ => SqlType::of_column(&ColumnType::String),
    };
    let mut columns = Vec::new();
    for Column { name, source, kind } in entries {
        let kind = kind.as_ref().map_or_else(|| usual_type(source), SqlType::of_column);
        columns.push(BatchColumn::new(name, source.clone(), kind));
    }
    for (name, source) in OWN_NAMES {
        let is_wanted = !matches!(source, Source::Data | Source::Key) || statement.to_lowercase().contains(name);
        if is_wanted && entries.iter().all(|entry| entry.name != name) {
            columns.push(BatchColumn::new(name, source.clone(), usual_type(&source)));
        }
    }
    columns
}

impl<'a> Batch<'a> {
    pub fn new(
        table: &Table,
        settings: &PostgresSettings,
        times: &'a TimeReader,
        misfits: &'a MisfitCounter,
    ) -> Outcome<Self> {
        let columns = match &settings.statement {
            Some(statement) => columns_of_statement(statement, &settings.columns),
            None => columns_of_table(table, settings)?,
        };
        // Beside `_data`, a column with a default needs no field, such as a serial id.
        let keeps_data = columns.iter().any(|column| matches!(column.source, Source::Data));
        let needs_field =
            |column: &BatchColumn| column.source.is_in_data() && !(keeps_data && column.default.is_some());
        Ok(Self {
            needs_object: columns.iter().any(needs_field),
            reader: FieldReader::new(columns.iter().map(|column| column.source.clone()).collect()).into(),
            columns,
            is_written: Vec::new(),
            is_deletion: Vec::new(),
            is_upsert: settings.mode == Mode::Upsert,
            last_rows: HashMap::default(),
            text: String::new(),
            times,
            misfits,
        })
    }

    pub fn len(&self) -> usize {
        self.is_written.len()
    }

    /// An upsert keeps a serial number that a record lacks. One statement cannot do that for only some of its rows.
    pub fn mixes_serial_numbers(&self) -> bool {
        let is_mixed = |column: &BatchColumn| {
            let is_given = |row: usize| column.is_given.get(row) == Some(&true);
            column.given_rows > 0 && (0..self.len()).any(|row| self.is_written[row] && !is_given(row))
        };
        self.is_upsert && self.columns.iter().any(|column| column.is_serial() && is_mixed(column))
    }

    /// After a refusal the batch is of no use.
    pub fn add(&mut self, record: RawRecord<'_>, is_change: bool) -> Outcome<()> {
        self.reader.clone().read(record, is_change, |row| self.add_row(row))
    }

    fn add_row(&mut self, row: &Row<'_>) -> Outcome<()> {
        if self.needs_object && !row.is_object() {
            return Err(Fault::Refused("a record that is no JSON object".into()));
        }
        if self.is_upsert && row.change == Some(Change::PutWithoutImage) {
            return Err(Fault::Refused("a change without a new image; the stream's view must have one".into()));
        }
        let index = self.len();
        let mut key = String::new();
        for (column, field) in self.columns.iter_mut().zip(&row.fields) {
            self.text.clear();
            let written = if field.has_value() {
                column.kind.write(field, self.times, &mut self.text).map(|()| column.values.set(index, &self.text))
            } else if column.is_key {
                Err(Misfit("is missing, and is a part of the primary key"))
            } else {
                Ok(())
            };
            if let Err(misfit) = written {
                self.misfits.note(&column.name, misfit, "its row is refused");
                return Err(Fault::Refused(format!("a value for the column {:?} that {misfit}", column.name)));
            }
            if *field != Field::Missing {
                column.is_given.resize(index, false);
                column.is_given.push(true);
                column.given_rows += 1;
            }
            if column.is_key {
                key.extend([&self.text, "\0"]);
            }
        }
        let is_deletion = self.is_upsert && row.change == Some(Change::Remove);
        self.is_written.push(!is_deletion);
        self.is_deletion.push(is_deletion);
        if self.is_upsert
            && let Some(earlier) = self.last_rows.insert(key, index)
        {
            self.is_written[earlier] = false;
            self.is_deletion[earlier] = false;
        }
        Ok(())
    }
}
