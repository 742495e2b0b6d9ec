//! The built-in sinks. Each has a folder or a file, with its own settings, and uses only what the crate exports.

mod archive;
mod blocks;
mod children;
mod client;
pub(crate) mod columns;
mod encoders;
mod excerpt;
mod http;
#[cfg(feature = "iceberg")]
mod iceberg;
mod kcl;
mod lambda;
mod lines;
mod null;
#[cfg(feature = "parquet")]
mod parquet;
mod pem;
#[cfg(feature = "postgres")]
pub(crate) mod postgres;

pub(crate) use archive::ArchiveSettings;
pub(crate) use children::run_reaper_if_asked;
pub(crate) use http::Endpoint;
pub(crate) use lines::Output;

use crate::sink::SinkType;

/// A `sink` table without a `type` means the first of these that it implies.
pub(crate) const BUILT_IN: &[SinkType] = &[
    SinkType::of::<lines::StdoutSettings>(),
    SinkType::of::<null::NullSink>(),
    SinkType::of::<http::HttpSettings>(),
    #[cfg(feature = "iceberg")]
    SinkType::of::<iceberg::IcebergSettings>(),
    SinkType::of::<archive::ArchiveSettings>(),
    SinkType::of::<lines::FileSettings>(),
    SinkType::of::<lambda::LambdaSettings>(),
    SinkType::of::<kcl::KclSettings>(),
    SinkType::of::<client::ClientSettings>(),
    #[cfg(feature = "postgres")]
    SinkType::of::<postgres::PostgresSettings>(),
];
pub(crate) use http::connector;
