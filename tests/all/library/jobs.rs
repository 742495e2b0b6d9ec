//! A whole job from the library, with a built-in sink or a type of the user's own.

use serde::Deserialize;
use serde_json::{Value, json};
use shardmux::schemars::JsonSchema;
use shardmux::sink::{AnySink, SinkContext, SinkFactory, SinkSettings};
use shardmux::{Ending, ErrorKind, JobBuilder, async_trait};

use super::Job;
use crate::support::memory::Collector;
use crate::support::process::pair_of_line;
use crate::support::{seeded, until};

async fn catch_up(builder: JobBuilder) -> shardmux::Result<Ending> {
    builder.until_caught_up(true).start().await?.join().await
}

#[tokio::test]
async fn a_built_in_sink_runs_from_a_file_and_keys() {
    let job = Job::new(2);
    job.stream.write(20, 4);
    let folder = tempfile::tempdir().unwrap();
    let (config, lines) = (folder.path().join("job.toml"), folder.path().join("orders.jsonl"));
    std::fs::write(&config, "[sink]\ntype = \"file\"\npath = \"replaced\"\n").unwrap();
    let builder = job.builder(0, 1).config_file(config).set("sink.path", lines.to_str().unwrap());
    assert_eq!(catch_up(builder).await.unwrap(), Ending::ReachedGoal);
    let lines = std::fs::read_to_string(lines).unwrap();
    let lines = lines.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    let pairs: Vec<_> = lines.filter(|line| line["type"] == "record").map(|line| pair_of_line(&line)).collect();
    job.stream.written().assert_once_in_order(&pairs);
}

#[tokio::test]
async fn a_child_of_a_program_that_is_not_our_binary_ends_with_its_job() {
    let job = Job::new(1);
    let folder = tempfile::tempdir().unwrap();
    let pid_file = folder.path().join("pid");
    let command = json!(["sh", "-c", "sleep 600 & echo $! >\"$0\"; wait", pid_file]);
    let builder = job.builder(0, 1).set("sink.type", "kcl").set("sink.command", command).set("drain_timeout", "100ms");
    let running = builder.start().await.unwrap();
    let is_alive = || {
        let pid = std::fs::read_to_string(&pid_file).unwrap_or_default();
        std::fs::read_to_string(format!("/proc/{}/cmdline", pid.trim())).is_ok_and(|line| line.starts_with("sleep"))
    };
    until("the child's child", is_alive).await;
    running.stop().await.unwrap();
    until("its end", || !is_alive()).await;
}

thread_local! {
    static TALLIED: Collector = Collector::default();
}

#[derive(Deserialize, JsonSchema)]
struct TallySettings {
    label: String,
}

impl SinkSettings for TallySettings {
    const TYPE: &'static str = "tally";

    fn table_for_flag(flag: &str) -> Option<Value> {
        Some(json!({"label": flag.strip_prefix("tally:")?}))
    }
}

#[async_trait]
impl SinkFactory for TallySettings {
    async fn build(&self, _context: &SinkContext<'_>) -> shardmux::Result<AnySink> {
        assert_eq!(self.label, "paid");
        Ok(AnySink::keyed(TALLIED.with(Clone::clone)))
    }
}

#[test]
fn a_type_of_ones_own_is_chosen_and_checked_like_a_built_in_one() {
    seeded(1, async {
        let job = Job::new(1);
        job.stream.write(10, 2);
        let builder = || job.builder(0, 1).sink_type::<TallySettings>().sink_url("tally:paid");
        for (key, words) in
            [("sink.path", "the sink is tally"), ("sink.labell", "did you mean `label`"), ("dmux.sise", "`size`")]
        {
            let refusal = catch_up(builder().set(key, "x")).await.unwrap_err();
            assert!(refusal.kind() == ErrorKind::Settings && refusal.to_string().contains(words), "{refusal}");
        }
        catch_up(builder()).await.unwrap();
        job.stream.written().assert_once_in_order(&TALLIED.with(Collector::taken));
    });
}

#[test]
fn a_sink_of_ones_own_takes_another_sinks_positions_only_after_a_switch() {
    seeded(1, async {
        let job = Job::new(1);
        job.stream.write(10, 1);
        catch_up(job.builder(0, 1).sink_url("null")).await.unwrap();
        let own = || job.builder(0, 1).sink(AnySink::keyed(job.sink.clone()));
        assert!(catch_up(own()).await.unwrap_err().to_string().contains("switch-sink"));
        assert_eq!(catch_up(own().sink_url("null")).await.unwrap_err().kind(), ErrorKind::Settings);

        own().switch_sink().await.unwrap();
        job.stream.write(1, 1);
        catch_up(own()).await.unwrap();
        assert_eq!(job.sink.taken(), [("k0".to_owned(), 10)]);
    });
}
