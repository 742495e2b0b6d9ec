//! The sink that the settings name, opened, and its way into the Dmux stage.

use std::sync::Arc;

use aws_config::SdkConfig;

use super::SinkSettings;
use super::http::HttpSink;
use super::lines::{LineSink, Output};
use super::null::NullSink;
use crate::dmux::{Dmux, DmuxHandle, DmuxSettings};
use crate::fetcher::Fetcher;
use crate::model::Result;
use crate::rules::Pricing;
use crate::sideline::StoreSideline;

pub(crate) enum Destination {
    Null,
    Lines(Arc<Output>),
    Http(HttpSink),
}

impl Destination {
    /// `aws` must be given where the settings [need it](SinkSettings::needs_aws).
    pub async fn open(settings: &SinkSettings, dmux: &DmuxSettings, aws: Option<&SdkConfig>) -> Result<Self> {
        Ok(match settings {
            SinkSettings::Null => Self::Null,
            SinkSettings::Unset | SinkSettings::Stdout => Self::Lines(Output::stdout()?),
            SinkSettings::File(file) => Self::Lines(Output::append_to(&file.path).await?),
            SinkSettings::Http(http) => Self::Http(HttpSink::new(http, dmux, aws)?),
        })
    }

    /// Tries what can be tried without delivering anything, and says what holds.
    pub async fn check(&self) -> Result<String> {
        match self {
            Self::Null => Ok("null".into()),
            Self::Lines(output) => Ok(output.name.clone()),
            Self::Http(sink) => sink.check().await,
        }
    }

    pub fn pricing(&self) -> Pricing {
        match self {
            Self::Null | Self::Lines(_) => Pricing::BY_SHARD,
            Self::Http(sink) => sink.pricing(),
        }
    }

    pub fn connect(&self, dmux: Dmux, fetcher: Fetcher, sideline: Option<StoreSideline>) -> Result<DmuxHandle> {
        match self {
            Self::Null => fetcher.connect_by_shard(dmux, NullSink, sideline),
            Self::Lines(output) => fetcher.connect_by_shard(dmux, LineSink::new(output.clone()), sideline),
            Self::Http(sink) => {
                let mut sink = sink.clone();
                sink.generation = fetcher.process().generation.clone();
                match sideline {
                    Some(sideline) => dmux.connect_with_sideline(fetcher, sink, sideline),
                    None => dmux.connect(fetcher, sink),
                }
            }
        }
    }

    /// The reader of the pipe has gone, as `head` does.
    pub fn is_closed(&self) -> bool {
        matches!(self, Self::Lines(output) if output.is_closed())
    }
}
