//! Keys that rotate, are refused, or come from a profile.

use std::collections::BTreeSet;
use std::sync::Arc;

use parking_lot::Mutex;
use shardmux::emulator::Fault;

use super::World;
use crate::support::process::Process;

impl World {
    pub(super) fn save_profile(&self, profile: &str, key: &str) {
        std::fs::create_dir_all(self.path(".aws")).unwrap();
        let text = format!("[{profile}]\naws_access_key_id={key}\naws_secret_access_key=dummy\n");
        std::fs::write(self.path(".aws/credentials"), text).unwrap();
    }
}

#[tokio::test]
async fn a_rotated_file_is_read_again_whichever_refusal_the_old_keys_get() {
    for code in ["ExpiredTokenException", "UnrecognizedClientException", "AccessDeniedException"] {
        let mut world = World::new(1).await;
        world.save_profile("default", "FIRST");
        world.put("before");
        let run =
            Process::start(world.command("run").env_remove("AWS_ACCESS_KEY_ID").env_remove("AWS_SECRET_ACCESS_KEY"));
        run.until_stdout("before").await;
        world.kinesis.on_call(move |call| (call.access_key == "FIRST").then_some(Fault::Error(code)));
        run.until_stderr(code).await;
        world.save_profile("default", "SECOND");
        world.put("after");
        run.until_stdout("after").await;
        world.written.assert_once_in_order(&run.stop().await.pairs());
    }
}

#[tokio::test]
async fn the_profile_flag_wins_over_the_environment_and_must_name_a_profile() {
    let world = World::new(1).await;
    world.save_profile("staging", "STAGING");
    let keys = Arc::new(Mutex::new(BTreeSet::new()));
    let seen = keys.clone();
    world.kinesis.on_call(move |call| {
        seen.lock().insert(call.access_key.clone());
        None
    });
    world.succeeds("run --until-caught-up --profile staging").await;
    world.start("run --profile stagign").exits(2).await.saying(&["--profile", "stagign"]);
    assert_eq!(*keys.lock(), BTreeSet::from(["STAGING".to_owned()]));
}

#[tokio::test]
async fn a_profile_that_is_caught_in_mid_rotation_does_not_give_way_to_the_environment() {
    let mut world = World::new(1).await;
    world.save_profile("staging", "FIRST");
    world.put("before");
    let run = world.start("run --profile staging");
    run.until_stdout("before").await;
    std::fs::write(world.path(".aws/credentials"), "").unwrap();
    let keys = Arc::new(Mutex::new(Vec::new()));
    let seen = keys.clone();
    world.kinesis.on_call(move |call| {
        seen.lock().push(call.access_key.clone());
        (call.access_key == "FIRST").then_some(Fault::Error("ExpiredTokenException"))
    });
    crate::support::until("some lookups", || keys.lock().len() >= 12).await;
    world.save_profile("staging", "SECOND");
    world.put("after");
    run.until_stdout("after").await;
    assert!(!keys.lock().contains(&"test".to_owned()));
}
