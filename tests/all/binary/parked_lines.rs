//! A shard sink beside the sideline.

use serde_json::json;

use super::World;

#[tokio::test]
async fn lines_do_not_overtake_the_parked_records_of_their_key() {
    let mut world = World::with_http(1).await;
    world.settings["dmux"] = json!({"sideline": {"sidelineResponseCodes": [422]}});
    world.http.status(|key, _| if key == "k1" { 422 } else { 200 });
    world.write(6, 3);
    world.catch_up(1).await;
    let mut delivered = world.http.accepted();

    world.write(30, 3);
    world.succeeds("state switch-sink --sink stdout --yes").await;
    let lines = world.succeeds("run --until-caught-up --sink stdout").await.pairs();
    assert!(lines.len() == 20 && lines.iter().all(|(key, _)| key != "k1"), "{lines:?}");
    delivered.extend(lines);
    delivered.extend(world.succeeds("sideline replay --all --sink stdout").await.pairs());
    world.write(3, 3);
    delivered.extend(world.succeeds("run --until-caught-up --sink stdout").await.pairs());
    world.written.assert_once_in_order(&delivered);
}
