//! The client protocol at its edges. `python/tests` and `java/tests` have its two clients.

use super::World;
use crate::support::client::{Client, failed, frame, handled};

#[tokio::test]
async fn a_frame_that_breaks_the_protocol_ends_the_run_and_settles_nothing() {
    let mut world = World::new(1).await;
    world.write(10, 1);
    for (mode, bad, words) in [
        ("shard", handled(b'D', 1, 11), "from 0 to 10"),
        ("shard", handled(b'P', 2, 1), "never made"),
        ("shard", failed(1, 10), "a record that it does not have"),
        ("shard", frame(b'D', &[&1u64.to_le_bytes(), &10u32.to_le_bytes(), b"!"]), "malformed"),
        ("key", frame(b'?', &[]), "malformed"),
        ("key", b"{\"ack\": 1}\n".into(), "must have from 1 to 4092"),
    ] {
        let mut client = Client::start(world.command(&format!("run --sink client:{mode}")), 1);
        assert_eq!(client.batch().await.pairs[0].1, 0);
        client.send(&[bad, handled(b'D', 1, 1)].concat());
        client.process.exits(1).await.saying(&["broken the client protocol", words]);
    }
    let client = Client::start(world.command("run --sink client"), 1);
    assert_eq!(client.batch().await.pairs, world.written.pairs);
}

#[tokio::test]
async fn another_version_or_no_program_at_all_is_a_wrong_setting() {
    let world = World::new(1).await;
    Client::start(world.command("run --sink client"), 2).process.exits(2).await.saying(&["version 2", "same release"]);
    std::fs::write(world.path("app.properties"), "streamName=orders\napplicationName=billing").unwrap();
    let run = crate::support::process::Process::start(&mut world.bare("run --config app.properties"));
    run.exits(2).await.saying(&["executableName"]);
}

#[tokio::test]
async fn what_is_handed_back_comes_again_without_a_warning_and_progress_outlasts_the_program() {
    let mut world = World::new(1).await;
    world.settings["snapshots"]["interval"] = "1h".into();
    world.write(10, 1);
    let mut client = Client::start(world.command("run --sink client"), 1);
    let first = client.batch().await;
    client.send(&handled(b'D', first.call, 3));
    let second = client.batch().await;
    assert_eq!(second.pairs, world.written.pairs[3..]);
    client.send(&[handled(b'P', second.call, 2), handled(b'P', second.call, 5)[..9].into()].concat());
    let log = client.disconnect().await.stderr();
    assert!(!log.contains("WARN"), "{log}");
    let client = Client::start(world.command("run --sink client"), 1);
    assert_eq!(client.batch().await.pairs, world.written.pairs[5..]);
}
