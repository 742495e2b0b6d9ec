use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::World;
use crate::support::process::Process;

fn set(tree: &mut Value, key: &str, value: Value) {
    *key.split('.').fold(tree, |place, step| &mut place[step]) = value;
}

#[tokio::test]
async fn each_mistake_exits_2_and_names_its_key() {
    let mut world = World::new(1).await;
    let sound = world.settings.clone();
    let mistakes = json!({
        "source.pol_interval": "1s", "source.poll_interval": "soon", "source.max_records": 10_001, "source.max_buffer": "lots",
        "source.from": "2999-01-01T00:00:00Z", "source.streams": ["a b"], "source.assigner": "random", "source.consumer": "a:b",
        "source.role_arn": "reader", "snapshots.interval": 5, "watermarks.timestamp": "time", "watermarks.idle_after": "never",
        "dmux.size": -1, "dmux.version": 3, "dmux.sideline.sideline_response_codes": [42], "dmux.sideline": true, "sink.type": "kafka",
        "sink.endpoint": "localhost:80", "subtask.index": 1, "subtask.parallelism": 0, "admin.listen": "9100", "state": "gs://bucket",
        "drain_timeout": "-1s",
    });
    for (key, value) in mistakes.as_object().unwrap() {
        world.settings = sound.clone();
        set(&mut world.settings, key, value.clone());
        world.start("run").exits(2).await.saying(&[&format!("{key}: ")]);
    }
    world.settings = json!({"source": {"streams": "orders"}});
    world.start("run --parallelism 2").exits(2).await.saying(&["subtask.index"]);
    Process::start(world.command("run").env("KUBERNETES_SERVICE_HOST", "127.0.0.1"))
        .exits(2)
        .await
        .saying(&["state: is required"]);
    Process::start(&mut world.bare("run")).exits(2).await.saying(&["--stream"]);
}

#[tokio::test]
async fn flags_beat_variables_which_beat_the_file() {
    let world = World::new(1).await;
    let variables = [("SHARDMUX_SOURCE__STREAMS", "from-variable"), ("SHARDMUX_PORT", "tcp://127.0.0.1:9100")];
    Process::start(world.command("run").envs(variables)).exits(1).await.saying(&["from-variable"]);
    Process::start(world.command("run --stream from-flag").envs(variables)).exits(1).await.saying(&["from-flag"]);
}

#[tokio::test]
async fn auto_takes_the_index_of_a_statefulset_or_an_indexed_job() {
    let world = World::new(1).await;
    let run = || world.command("run --until-caught-up --parallelism 12 --subtask-index auto");
    Process::start(run().env("HOSTNAME", "orders-consumer-11")).exits(0).await.saying(&["subtask 11 of 12"]);
    Process::start(run().envs([("HOSTNAME", "backfill-3-77777"), ("JOB_COMPLETION_INDEX", "3")]))
        .exits(0)
        .await
        .saying(&["subtask 3 of 12"]);
    Process::start(run().env("HOSTNAME", "laptop")).exits(2).await.saying(&["subtask.index"]);
}

#[tokio::test]
async fn files_as_people_save_them_are_read_or_refused_with_the_cause() {
    let world = World::new(1).await;
    let toml = "state = 'größe'\r\n[source]\r\nstreams = ['orders']\r\nfrom = 2020-01-01T00:00:00Z\r\n";
    let utf16: Vec<u8> = format!("\u{feff}{toml}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let files: [(&str, Vec<u8>, i32, &str); 10] = [
        ("a.TOML", format!("\u{feff}{toml}").into(), 0, "größe"),
        ("b.toml", utf16, 0, "größe"),
        ("c.toml", b"state = 'gr\xf6\xdfe'".into(), 2, "not UTF-8"),
        ("d.toml", "[admin]\ntoken = dummy-secret".into(), 2, "line 2"),
        ("e.json", r#"{"state": "a", "state": "b"}"#.into(), 2, "\"state\" is given twice"),
        ("f.json", r#"{"state": "a",}"#.into(), 2, "trailing comma"),
        ("g.json", vec![b' '; 2 << 20], 2, "larger than the limit"),
        ("i.json", "// mine\n{}".into(), 2, "JSON has no comments"),
        ("j.toml", "state =\u{a0}'a'".into(), 2, "no-break space"),
        ("h.yaml", Vec::new(), 2, ".toml or .json"),
    ];
    for (name, bytes, code, words) in files {
        std::fs::write(world.path(name), bytes).unwrap();
        let check =
            Process::start(&mut world.bare(&format!("check --config {name}"))).exits(code).await.saying(&[words]);
        assert!(!check.stderr().contains("dummy-secret"));
    }
}

#[tokio::test]
async fn the_dmux_and_sink_objects_of_go_dmux_load_unchanged() {
    let mut world = World::new(1).await;
    world.settings["dmux"] = json!({
        "size": 250, "distributor_type": "Hash", "batch_size": 1, "source_queue_size": 0, "sink_queue_size": 100, "version": 0,
        "sideline": {"retries": 1, "sidelineResponseCodes": [400], "consumerGroupName": "g", "clusterName": "c", "type": "kafka", "sidelineMeta": null},
    });
    world.settings["sink"] = json!({
        "endpoint": world.http.sink()["endpoint"], "timeout": "10s", "retry_interval": "100ms", "method": "POST", "nonRetriableHttpStatusCodes": [],
        "headers": [{"name": "X-Client", "value": "go-dmux"}],
        "retry_backoff": {"enabled": true, "initial_interval": "1s", "multiplier": 1.5, "randomization_factor": 0.5, "max_interval": "30s"},
    });
    world.write(20, 5);
    world.catch_up(1).await;
    world.written.assert_once_in_order(&world.http.accepted());
}

/// The key and default in each row of the settings page.
fn documented() -> Vec<(&'static str, &'static str)> {
    let rows = include_str!("../../../docs/settings.md").lines().filter_map(|line| line.strip_prefix("| `"));
    rows.map(|row| row.split('|').map(str::trim).collect::<Vec<_>>())
        .filter(|cells| cells.len() > 3)
        .map(|cells| (cells[0].trim_end_matches('`'), cells[1]))
        .collect()
}

#[tokio::test]
async fn the_settings_page_has_every_key_and_each_has_a_variable() {
    let (mut world, mut tables, mut known) = (World::new(1).await, vec![String::new()], BTreeSet::new());
    // The error for an unknown key lists the known ones.
    while let Some(table) = tables.pop() {
        world.settings = json!({});
        set(&mut world.settings, &format!("{table}?"), 1.into());
        let message = world.start("state show").exits(2).await.stderr();
        let keys = message
            .split_once("expected")
            .unwrap()
            .1
            .split('`')
            .skip(1)
            .step_by(2)
            .map(|name| format!("{table}{name}"));
        for key in keys.collect::<Vec<_>>() {
            let is_table = documented().iter().any(|(documented, _)| documented.starts_with(&format!("{key}.")));
            if is_table {
                tables.push(format!("{key}."));
            } else {
                known.insert(key);
            }
        }
    }
    assert_eq!(known, documented().into_iter().map(|(key, _)| key.to_owned()).collect());

    for key in known.iter().filter(|key| *key != "sink.retry_backoff") {
        let (name, not_text) = (
            format!("SHARDMUX_{}", key.replace('.', "__").to_uppercase()),
            std::os::unix::ffi::OsStringExt::from_vec(vec![0xff]),
        );
        Process::start(world.bare("state show").env::<_, std::ffi::OsString>(name, not_text))
            .exits(2)
            .await
            .saying(&[key]);
    }
}

#[test]
fn the_settings_page_has_the_librarys_defaults() {
    let mut tree = json!({});
    for (key, default) in documented() {
        default
            .strip_prefix('`')
            .and_then(|rest| rest.split('`').next())
            .into_iter()
            .for_each(|default| set(&mut tree, key, default.into()));
    }
    fn assert_default<T: serde::de::DeserializeOwned + Default + std::fmt::Debug>(table: Value) {
        assert!(table.as_object().unwrap().len() > 1);
        assert_eq!(format!("{:?}", serde_json::from_value::<T>(table).unwrap()), format!("{:?}", T::default()));
    }
    assert_default::<shardmux::dmux::SidelineSettings>(tree["dmux"]["sideline"].take());
    assert_default::<shardmux::dmux::DmuxSettings>(tree["dmux"].take());
    assert_default::<shardmux::SourceSettings>(tree["source"].take());
    assert_default::<shardmux::WatermarkSettings>(tree["watermarks"].take());
    assert_default::<shardmux::SnapshotSettings>(tree["snapshots"].take());
}
