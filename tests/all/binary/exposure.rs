//! Who may see what, and whose keys read the stream.

use std::collections::BTreeSet;
use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::json;

use super::World;
use crate::support::children::Plan;
use crate::support::process::Process;
use crate::support::receiver::call;
use crate::support::{ms, until_async};

#[tokio::test]
async fn with_a_token_set_keys_and_replies_are_shown_only_with_it() {
    let mut world = World::with_http(1).await;
    world.settings["admin"] = json!({"token": "dummy-secret"});
    world.http.answer(|_| (ms(0), (http::StatusCode::BAD_REQUEST, "card-4242")));
    world.put("ann@example.com");
    let (_run, admin) = world.with_admin("127.0.0.1").await;
    let get = async |route: &str, headers: &[(&str, &str)]| call("GET", &format!("{admin}/{route}"), headers, "").await;
    for route in ["status", "job"] {
        until_async("the failure", async || {
            let shown = get(route, &[("authorization", "Bearer dummy-secret")]).await.1;
            shown.contains("card-4242") && shown.contains("ann@example.com")
        })
        .await;
        let shown = get(route, &[("authorization", "Bearer guess")]).await.1;
        assert!(shown.contains("sink_failing") && !shown.contains("card-4242") && !shown.contains("ann@"), "{shown}");
    }
    for route in ["", "status", "job", "metrics", "healthz"] {
        assert_eq!(get(route, &[("host", "rebound.example")]).await.0, 403, "{route}");
    }
}

#[tokio::test]
async fn a_new_state_folder_is_private_and_one_that_exists_keeps_its_access() {
    let world = World::new(1).await;
    let mode = |folder: &str| world.path(folder).metadata().unwrap().permissions().mode() & 0o777;
    std::fs::create_dir(world.path("shared")).unwrap();
    std::fs::set_permissions(world.path("shared"), PermissionsExt::from_mode(0o770)).unwrap();
    world.succeeds("run --until-caught-up --state jobs/new").await;
    world.succeeds("run --until-caught-up --state shared").await;
    assert_eq!((mode("jobs/new"), mode("shared")), (0o700, 0o770));
}

#[tokio::test]
async fn a_child_gets_the_environment_without_shardmuxs_own_variables() {
    for kind in ["kcl", "lambda"] {
        let mut world = World::new(1).await;
        let mut sink = Plan::default().sink(kind);
        let wrapper = ["sh", "-c", "env >> variables; exec \"$@\"", "sh"].map(serde_json::Value::from);
        sink["command"].as_array_mut().unwrap().splice(..0, wrapper);
        world.settings["sink"] = sink;
        world.variables.push(("SHARDMUX_ADMIN__TOKEN", "dummy-token".into()));
        world.put("k");
        world.catch_up(1).await;
        let variables = std::fs::read_to_string(world.path("variables")).unwrap();
        assert!(variables.contains("AWS_ACCESS_KEY_ID=test") && !variables.contains("SHARDMUX_"), "{variables}");
    }
}

#[tokio::test]
async fn a_profile_without_keys_is_refused() {
    let world = World::new(1).await;
    std::fs::create_dir(world.path(".aws")).unwrap();
    std::fs::write(world.path(".aws/config"), "[profile staging]\nregion=us-east-1\n").unwrap();
    world.kinesis.on_call(|call| panic!("{} was called as {}", call.operation, call.access_key));
    world.start("run --profile staging").exits(2).await.saying(&["--profile", "no credentials"]);
}

#[tokio::test]
async fn a_kcl_file_reads_in_its_own_region_and_as_no_other_identity() {
    let world = World::new(1).await;
    let regions = Arc::new(Mutex::new(BTreeSet::new()));
    let seen = regions.clone();
    world.kinesis.on_call(move |call| {
        seen.lock().insert(call.region.clone());
        None
    });
    let run = |more: &str| {
        let text = format!("executableName=cat\nstreamName=orders\napplicationName=a\nretrievalMode=POLLING\n{more}");
        std::fs::write(world.path("app.properties"), text).unwrap();
        Process::start(&mut world.bare("run --config app.properties --sink null --until-caught-up"))
    };
    run("AwsCredentialsProvider=StsAssumeRoleCredentialsProvider|arn|a").exits(2).await.saying(&["source.role_arn"]);
    run("regionName=eu-west-1").exits(0).await;
    assert_eq!(*regions.lock(), BTreeSet::from(["eu-west-1".to_owned()]));
}
