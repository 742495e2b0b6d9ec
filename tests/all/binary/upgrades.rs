//! An archive of format 2 goes on under this release.

use serde_json::{Value, json};

use super::World;
use crate::support::lake;

impl World {
    /// The fixture is of a run that was killed after it had stored the first eight of these records.
    async fn with_killed_archive() -> Self {
        let mut world =
            Self::with_archive(1, json!({"compression": "none", "partition": "%Y/city={/place/city}"})).await;
        world.settings["source"]["streams"] = json!(["visits"]);
        world.settings["watermarks"]["timestamp"] = "/at".into();
        world.copy_fixture("killed-archive-format-2");
        // It names the creation time of the stream that the fixture was made from.
        std::fs::remove_dir_all(world.path("state/streams")).unwrap();
        world.kinesis.create_stream("visits", 1);
        world.put_visits(12);
        world
    }

    /// Format 2 put the second of each four into 1970, and found no city in the third.
    fn put_visits(&mut self, count: usize) {
        let kinds = [
            json!({"at": 1_709_634_030, "place": {"city": "Köln"}}),
            json!({"at": "20240305", "place": {"city": "Köln"}}),
            json!({"at": 1_709_634_030, "place": r#"{"city": "Köln"}"#}),
            json!({"at": 1_709_634_030}),
        ];
        for mut visit in kinds.into_iter().cycle().take(count) {
            visit["n"] = self.written.next("k")["n"].clone();
            self.kinesis.put("visits", "k", visit.to_string().as_bytes());
        }
    }

    fn visits_in(&self, folder: &str) -> Vec<u64> {
        let mut numbers: Vec<_> = lake::pairs(&self.path("lake").join(folder)).into_iter().map(|(_, n)| n).collect();
        numbers.sort_unstable();
        numbers
    }
}

const COLOGNE: &str = "2024/city=K%C3%B6ln";
const NO_CITY: &str = "2024/city=__HIVE_DEFAULT_PARTITION__";

#[tokio::test]
async fn later_records_get_their_right_partition_under_the_old_names_and_none_is_stored_twice() {
    let mut world = World::with_killed_archive().await;
    world.catch_up(1).await;
    world.written.assert_once_each(&lake::pairs(&world.path("lake")));
    assert_eq!(world.visits_in(COLOGNE), [0, 4, 8, 9, 10]);

    world.settings["sink"]["compression"] = Value::from("gzip");
    world.put_visits(1);
    world.catch_up(1).await;
    assert_eq!(world.visits_in(COLOGNE).last(), Some(&12), "a later layout keeps the names");
}

#[tokio::test]
async fn a_kill_between_any_two_files_loses_no_record_that_has_moved() {
    for unstored in ["1970", COLOGNE, NO_CITY] {
        let world = World::with_killed_archive().await;
        std::fs::remove_dir_all(world.path("lake").join(unstored)).unwrap();
        world.catch_up(1).await;
        world.written.assert_once_each(&lake::pairs(&world.path("lake")));

        // This is what a second kill leaves if it comes just before the file of the moved records.
        std::fs::remove_dir_all(world.path("state/subtasks")).unwrap();
        for path in lake::files(&world.path("lake")).keys().filter(|path| path.contains("/moved-")) {
            std::fs::remove_file(world.path("lake").join(path)).unwrap();
        }
        world.catch_up(1).await;
        world.written.assert_once_each(&lake::pairs(&world.path("lake")));
    }
}

#[tokio::test]
async fn a_new_archive_finds_fields_and_ends_raw_records_as_producers_expect() {
    let mut world = World::with_archive(1, json!({"format": "raw", "partition": "%Y/city={/city}"})).await;
    world.settings["watermarks"]["timestamp"] = "/at".into();
    let visits = [
        "\u{feff}{\"at\": 20240305, \"city\": \"Köln\"}",
        "{\"x\": NaN, \"at\": \"2024-03-05 10:20:30\", \"city\": \"Köln\"}",
    ];
    world.kinesis.put("orders", "k", format!("{}\n", visits[0]).as_bytes());
    world.kinesis.put("orders", "k", visits[1].as_bytes());
    world.catch_up(1).await;
    assert_eq!(lake::all_lines(&world.path("lake/2024/city=Köln")), visits);
}
