//! Reads an Iceberg table without a catalog back, with no code of the sink.

use std::path::Path;

use apache_avro::Reader;
use apache_avro::types::Value as Avro;
use bytes::Bytes;
use parquet::file::reader::SerializedFileReader;
use parquet::record::Field;
use parquet::record::reader::RowIter;
use serde_json::Value;

use super::orders::{Pair, number};

type ReadFile = Box<dyn Fn(&str) -> Option<Bytes>>;

pub struct IcebergTable {
    pub location: String,
    read: ReadFile,
}

fn member<'a>(record: &'a Avro, name: &str) -> &'a Avro {
    let Avro::Record(fields) = record else { panic!("{record:?} is no record") };
    &fields.iter().find(|(found, _)| found == name).unwrap().1
}

fn text(value: &Avro) -> String {
    let Avro::String(text) = value else { panic!("{value:?} is no text") };
    text.clone()
}

impl IcebergTable {
    pub fn new(location: &str, read: impl Fn(&str) -> Option<Bytes> + 'static) -> Self {
        Self { location: location.into(), read: Box::new(read) }
    }

    pub fn in_folder(path: &Path) -> Self {
        Self::new(path.to_str().unwrap(), |file| std::fs::read(file).ok().map(Into::into))
    }

    /// By the hint, as other readers go. 0 before there is one.
    pub fn version(&self) -> u64 {
        let hint = (self.read)(&format!("{}/metadata/version-hint.text", self.location));
        hint.map_or(0, |hint| str::from_utf8(&hint).unwrap().parse().unwrap())
    }

    pub fn metadata(&self) -> Value {
        let text = (self.read)(&format!("{}/metadata/v{}.metadata.json", self.location, self.version()));
        text.map_or(Value::Null, |text| serde_json::from_slice(&text).unwrap())
    }

    /// As another writer does, in a folder.
    pub fn commit(&self, change: impl FnOnce(&mut Value)) {
        let (mut metadata, version) = (self.metadata(), self.version() + 1);
        change(&mut metadata);
        std::fs::write(format!("{}/metadata/v{version}.metadata.json", self.location), metadata.to_string()).unwrap();
        std::fs::write(format!("{}/metadata/version-hint.text", self.location), version.to_string()).unwrap();
    }

    pub fn snapshots(&self) -> Vec<Value> {
        self.metadata()["snapshots"].as_array().cloned().unwrap_or_default()
    }

    pub fn head(&self) -> Option<Value> {
        let metadata = self.metadata();
        let snapshots = metadata["snapshots"].as_array()?;
        snapshots.iter().find(|snapshot| snapshot["snapshot-id"] == metadata["current-snapshot-id"]).cloned()
    }

    pub fn count(&self) -> usize {
        self.head().map_or(0, |head| head["summary"]["total-records"].as_str().unwrap().parse().unwrap())
    }

    fn file(&self, location: &str) -> Bytes {
        (self.read)(location).unwrap_or_else(|| panic!("{location} is missing"))
    }

    fn entries(&self, location: &str) -> Vec<Avro> {
        Reader::new(&self.file(location)[..]).unwrap().map(Result::unwrap).collect()
    }

    pub fn manifests_of(&self, snapshot: &Value) -> Vec<String> {
        let list = self.entries(snapshot["manifest-list"].as_str().unwrap());
        list.iter().map(|manifest| text(member(manifest, "manifest_path"))).collect()
    }

    pub fn data_files_of(&self, snapshot: &Value) -> Vec<String> {
        let entries = self.manifests_of(snapshot).into_iter().flat_map(|manifest| self.entries(&manifest));
        entries.map(|entry| text(member(member(&entry, "data_file"), "file_path"))).collect()
    }

    pub fn data_files(&self) -> Vec<String> {
        self.head().map_or_else(Vec::new, |head| self.data_files_of(&head))
    }

    pub fn column(&self, name: &str) -> Vec<Field> {
        let files = self.data_files().into_iter().map(|file| SerializedFileReader::new(self.file(&file)).unwrap());
        let rows = files.flat_map(|file| RowIter::from_file_into(Box::new(file))).map(Result::unwrap);
        rows.map(|row| row.into_columns().into_iter().find(|(found, _)| found == name).unwrap().1).collect()
    }

    pub fn texts(&self, name: &str) -> Vec<String> {
        let text = |field| if let Field::Str(text) = field { text } else { panic!("{field} is no text") };
        self.column(name).into_iter().map(text).collect()
    }

    pub fn pairs(&self) -> Vec<Pair> {
        self.texts("_key")
            .into_iter()
            .zip(self.texts("_data"))
            .map(|(key, data)| (key, number(data.as_bytes())))
            .collect()
    }
}
