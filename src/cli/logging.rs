use std::io::{IsTerminal, Write, stderr};
use std::sync::OnceLock;

use tracing::Level;
use tracing_subscriber::filter::{EnvFilter, LevelFilter, filter_fn};
use tracing_subscriber::prelude::*;

use super::log_queue::LogWriter;
use crate::util::text::printable;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum LogFormat {
    Text,
    Json,
}

static FORMAT: OnceLock<LogFormat> = OnceLock::new();

pub(crate) fn start(format: LogFormat, usual_filter: &str) {
    let wanted = std::env::var("RUST_LOG").ok().filter(|wanted| !wanted.is_empty());
    let filter = EnvFilter::builder()
        .with_default_directive(LevelFilter::ERROR.into())
        .parse_lossy(wanted.as_deref().unwrap_or(usual_filter));
    // The detailed logs of the SDK and of hyper quote credentials and headers.
    let safe = filter_fn(|event| event.target().starts_with("shardmux") || *event.level() <= Level::WARN);
    let layer =
        tracing_subscriber::fmt::layer().with_writer(|| LogWriter).with_target(false).log_internal_errors(false);
    let layer = match *FORMAT.get_or_init(|| format) {
        LogFormat::Text => layer.with_ansi(stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none()).boxed(),
        LogFormat::Json => layer.json().flatten_event(true).boxed(),
    };
    tracing_subscriber::registry().with(filter).with(safe).with(layer).init();
}

/// The error that ends the process is shown whatever `RUST_LOG` says.
pub(crate) fn report(error: &anyhow::Error) {
    let line = match FORMAT.get() {
        Some(LogFormat::Json) => {
            serde_json::json!({"timestamp": jiff::Timestamp::now(), "level": "ERROR", "message": format!("{error:#}")})
                .to_string()
        }
        _ => format!("error: {}", printable(&format!("{error:#}"))),
    };
    LogWriter.write_all(format!("{line}\n").as_bytes()).ok();
}
