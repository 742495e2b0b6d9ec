//! One shard's open files, one for each partition. They are stored together, so that one token settles them all.

use std::collections::BTreeMap;
use std::time::Instant;

use bytes::Bytes;

use super::body::{Body, Size};
use super::chain::{Head, stamp};
use super::partition::Partitioning;
use super::template::Template;
use super::times::time_of;
use crate::Position;
use crate::codec::lines::RecordWriter;
use crate::sink::{AckToken, Slice};
use crate::util::time;

/// What an open file counts beside its content. It is more than it takes, and so bounds the files that a stop must store.
pub(super) const FILE_OVERHEAD: usize = 16 << 10;
const MINUTE_MS: i64 = 60_000;

/// The offsets of a slice's records of each folder, in their order. A folder may be followed by the start of
/// its files' names.
pub(super) type Routes = BTreeMap<String, Vec<u64>>;

/// Routes the records from the offset `first` on, until they have `most_folders`. Also gives the offset of the next record.
pub(super) fn route(
    slice: &Slice,
    first: u64,
    partitioning: &Partitioning,
    most_folders: usize,
) -> (Routes, Option<u64>) {
    let has_fields = partitioning.has_fields();
    let mut routes = Routes::new();
    let mut records = slice.records().skip_while(|record| record.offset() < first).peekable();
    while routes.len() < most_folders
        && let Some(record) = records.next()
    {
        let time = time_of(record);
        let offsets = routes.entry(partitioning.folder(time, record.data())).or_default();
        offsets.push(record.offset());
        let minute = time.div_euclid(MINUTE_MS);
        while let Some(next) = records.next_if(|next| !has_fields && time_of(*next).div_euclid(MINUTE_MS) == minute) {
            offsets.push(next.offset());
        }
    }
    (routes, records.next().map(|record| record.offset()))
}

struct OpenFile {
    /// The file that it follows.
    head: Head,
    body: Box<dyn Body>,
    /// Its last record. None if the chain covers all that has come so far.
    end: Option<Position>,
    /// That record's.
    timestamp: i64,
}

/// A file whose content is final.
pub(super) struct SealedFile {
    pub folder: String,
    pub number: u64,
    pub end: Position,
    pub chunks: Vec<Bytes>,
    /// Of its last record.
    pub timestamp: i64,
}

impl SealedFile {
    pub fn bytes(&self) -> usize {
        self.chunks.iter().map(Bytes::len).sum()
    }
}

#[derive(Debug, Default)]
pub(super) struct Added {
    pub null_values: u64,
    pub late_records: u64,
}

#[derive(Default)]
pub(super) struct Batch {
    files: BTreeMap<String, OpenFile>,
    /// Storing the files settles all up to it.
    pub end: Option<AckToken>,
    pub begun: Option<Instant>,
    /// Of all files together.
    pub size: Size,
    /// Packed and loose bytes of the largest file, as of its last change.
    pub largest: usize,
}

impl Batch {
    pub fn has(&self, folder: &str) -> bool {
        self.files.contains_key(folder)
    }

    pub fn len(&self) -> usize {
        self.files.len()
    }

    pub fn memory(&self) -> usize {
        self.size.packed + self.size.loose_memory + self.files.len() * FILE_OVERHEAD
    }

    pub fn begin_file(&mut self, folder: String, head: Head, template: &Template) -> anyhow::Result<()> {
        let body = template.body()?;
        self.size.replace(Size::default(), body.size());
        self.files.insert(folder, OpenFile { head, body, end: None, timestamp: 0 });
        self.begun.get_or_insert_with(time::now);
        Ok(())
    }

    /// Leaves out what a chain or its open file covers, so a call may be repeated. Every folder must have its file.
    ///
    /// Partitions that end by `complete_until` have been marked complete.
    pub fn add(&mut self, slice: &Slice, routes: &Routes, complete_until: i64) -> anyhow::Result<Added> {
        let json = RecordWriter::for_shard(slice.shard());
        let mut added = Added::default();
        for (folder, offsets) in routes {
            let file = self.files.get_mut(folder).expect("the file was begun");
            let covered = file.end.as_ref().or(file.head.end.as_ref());
            let new = &offsets[offsets.partition_point(|offset| {
                let record = slice.record_at(*offset);
                covered.is_some_and(|end| end.compare(record.sequence(), record.subsequence()).is_ge())
            })..];
            let Some(last) = new.last().map(|offset| slice.record_at(*offset)) else { continue };

            let before = file.body.size();
            for offset in new {
                added.null_values += file.body.add(slice.record_at(*offset), &json)?;
            }
            file.end = Some(last.position());
            file.timestamp = time_of(last);
            if file.timestamp < complete_until {
                added.late_records += new.len() as u64;
            }
            let after = file.body.size();
            self.size.replace(before, after);
            self.largest = self.largest.max(after.packed + after.loose);
        }
        Ok(added)
    }

    /// Packs the files that have at least `least` loose bytes.
    pub fn pack(&mut self, least: usize) -> anyhow::Result<()> {
        self.largest = 0;
        for file in self.files.values_mut() {
            let before = file.body.size();
            if before.loose >= least {
                file.body.pack()?;
            }
            let after = file.body.size();
            self.size.replace(before, after);
            self.largest = self.largest.max(after.packed + after.loose);
        }
        Ok(())
    }

    /// Ends every file that has a record, and leaves only `end`.
    pub fn seal(&mut self) -> anyhow::Result<Vec<SealedFile>> {
        let whole = std::mem::take(self);
        self.end = whole.end;
        let mut sealed = Vec::new();
        for (folder, OpenFile { head, body, end, timestamp }) in whole.files {
            if let Some(end) = end {
                sealed.push(SealedFile {
                    folder,
                    number: head.number + 1,
                    chunks: body.finish(&stamp(&end))?,
                    end,
                    timestamp,
                });
            }
        }
        Ok(sealed)
    }
}
