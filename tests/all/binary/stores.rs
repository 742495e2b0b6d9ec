//! S3 that loses answers, conflicts, refuses deletes, or holds months of history.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::World;
use crate::support::s3::{Fault, Request, S3};
use crate::support::{until, until_async};

impl World {
    pub(super) async fn use_s3(&mut self) -> S3 {
        let s3 = S3::start().await;
        self.variables.push(("AWS_ENDPOINT_URL_S3", s3.url.clone()));
        s3
    }

    async fn with_state_on_s3(shards: usize) -> (Self, S3) {
        let mut world = Self::with_http(shards).await;
        world.settings["state"] = "s3://jobs/orders".into();
        let s3 = world.use_s3().await;
        (world, s3)
    }

    pub(super) async fn with_archive_on_s3(mut sink: Value) -> (Self, S3) {
        let mut world = Self::new(1).await;
        sink["path"] = "s3://lake/orders".into();
        sink["compression"] = "none".into();
        world.settings["sink"] = sink;
        let s3 = world.use_s3().await;
        (world, s3)
    }

    pub(super) fn put_minutes_ago(&mut self, key: &str, minutes: i64) {
        let arrival = jiff::Timestamp::now().as_millisecond() - minutes * 60_000;
        let data = self.written.next(key).to_string();
        self.kinesis.put_in_shard("orders", 0, Some(key), data.as_bytes(), Some(arrival));
    }
}

/// Copies the last object under `prefix` until there are `count` of them, each named by `rename` from that one's path.
fn pile_up(s3: &S3, prefix: &str, count: u64, rename: impl Fn(&str, u64) -> String) {
    let model = s3.paths(|path| path.starts_with(prefix)).pop().unwrap();
    let objects = &mut s3.buckets.lock().objects;
    let body = objects[&model].clone();
    objects.extend((1..=count).map(|number| (rename(&model, number), body.clone())));
}

fn listings_of(part: &'static str) -> impl Fn(&Request) -> bool {
    move |request| request.verb == "LIST" && request.path.contains(part)
}

#[tokio::test]
async fn a_job_and_its_reset_work_although_the_first_answer_to_every_write_is_lost() {
    let (mut world, s3) = World::with_state_on_s3(2).await;
    let mut seen = BTreeSet::new();
    s3.on_request(move |request| {
        (request.verb == "PUT" && seen.insert(request.path.clone())).then_some(Fault::LoseAnswer)
    });
    world.settings["fleet"] = json!({"heartbeat": "1s"});
    world.write(10, 5);
    let member = world.start("run --subtask-index any --parallelism 2");
    world.http.until_accepted(10).await;
    world.succeeds("state reset --to trim-horizon --yes").await;
    let in_new_generation =
        |request: &&crate::support::receiver::Request| request.head.headers["x-shardmux-generation"] == "1";
    until("both indexes to restart", || world.http.requests().iter().filter(in_new_generation).count() >= 10).await;
    member.stop().await;
    assert_eq!(world.json("state show --json").await["generation"], 1);
}

#[tokio::test]
async fn a_conflict_on_each_first_write_costs_an_archive_no_probe_file_or_marker() {
    let (mut world, s3) = World::with_archive_on_s3(json!({"partition": "%Y%m%d%H%M"})).await;
    let mut seen = BTreeSet::new();
    s3.on_request(move |request| {
        (request.verb == "PUT" && seen.insert(request.path.clone())).then(|| Fault::status(409))
    });
    world.put_minutes_ago("k", 10);
    world.succeeds("run --until-caught-up").await;
    assert_eq!(s3.paths(|path| path.ends_with(".jsonl")).len(), 1);
    assert_eq!(s3.paths(|path| path.ends_with("_SUCCESS")).len(), 1);
}

#[tokio::test]
async fn a_backfill_whose_markers_cannot_be_written_does_not_succeed() {
    let (mut world, s3) = World::with_archive_on_s3(json!({"partition": "%Y%m%d%H%M"})).await;
    world.settings["drain_timeout"] = "500ms".into();
    s3.on_request(|request| (request.verb == "PUT" && request.path.ends_with("_SUCCESS")).then(|| Fault::status(403)));
    world.put_minutes_ago("k", 10);
    world.start("run --until-caught-up").exits(1).await.saying(&["_SUCCESS", "run the job again"]);
    s3.on_request(|_| None);
    world.succeeds("run --until-caught-up").await;
    assert_eq!(s3.paths(|path| path.ends_with("_SUCCESS")).len(), 1);
}

#[tokio::test]
async fn a_backfill_waits_for_all_its_markers_on_a_slow_bucket() {
    let (mut world, s3) = World::with_archive_on_s3(json!({"partition": "%Y%m%d%H%M"})).await;
    // Together the markers take several times as long.
    world.settings["drain_timeout"] = "2s".into();
    s3.on_request(|request| request.path.ends_with("_SUCCESS").then(|| Fault::Delay(crate::support::ms(300))));
    for minutes in (10..410).rev() {
        world.put_minutes_ago("k", minutes);
    }
    world.succeeds("run --until-caught-up").await;
    let folders = |end: &str| s3.paths(|path| path.ends_with(end)).len();
    assert!(folders("_SUCCESS") >= 399 && folders("_SUCCESS") == folders(".jsonl"));
}

#[tokio::test]
async fn denied_deletes_are_a_problem_until_the_pile_is_gone() {
    let (world, s3) = World::with_state_on_s3(1).await;
    s3.on_request(|request| (request.verb == "DELETE").then(|| Fault::status(403)));
    let run = world.start("run");
    run.until_stderr("s3:DeleteObject").await;
    let has_problem = async || world.json("status --json").await["problems"].to_string().contains("pile up");
    until_async("the problem", has_problem).await;
    s3.on_request(|_| None);
    until_async("its end", async || !has_problem().await).await;
    until("the pruning", || s3.paths(|path| path.contains("subtasks/0/")).len() <= 3).await;
}

#[tokio::test]
async fn a_partition_of_many_files_is_continued_without_listing_them_all() {
    let (mut world, s3) = World::with_archive_on_s3(json!({"partition": "all"})).await;
    world.put("k");
    world.succeeds("run --until-caught-up").await;
    pile_up(&s3, "lake/orders/all/", 50_000, |path, number| {
        path.replace("000001.jsonl", &format!("{number:06}.jsonl"))
    });
    world.put("k");
    world.succeeds("run --until-caught-up").await;
    assert_eq!(s3.paths(|path| path.ends_with("-050001.jsonl")).len(), 1);
    assert!(s3.count(listings_of("/all/")) < 20, "a whole listing takes 50");
}

#[tokio::test]
async fn a_fleet_starts_beside_many_old_beats_without_listing_them_all() {
    let (mut world, s3) = World::with_state_on_s3(1).await;
    world.settings["fleet"] = json!({"heartbeat": "500ms"});
    world.put("k");
    let first = world.start("run --subtask-index any --parallelism 1");
    world.http.until_accepted(1).await;
    first.kill().await;
    pile_up(&s3, "jobs/orders/members/", 43_000, |path, count| {
        format!("{}{count:012x}.json", &path[..path.len() - 17])
    });
    world.put("k");
    let _second = world.start("run --subtask-index any --parallelism 1");
    until("the takeover", || world.http.accepted().contains(&("k".into(), 1))).await;
    let (censuses, beats) =
        (listings_of("members"), |request: &Request| request.verb == "PUT" && request.path.contains("members"));
    assert!(s3.count(censuses) < 20 * s3.count(beats), "a whole listing takes 43 requests");
}

#[tokio::test]
async fn a_long_log_of_a_parked_key_is_not_listed_in_full() {
    let (mut world, s3) = World::with_state_on_s3(1).await;
    world.settings["dmux"] = json!({"sideline": {"sideline_response_codes": [422]}});
    world.http.status(|key, _| if key == "bad" { 422 } else { 200 });
    world.put("bad");
    world.catch_up(1).await;
    pile_up(&s3, "jobs/orders/sideline/", 100_000, |path, later| {
        let (folder, slot) = path.trim_end_matches(".json").rsplit_once('/').unwrap();
        format!("{folder}/{:020}.json", slot.parse::<u64>().unwrap() + later)
    });
    world.put("good");
    world.kinesis.split("orders", 0);
    world.put("good");
    world.catch_up(1).await;
    assert_eq!(world.http.accepted().len(), 2);
    assert!(s3.count(listings_of("sideline")) < 100, "one whole listing takes 100");
}

#[tokio::test]
async fn a_locked_requester_pays_bucket_in_another_region_takes_an_archive() {
    let (mut world, s3) = World::with_archive_on_s3(json!({"partition": "city={/city}"})).await;
    world.settings["state"] = "s3://jobs/orders".into();
    s3.on_request(|request| {
        let signed = request.headers["authorization"].to_str().unwrap();
        if !signed.contains("/eu-west-1/s3/") {
            let redirect = (http::StatusCode::MOVED_PERMANENTLY, [("x-amz-bucket-region", "eu-west-1")]);
            return Some(Fault::Refuse(axum::response::IntoResponse::into_response(redirect)));
        }
        let lacks_checksum = request.verb == "PUT" && !signed.contains("x-amz-checksum-sha256");
        (lacks_checksum || !signed.contains("x-amz-request-payer")).then(|| Fault::status(403))
    });
    world.kinesis.put("orders", "k", r#"{"city": "Köln/東京"}"#.as_bytes());
    world.catch_up(1).await;
    assert_eq!(s3.paths(|path| path.starts_with("lake/orders/city=Köln%2F東京/")).len(), 1);
    let misdirected = s3.count(|request| request.headers["authorization"].to_str().unwrap().contains("us-east-1"));
    assert!(misdirected <= 4, "the region is remembered");
}

#[tokio::test]
async fn a_directory_bucket_is_refused_by_name() {
    let (world, s3) = World::with_state_on_s3(1).await;
    world.start("run --state s3://jobs--use1-az4--x-s3/orders").exits(2).await.saying(&["directory bucket"]);
    assert_eq!(s3.count(|_| true), 0);
}
