//! The type that each Parquet column has had. Over a mix of types, some readers fail and others round without a word.
//!
//! The types are recorded before a process stores its first file. An archive without that record is asked by its files.

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

use crate::sink::files::{FileStore, OWN_FOLDER};
use crate::sinks::columns::Column;
use crate::{Error, ErrorKind, Result};

const FORMAT: u32 = 3;
const LARGEST_RECORD: u64 = 4 << 20;

/// By the column's name in lower case, since query engines do not tell names apart by case.
type Types = BTreeMap<String, String>;

#[derive(Serialize, Deserialize)]
struct Recorded {
    format: u32,
    columns: Types,
}

fn prefix() -> String {
    format!("{OWN_FOLDER}_columns-")
}

/// The number of the latest record, which is 0 without one, and the types that the archive's files have.
async fn known_types(file_store: &FileStore) -> Result<(u64, Types)> {
    let files = file_store.list(&prefix()).await?.files;
    let numbered = files.iter().filter_map(|file| Some((file.path.strip_prefix(&prefix())?.parse().ok()?, &file.path)));
    let Some((number, path)) = numbered.max() else { return Ok((0, types_in_files(file_store).await?)) };
    let unreadable =
        |problem: String| Error::new(ErrorKind::State, format_args!("{}/{path} {problem}", file_store.name));
    match serde_json::from_slice::<Recorded>(&file_store.read(path, 0..LARGEST_RECORD).await?.unwrap_or_default()) {
        Ok(recorded) if recorded.format > FORMAT => Err(unreadable("has a newer format; upgrade shardmux".into())),
        Ok(recorded) => Ok((number, recorded.columns)),
        Err(cause) => Err(unreadable(format!("is unreadable ({cause}); restore it, or remove it"))),
    }
}

/// `known`, with `columns` added.
fn with_columns(mut known: Types, columns: &[Column], file_store: &FileStore) -> Result<Types> {
    for Column { name, kind, .. } in columns {
        let Some(kind) = kind else { continue };
        let stored = known.entry(name.to_lowercase()).or_insert_with(|| kind.to_string());
        if *stored != kind.to_string() {
            let problem = format!("{name:?} is {kind}, but the files in {} have it as {stored}", file_store.name);
            let advice = "keep that type, give the column another name, or use another sink.path";
            return Err(Error::setting("sink.columns", format_args!("{problem}; {advice}")));
        }
    }
    Ok(known)
}

/// Refuses a column that the archive has with another type.
pub(super) async fn check(file_store: &FileStore, columns: &[Column]) -> Result<()> {
    if columns.is_empty() {
        return Ok(());
    }
    with_columns(known_types(file_store).await?.1, columns, file_store).map(drop)
}

/// As [`check`], and records the columns that are new.
pub(super) async fn record(file_store: &FileStore, columns: &[Column]) -> Result<()> {
    if columns.is_empty() {
        return Ok(());
    }
    loop {
        let (number, known) = known_types(file_store).await?;
        let wanted = with_columns(known.clone(), columns, file_store)?;
        if number > 0 && wanted == known {
            return Ok(());
        }
        let text = serde_json::to_string_pretty(&Recorded { format: FORMAT, columns: wanted }).expect("it is all text");
        if file_store.create(&format!("{}{:06}", prefix(), number + 1), &[Bytes::from(text + "\n")]).await? {
            return Ok(());
        }
    }
}

/// Reads the oldest and the newest file of the latest folders, so that its cost does not grow with the archive.
#[cfg(feature = "parquet")]
async fn types_in_files(file_store: &FileStore) -> Result<Types> {
    const MOST_FOLDERS: usize = 64;

    let mut types = Types::new();
    let mut folders = vec![String::new()];
    for _ in 0..MOST_FOLDERS {
        let Some(folder) = folders.pop() else { break };
        let mut entries = file_store.list(&folder).await?;
        entries.folders.sort();
        folders.extend(entries.folders.into_iter().filter(|folder| folder != OWN_FOLDER));
        entries.files.retain(|file| super::names::FileName::parse(&file.path, ".parquet").is_some());
        entries.files.sort_by_key(|file| file.modified);
        for file in entries.files.last().into_iter().chain(entries.files.first()) {
            for (name, kind) in super::parquet::read_column_types(file_store, file).await? {
                types.entry(name).or_insert(kind);
            }
        }
    }
    Ok(types)
}

/// Columns need Parquet, so nothing asks.
#[cfg(not(feature = "parquet"))]
async fn types_in_files(_file_store: &FileStore) -> Result<Types> {
    Ok(Types::new())
}
