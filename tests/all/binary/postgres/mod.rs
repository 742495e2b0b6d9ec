//! The PostgreSQL sink against a real server: `cargo test --test all -- --ignored postgres::`.

mod connections;
mod exactly_once;
mod values;

use serde_json::json;

use super::World;
use crate::support::orders::Pair;
use crate::support::postgres::Postgres;
use crate::support::until;

/// It has no unique key, so a repeat would show.
const EVENTS: &str = "CREATE TABLE events (id bigserial, _key text, n bigint)";

async fn start(shards: usize, schema: &str) -> (World, Postgres) {
    let database = Postgres::start();
    database.sql(schema);
    let mut world = World::new(shards).await;
    world.settings["sink"] = json!({"url": database.url(), "table": "events", "commit_interval": "20ms"});
    (world, database)
}

fn pairs(database: &Postgres) -> Vec<Pair> {
    let rows = database.sql("SELECT _key, n FROM events ORDER BY id");
    rows.lines().map(|row| row.split_once('|').unwrap()).map(|(key, n)| (key.into(), n.parse().unwrap())).collect()
}

async fn until_all_stored_once(world: &World, database: &Postgres) {
    until("all rows", || pairs(database).len() >= world.written.pairs.len()).await;
    world.written.assert_once_in_order(&pairs(database));
}

#[test]
#[ignore = "needs PostgreSQL"]
fn the_guide_works_as_it_is_written() {
    let database = Postgres::start();
    let mut follow = std::process::Command::new("tests/follow.sh");
    follow.args([env!("CARGO_BIN_EXE_shardmux"), "docs/postgres.md"]).env("DATABASE", database.url());
    assert!(follow.status().unwrap().success());
    assert_ne!(database.sql("SELECT count(*) FROM totals"), "0");
}
