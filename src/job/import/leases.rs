//! A KCL lease table as it really is: with other kinds of items, and with leases that have outlived their streams.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;
use serde_json::value::RawValue;

use super::places::{Place, Places};
use crate::record::{Checkpoint, Position, ShardKey};
use crate::source::aws::StreamName;

/// No attribute that is read here is longer in a real table.
const LONGEST_ATTRIBUTE: usize = 1024;
/// Users may give KCL any number as a stream's creation time. Below this one it is no time.
const EARLIEST_CREATION: i64 = 1_000_000_000;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Item<'a> {
    #[serde(borrow)]
    lease_key: Option<&'a RawValue>,
    checkpoint: Option<&'a RawValue>,
    checkpoint_sub_sequence_number: Option<&'a RawValue>,
    entity_type: Option<&'a RawValue>,
}

/// An attribute's text, with DynamoDB's type around it or without.
fn text(attribute: Option<&RawValue>) -> Option<String> {
    #[derive(Deserialize)]
    #[serde(untagged)]
    enum Attribute {
        Plain(String),
        Typed {
            #[serde(rename = "S", alias = "N", alias = "s", alias = "n")]
            value: String,
        },
    }
    let json = attribute.map(RawValue::get).filter(|json| json.len() <= LONGEST_ATTRIBUTE)?;
    if json.bytes().all(|byte| byte.is_ascii_digit()) {
        return Some(json.into());
    }
    let (Attribute::Plain(value) | Attribute::Typed { value }) = serde_json::from_str(json).ok()?;
    Some(value.trim().into())
}

/// The stream that a lease of a multi-stream application names.
struct Origin<'a> {
    account: &'a str,
    stream: &'a str,
    /// Tells a table's streams apart. The DynamoDB adapter writes its colons as underscores.
    label: Option<&'a str>,
    /// The creation time that the application was given, in seconds.
    epoch: i64,
}

impl<'a> Origin<'a> {
    /// `account:stream:epoch`, where the DynamoDB adapter's stream is `region$account$table$label` or an ARN.
    fn parse(text: &'a str) -> Option<Self> {
        let (account, rest) = text.split_once(':')?;
        let (name, epoch) = rest.rsplit_once(':')?;
        let (stream, label) = match name.split(['$', '/']).collect::<Vec<_>>()[..] {
            [stream] => (stream, None),
            [_, table, "stream", label] if name.starts_with("arn:") => (table, Some(label)),
            [_region, _account, table, label] => (table, Some(label)),
            _ => return None,
        };
        Some(Self { account, stream, label, epoch: epoch.parse().ok()? })
    }

    fn is(&self, named: &StreamName) -> bool {
        let has_same_arn = |arn: &String| {
            let is_same_label = |label: &str| arn.replace(':', "_").ends_with(&format!("/{}", label.replace(':', "_")));
            arn.split(':').nth(4) == Some(self.account) && self.label.is_none_or(is_same_label)
        };
        named.name == self.stream && named.arn.as_ref().map_or(self.label.is_none(), has_same_arn)
    }
}

struct Lease {
    key: ShardKey,
    epoch: Option<i64>,
    place: Place,
}

/// The leases of each stream.
pub(crate) struct Leases(BTreeMap<String, Vec<Lease>>);

impl Leases {
    pub fn read(items: &[Item<'_>], configured: &[StreamName]) -> Result<Self, String> {
        let mut leases = BTreeMap::<String, Vec<Lease>>::new();
        let mut left_out = BTreeSet::new();
        for (index, item) in items.iter().enumerate() {
            // KCL can keep its workers' and coordinator's state in the same table.
            if text(item.entity_type).is_some_and(|kind| !kind.eq_ignore_ascii_case("lease"))
                && item.checkpoint.is_none()
            {
                continue;
            }
            let missing = |name: &str| {
                format!("item {index} has no {name} of the form {{\"S\": \"...\"}}; is this a KCL lease table?")
            };
            let name = text(item.lease_key).ok_or_else(|| missing("leaseKey"))?;
            let (key, epoch) = match (name.rsplit_once(':'), configured) {
                (None, [only]) => (ShardKey::new(&only.name, &name), None),
                (None, _) => return Err("the leases name no stream; give exactly one with --stream".into()),
                (Some((prefix, shard)), _) => {
                    let unknown =
                        || format!("leaseKey {name:?} is neither a shard's id nor account:stream:created:shard");
                    let origin = Origin::parse(prefix).ok_or_else(unknown)?;
                    // A table's stream is reached only by an ARN in the settings.
                    let is_wanted = if configured.is_empty() {
                        origin.label.is_none()
                    } else {
                        configured.iter().any(|named| origin.is(named))
                    };
                    if !is_wanted {
                        left_out.insert(prefix.to_owned());
                        continue;
                    }
                    (ShardKey::new(origin.stream, shard), origin.label.is_none().then_some(origin.epoch))
                }
            };
            let checkpoint = text(item.checkpoint).ok_or_else(|| missing("checkpoint"))?;
            let place = place(&key, &checkpoint, text(item.checkpoint_sub_sequence_number))
                .map_err(|cause| format!("lease {name:?}: {cause}"))?;
            leases.entry(key.stream.to_string()).or_default().push(Lease { key, epoch, place });
        }
        for prefix in left_out {
            tracing::warn!("the leases of {prefix:?} are left out, since source.streams does not name that stream");
        }
        Ok(Self(leases))
    }

    pub fn streams(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    /// `created` is the stream's creation time in milliseconds. It picks among the leases of streams of one name.
    pub fn places(&self, stream: &str, created: Option<i64>) -> Result<Places, String> {
        let leases = self.0.get(stream).map_or(&[][..], Vec::as_slice);
        let epochs: BTreeSet<_> = leases.iter().filter_map(|lease| lease.epoch).collect();
        let is_current =
            |epoch: &i64| created.is_some_and(|created| epoch.abs_diff(created / 1000) <= 1 || *epoch == created);
        let chosen = match (epochs.iter().copied().find(is_current), epochs.first(), epochs.len()) {
            (current, _, 0) | (current @ Some(_), _, 1) => current,
            (Some(current), ..) => {
                tracing::warn!("the leases of an earlier stream named {stream:?} are left out");
                Some(current)
            }
            (None, Some(&only), 1) => {
                if only >= EARLIEST_CREATION {
                    let caveat = "if they belong to an earlier stream of that name, use `shardmux state reset` instead";
                    tracing::warn!(
                        "the leases of stream {stream:?} give {only} as its creation time, which is not so; {caveat}"
                    );
                }
                Some(only)
            }
            (None, ..) => {
                return Err(format!(
                    "has leases of {} streams named {stream:?}, and none has its creation time; keep those of one",
                    epochs.len()
                ));
            }
        };
        let mut places = Places { omits_ended_parents: true, ..Places::default() };
        for lease in leases.iter().filter(|lease| lease.epoch.is_none() || lease.epoch == chosen) {
            places.add(lease.key.clone(), lease.place.clone())?;
        }
        Ok(places)
    }
}

fn place(key: &ShardKey, checkpoint: &str, part: Option<String>) -> Result<Place, String> {
    Ok(match checkpoint {
        "TRIM_HORIZON" => Place::Exact(Checkpoint::unread(key).into()),
        "SHARD_END" => Place::Exact(Checkpoint::ended(key, None).into()),
        "LATEST" => Place::Latest,
        "AT_TIMESTAMP" => Place::AtTimestamp,
        digits => {
            let part = part.as_deref().unwrap_or("0");
            Place::After(Position {
                sequence: digits.parse().map_err(|cause| format!("{cause}"))?,
                subsequence: part.parse().map_err(|_| format!("{part:?} is not a sub-sequence number"))?,
            })
        }
    })
}
