use std::collections::BTreeSet;

use percent_encoding::percent_decode_str;
use serde_json::json;

use super::buffer_pool::{Accounts, Advice};
use super::names::{FileName, chain_prefix, file_path, shard_stem};
use super::partition::Partitioning;
use super::period::Calendar;
use crate::testing::{for_seeds, fuzz, mutate};
use crate::util::time;
use crate::util::time::LogicalTime;

fn awkward_text(random: &mut fastrand::Rng) -> String {
    let letters: Vec<_> = "./_%=\\ \n\0{}~aAя🙂".chars().collect();
    let length = if random.bool() { random.usize(1..4) } else { random.usize(1..400) };
    (0..length).map(|_| letters[random.usize(..letters.len())]).collect()
}

#[test]
fn a_value_stays_one_visible_segment_and_no_two_share_it() {
    let partitioning: Partitioning = "{/a}/%Y{/a}-{/a}".parse().unwrap();
    let mut values = BTreeSet::new();
    let mut folders = BTreeSet::new();
    for_seeds(500, |random| {
        let value = awkward_text(random);
        let folder = partitioning.folder(0, json!({"a": value}).to_string().as_bytes());
        let [first, second, ""] = folder.split('/').collect::<Vec<_>>()[..] else { panic!("{folder}") };
        assert!(second.len() <= 255 && !first.starts_with(['_', '.']), "{folder}");
        let decoded = percent_decode_str(first.split('~').next().unwrap()).decode_utf8().unwrap();
        assert!(decoded == value || (first.contains('~') && value.starts_with(&*decoded)), "{folder}");
        assert_eq!(values.insert(value), folders.insert(folder));
    });
}

#[test]
fn missing_null_and_empty_fields_share_hives_default() {
    let partitioning: Partitioning = "/r={/r}/".parse().unwrap();
    for data in ["{}", r#"{"r": null}"#, r#"{"r": ""}"#, "no JSON"] {
        assert_eq!(partitioning.folder(0, data.as_bytes()), "r=__HIVE_DEFAULT_PARTITION__/");
    }
    assert_eq!(partitioning.folder(0, br#"{"r": 1.5}"#), "r=1.5/");
}

#[test]
fn a_folder_tells_the_period_of_its_records() {
    for_seeds(300, |random| {
        let text = ["dt=%Y-%m-%d/hour=%H", "{/a}/%Y%m", "%H/{/a}-%d/y%m%Y{/a}/%M", "%Y/{/a}"][random.usize(..4)];
        let partitioning: Partitioning = text.parse().unwrap();
        let time = random.i64(-1 << 40..1 << 44);
        let folder = partitioning.folder(time, json!({"a": awkward_text(random)}).to_string().as_bytes());
        let mut names = folder.split_terminator('/').enumerate();
        let calendar =
            names.try_fold(Calendar::default(), |known, (level, name)| partitioning.read_folder(level, name, known));
        let period = calendar.unwrap().period().unwrap();
        assert!(period.contains(&time) && Some(period) == partitioning.period_of(time), "{folder}");
    });
    assert_eq!(
        Partitioning::by_hour().folder(time::parse("2026-03-04T05:59:59.999Z").unwrap(), b""),
        "dt=2026-03-04/hour=05/"
    );
    assert_eq!("hour=%H".parse::<Partitioning>().unwrap().levels_of_time(), None, "that hour comes again tomorrow");
}

#[test]
fn a_wrong_partition_is_refused_with_its_cause() {
    let crowded = "{/a}".repeat(9);
    for (text, cause) in [
        ("../up", "cannot begin"),
        ("a//b", "two slashes"),
        ("%s", "%Y"),
        ("{region}", "{/region}"),
        ("{/region", "not closed"),
        ("{/a}%Y{/b}", "between two fields"),
        (&crowded, "too many fields"),
    ] {
        let problem = text.parse::<Partitioning>().unwrap_err();
        assert!(problem.contains(cause), "{text}: {problem}");
    }
}

#[test]
fn fuzzed_partitions_never_panic_or_leave_the_archive() {
    fuzz(|seed| {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut text = b"dt=%Y-%m-%d/r={/r}-%H".to_vec();
        mutate(&mut random, &mut text);
        if let Ok(partitioning) = String::from_utf8_lossy(&text).parse::<Partitioning>() {
            let folder = partitioning.folder(random.i64(..), br#"{"r": "../.."}"#);
            assert!(folder.split_terminator('/').all(|name| !name.is_empty() && !name.starts_with('.')), "{folder}");
            partitioning.read_folder(0, &awkward_text(&mut random), Calendar::default());
        }
    });
}

#[test]
fn a_files_name_gives_back_its_shard_chain_and_number() {
    for_seeds(200, |random| {
        let stem = shard_stem(&awkward_text(random), "shardId-000000000001", 3, 2);
        let prefix = chain_prefix("dt=2026-12-26/", &stem);
        let number = random.u64(1..10_000_000);
        let path = file_path(&prefix, number, ".jsonl.zst");
        let name = FileName::parse(&path, ".jsonl.zst").unwrap();
        assert_eq!((name.stem, name.chain_prefix, name.number), (&*stem, &*prefix, number));
        assert!(stem.len() < 200 && !stem.starts_with(['_', '.']));
    });
    assert_ne!(chain_prefix("r=EU/", "s").to_lowercase(), chain_prefix("r=eu/", "s").to_lowercase());
}

#[test]
fn memory_passes_its_limit_by_one_slice_at_most_and_a_wait_always_has_an_end() {
    for_seeds(200, |random| {
        let mut accounts = Accounts::new(1000);
        let ids: Vec<_> = (0..random.usize(1..30)).map(|_| LogicalTime::now()).collect();
        let mut held = vec![0; ids.len()];
        let mut leaving = Vec::new();
        for (shard, id) in ids.iter().enumerate() {
            accounts.open(*id, shard);
        }
        for _ in 0..300 {
            let bytes = random.usize(1..100);
            let advice = accounts.admit(bytes);
            assert!(accounts.used() < 1100 && (advice.is_some() || !leaving.is_empty()));
            match advice {
                Some(Advice::GoOn) => {
                    let shard = random.usize(..ids.len());
                    held[shard] += bytes;
                    accounts.set(ids[shard], held[shard]);
                    accounts.release(bytes);
                }
                Some(Advice::FreeMemory(_, shard)) => {
                    assert!((0..ids.len()).all(|other| leaving.contains(&other) || held[other] <= held[shard]));
                    leaving.push(shard);
                }
                None => {
                    let shard = leaving.remove(0);
                    held[shard] = 0;
                    accounts.set(ids[shard], 0);
                    accounts.set_leaving(ids[shard], false);
                }
            }
        }
    });
}
