//! The sink that the settings name, opened, and its way into the Dmux stage.

use std::sync::Arc;

use super::http::HttpSink;
use super::lines::{LineSink, Output};
use super::null::NullSink;
use super::{ArchiveSink, KclSink, LambdaSink};
use crate::dmux::{Dmux, DmuxHandle, Sink};
use crate::fetcher::Fetcher;
use crate::memory::MemoryCost;
use crate::record::Record;
use crate::sideline::StoreSideline;
use crate::util::Result;

pub(crate) enum Destination {
    Null,
    Lines(Arc<Output>),
    Http(HttpSink),
    Kcl(KclSink),
    Lambda(Box<LambdaSink>),
    Archive(ArchiveSink),
}

impl Destination {
    pub fn memory_cost(&self) -> MemoryCost {
        match self {
            Self::Null | Self::Lines(_) | Self::Kcl(_) | Self::Archive(_) => MemoryCost::BY_SHARD,
            Self::Lambda(_) => MemoryCost::BY_KEY.with_copies(2),
            Self::Http(sink) => sink.memory_cost(),
        }
    }

    /// Without `sideline` no key is parked anew. Those that are parked still hold their later records back.
    pub fn connect(&self, dmux: Dmux, fetcher: Fetcher, sideline: Option<StoreSideline>) -> Result<DmuxHandle> {
        let parked = Some(sideline.clone().unwrap_or_else(|| fetcher.process().passive_sideline.clone()));
        match self {
            Self::Null => fetcher.connect_by_shard(dmux, NullSink, parked),
            Self::Lines(output) => fetcher.connect_by_shard(dmux, LineSink::new(output.clone()), parked),
            Self::Http(sink) => {
                let mut sink = sink.clone();
                sink.generation = fetcher.process().generation.clone();
                connect_by_key(dmux, fetcher, sink, sideline)
            }
            Self::Archive(sink) => sink.connect(dmux, fetcher),
            Self::Kcl(sink) => fetcher.connect_by_shard(dmux, sink.clone(), None),
            Self::Lambda(sink) => {
                let mut sink = LambdaSink::clone(sink);
                sink.control = fetcher.process().control.clone();
                connect_by_key(dmux, fetcher, sink, sideline)
            }
        }
    }

    pub fn archive(&self) -> Option<&ArchiveSink> {
        if let Self::Archive(sink) = self { Some(sink) } else { None }
    }

    /// The reader of the pipe has gone, as `head` does.
    pub fn is_closed(&self) -> bool {
        matches!(self, Self::Lines(output) if output.is_closed())
    }
}

fn connect_by_key(
    dmux: Dmux,
    fetcher: Fetcher,
    sink: impl Sink<Record>,
    sideline: Option<StoreSideline>,
) -> Result<DmuxHandle> {
    match sideline {
        Some(sideline) => dmux.connect_with_sideline(fetcher, sink, sideline),
        None => dmux.connect(fetcher, sink),
    }
}
