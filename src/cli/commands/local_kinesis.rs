//! `shardmux local-kinesis`: the embedded endpoint with no streams, for tests in any language.

use anyhow::Context as _;

use crate::cli::signals;
use crate::cli::terminal::say;
use crate::emulator::Emulator;

pub(crate) async fn serve(port: u16) -> anyhow::Result<()> {
    let stop = signals::stop_requested()?;
    let kinesis =
        Emulator::start_on(port).await.with_context(|| format!("--port: cannot listen on 127.0.0.1:{port}"))?;
    say(kinesis.url())?;
    // So a test that is killed leaves no endpoint behind.
    let closed = stop.clone();
    std::thread::spawn(move || {
        std::io::copy(&mut std::io::stdin(), &mut std::io::sink()).ok();
        closed.cancel();
    });
    stop.cancelled().await;
    Ok(())
}
