//! A whole job from the library: what `shardmux run --stream orders --sink stdout` runs.

use shardmux::Job;
use shardmux::emulator::Emulator;

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let kinesis = Emulator::start().await?;
    kinesis.create_stream("orders", 2);
    kinesis.put("orders", "ann", br#"{"cents": 500}"#);
    let folder = tempfile::tempdir()?;

    // On AWS, leave `.aws(..)` out.
    let job = Job::builder()
        .aws(&kinesis.sdk_config())
        .stream("orders")
        .state(&folder.path().to_string_lossy())
        .sink_url("stdout")
        .until_caught_up(true)
        .start()
        .await?;
    job.join().await?;
    Ok(())
}
