//! Keys that rotate, are refused, or come from a profile.

use std::collections::BTreeSet;
use std::sync::Arc;

use http::StatusCode;
use parking_lot::Mutex;
use serde_json::json;
use shardmux::emulator::Fault;

use super::World;
use crate::support::ms;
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

impl World {
    fn without_keys(&self, words: &str) -> Process {
        Process::start(self.command(words).env_remove("AWS_ACCESS_KEY_ID").env_remove("AWS_SECRET_ACCESS_KEY"))
    }

    /// The receiver stands in for STS.
    fn assume_role(&mut self) {
        self.settings["source"]["role_arn"] = "arn:aws:iam::123456789012:role/reader".into();
        let endpoint = format!("http://{}", self.http.address);
        self.variables.push(("AWS_ENDPOINT_URL_STS", endpoint));
    }

    fn accept_only(&self, key: &'static str) {
        self.kinesis.on_call(move |call| (call.access_key != key).then_some(Fault::Error("AccessDeniedException")));
    }
}

fn role_keys(lasting: i64) -> String {
    let expiry = jiff::Timestamp::from_second(jiff::Timestamp::now().as_second() + lasting).unwrap();
    let keys =
        "<AccessKeyId>ROLE</AccessKeyId><SecretAccessKey>dummy</SecretAccessKey><SessionToken>dummy</SessionToken>";
    let result = format!(
        "<AssumeRoleResult><Credentials>{keys}<Expiration>{expiry}</Expiration></Credentials></AssumeRoleResult>"
    );
    format!("<AssumeRoleResponse>{result}</AssumeRoleResponse>")
}

#[tokio::test]
async fn a_login_gives_keys_from_its_cache_and_has_the_cli_renew_them() {
    use std::os::unix::fs::PermissionsExt;

    use sha2::Digest;

    let mut world = World::new(1).await;
    let session = "arn:aws:iam::123456789012:user/ada";
    std::fs::create_dir_all(world.path(".aws/login/cache")).unwrap();
    std::fs::write(world.path(".aws/config"), format!("[default]\nlogin_session={session}\n")).unwrap();
    let renewed = r#"{"Version": 1, "AccessKeyId": "RENEWED", "SecretAccessKey": "dummy"}"#;
    std::fs::write(world.path("aws"), format!("#!/bin/sh\n[ \"$3\" = --profile=default ] && echo '{renewed}'"))
        .unwrap();
    std::fs::set_permissions(world.path("aws"), PermissionsExt::from_mode(0o755)).unwrap();
    let search_path = format!("{}:/bin", world.path("").display());
    world.variables.push(("PATH", search_path));
    for (expiry, key) in [("2999-01-01T00:00:00Z", "CACHED"), ("2020-01-01T00:00:00Z", "RENEWED")] {
        let keys =
            json!({"accessKeyId": "CACHED", "secretAccessKey": "dummy", "sessionToken": "dummy", "expiresAt": expiry});
        let file = format!(".aws/login/cache/{}.json", hex::encode(sha2::Sha256::digest(session)));
        std::fs::write(world.path(&file), json!({"accessToken": keys}).to_string()).unwrap();
        world.accept_only(key);
        world.without_keys("run --until-caught-up").exits(0).await;
        world.succeeds("run --until-caught-up --profile default").await;
    }
}

#[tokio::test]
async fn a_role_is_assumed_with_its_external_id_and_its_keys_outlast_an_outage_of_sts() {
    let mut world = World::new(4).await;
    world.assume_role();
    world.settings["source"]["external_id"] = 4711.into();
    world.accept_only("ROLE");
    let mut first = Some(role_keys(-1));
    world.http.answer(move |_| (ms(0), first.take().ok_or(StatusCode::INTERNAL_SERVER_ERROR)));
    let run = world.start("run");
    run.until_stderr("stay in use").await;
    world.put("after");
    run.until_stdout("after").await;
    assert!(String::from_utf8_lossy(&world.http.requests()[0].body).contains("ExternalId=4711"));
}

#[tokio::test]
async fn a_role_that_is_denied_for_good_ends_the_run() {
    let mut world = World::new(1).await;
    world.assume_role();
    let mut first = Some(role_keys(-1));
    let denial = "<ErrorResponse><Error><Code>AccessDenied</Code><Message>no</Message></Error></ErrorResponse>";
    world.http.answer(move |_| (ms(0), first.take().ok_or((StatusCode::FORBIDDEN, denial))));
    let run = world.start("run");
    run.until_stdout("snapshot").await;
    world.kinesis.on_call(|_| Some(Fault::Error("ExpiredTokenException")));
    run.exits(1).await.saying(&["AccessDenied"]);
}

#[tokio::test]
async fn the_endpoint_of_a_kcl_file_is_not_asked_for_a_role() {
    let world = World::new(1).await;
    let sts = format!("http://{}", world.http.address);
    world.http.answer(|_| (ms(0), role_keys(3600)));
    world.accept_only("ROLE");
    let mut command = world.bare("check --config app.properties --sink null");
    let text = format!(
        "executableName=cat\nstreamName=orders\napplicationName=a\nmaxRecords=9\nkinesisEndpoint={}",
        world.kinesis.url()
    );
    std::fs::write(world.path("app.properties"), text).unwrap();
    command.env_remove("AWS_ENDPOINT_URL").env("AWS_ENDPOINT_URL_STS", sts);
    command.env("SHARDMUX_SOURCE__ROLE_ARN", "arn:aws:iam::123456789012:role/reader");
    Process::start(&mut command).exits(0).await;
    assert!(!world.http.requests().is_empty());
}
