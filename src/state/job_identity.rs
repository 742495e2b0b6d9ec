//! Which job a state belongs to. A position says that records have reached one destination, so no other job may use it.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::job_state::JobState;
use crate::util::text::printable;
use crate::util::{Error, ErrorKind, Result};

/// Where a job's records go. Every sink answers with one of these, and needs no rule of its own.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct DestinationId {
    #[serde(rename = "type")]
    pub sink_type: String,
    /// The path or table of a sink that keeps the records. It always counts.
    pub place: Option<String>,
    /// An endpoint, file, function or command. It may change as a service moves, so it counts only in the default state.
    pub address: Option<Address>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Address {
    /// The part that holds no secret.
    pub shown: String,
    /// Of the whole.
    pub digest: String,
}

impl fmt::Display for DestinationId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.place.as_ref().or(self.address.as_ref().map(|address| &address.shown)) {
            Some(target) => write!(f, "{} ({})", printable(&self.sink_type), printable(target)),
            None => f.write_str(&printable(&self.sink_type)),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct StreamIdentity {
    pub name: String,
    /// None where it is not known, as for a library user's own stream.
    #[serde(flatten)]
    pub home: Option<Home>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Home {
    service: String,
    region: String,
    account: String,
}

impl StreamIdentity {
    pub fn new(name: &str, arn: Option<&str>) -> Self {
        let home = match arn.unwrap_or_default().split(':').collect::<Vec<_>>()[..] {
            ["arn", _, service, region, account, ..] => {
                Some(Home { service: service.into(), region: region.into(), account: account.into() })
            }
            _ => None,
        };
        Self { name: name.into(), home }
    }

    fn is_namesake_of(&self, other: &Self) -> bool {
        self.name == other.name && self.home.is_some() && other.home.is_some() && self.home != other.home
    }
}

impl fmt::Display for StreamIdentity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.name)?;
        match &self.home {
            Some(Home { service, region, account }) => {
                f.write_str(&printable(&format!(" ({service} in {region}, account {account})")))
            }
            None => Ok(()),
        }
    }
}

/// Records that a job had settled before it came to its destination. That destination lacks them.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct EarlierRecords {
    pub(crate) generation: u64,
    /// About when the last of them arrived.
    pub(crate) until: i64,
}

impl EarlierRecords {
    /// None if nothing is settled. `now` stands in where a position does not tell its time.
    pub fn in_state(state: &JobState, now: i64) -> Option<Self> {
        let stored_at = state.newest().map_or(now, |newest| newest.time);
        let times = state.shards().filter_map(|shard| match shard.sequence {
            _ if !shard.settled.is_empty() => Some(stored_at),
            Some(_) => Some(shard.through.unwrap_or(now)),
            None => None,
        });
        Some(Self { generation: state.generation(), until: times.max()? })
    }

    /// A reset wipes the positions, and with them the only sign of how far the job had got.
    pub(crate) fn before_reset(state: &JobState) -> Option<Self> {
        let until = state.origin.streams.iter().map(|start| start.decided).max()?;
        Some(Self { generation: state.generation().checked_sub(1)?, until })
    }
}

/// The job as its state records it, or as a run describes it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct JobIdentity {
    pub streams: Vec<StreamIdentity>,
    /// None for a library user's own sink.
    pub destination: Option<DestinationId>,
    /// A switch of the sink has yet to stop the subtasks of the old one.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_switching: bool,
    /// As of the last switch.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub earlier_records: Option<EarlierRecords>,
}

/// What a run says of itself.
#[derive(Clone, Debug, Default)]
pub(crate) struct RunIdentity {
    pub streams: Vec<StreamIdentity>,
    pub destination: Option<DestinationId>,
    /// Nobody has named the state, so two jobs may have met there by chance.
    pub is_default_state: bool,
}

impl JobIdentity {
    /// What to record once `run` is part of the job. An error if it is another job. `state` names the store.
    pub fn admit(&self, run: &RunIdentity, state: &dyn fmt::Display) -> Result<Self> {
        self.refuse_namesakes(&run.streams, state)?;
        let is_recorded = |stream: &StreamIdentity| self.streams.iter().any(|recorded| recorded.name == stream.name);
        if !self.streams.is_empty() && !run.streams.iter().any(is_recorded) {
            let problem = format!("reads {}, and this run reads {}", listed(&self.streams), listed(&run.streams));
            let advice = "give this run its own --state, or name one of the job's streams as well to add a stream";
            return Err(another_job(state, &problem, advice));
        }
        self.refuse_other_destination(run, state)?;
        let mut admitted = self.clone();
        admitted.destination = run.destination.clone().or(admitted.destination);
        for stream in &run.streams {
            match admitted.streams.iter_mut().find(|recorded| recorded.name == stream.name) {
                Some(recorded) => recorded.home = recorded.home.take().or(stream.home.clone()),
                None => admitted.streams.push(stream.clone()),
            }
        }
        Ok(admitted)
    }

    /// State knows a stream by its name, so a namesake would take, or reset, the positions of the recorded one.
    pub fn refuse_namesakes(&self, streams: &[StreamIdentity], state: &dyn fmt::Display) -> Result<()> {
        for stream in streams {
            if let Some(recorded) = self.streams.iter().find(|recorded| recorded.is_namesake_of(stream)) {
                let problem = format!("reads {recorded}, and these settings name {stream}");
                return Err(another_job(state, &problem, "check --region and --profile, or use another --state"));
            }
        }
        Ok(())
    }

    fn refuse_other_destination(&self, run: &RunIdentity, state: &dyn fmt::Display) -> Result<()> {
        let Some(recorded) = &self.destination else { return Ok(()) };
        if self.is_switching {
            let problem = format!("a switch of {state} to {recorded} was interrupted");
            return Err(Error::setting("sink", format_args!("{problem}; run `shardmux state switch-sink` again")));
        }
        let ours = match &run.destination {
            // A library cannot name its sink, so it is only kept from leaving a gap in one that keeps the records.
            None if recorded.place.is_none() => return Ok(()),
            None => "a sink of its own".into(),
            Some(ours) if ours.sink_type != recorded.sink_type || ours.place != recorded.place => ours.to_string(),
            Some(ours) if !run.is_default_state || ours.address == recorded.address => return Ok(()),
            // A client need not name itself.
            Some(ours) if ours.address.is_none() || recorded.address.is_none() => return Ok(()),
            Some(ours) if ours.to_string() == recorded.to_string() => format!("{ours} with another path or arguments"),
            Some(ours) => ours.to_string(),
        };
        let problem = format!("delivers {} to {recorded}, and this run delivers to {ours}", listed(&self.streams));
        let advice = "give this run its own --state to get all records, or run `shardmux state switch-sink` with the new \
                      sink to go on from the job's positions";
        Err(another_job(state, &problem, advice))
    }
}

fn listed(streams: &[StreamIdentity]) -> String {
    streams.iter().map(|stream| format!("{:?}", stream.name)).collect::<Vec<_>>().join(", ")
}

fn another_job(state: &dyn fmt::Display, problem: &str, advice: &str) -> Error {
    Error::new(ErrorKind::Settings, format_args!("state: {state} belongs to a job that {problem}; {advice}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run(streams: &[(&str, &str)], sink_type: &str, place: Option<&str>, address: &str) -> RunIdentity {
        let stream = |(name, home): &(&str, &str)| {
            StreamIdentity::new(name, Some(&format!("arn:aws:kinesis:{home}:stream/{name}")))
        };
        let address = Some(Address { shown: address.into(), digest: address.into() });
        let destination = DestinationId { sink_type: sink_type.into(), place: place.map(Into::into), address };
        RunIdentity {
            streams: streams.iter().map(stream).collect(),
            destination: Some(destination),
            is_default_state: false,
        }
    }

    #[test]
    fn a_run_is_the_same_job_if_it_shares_a_stream_and_the_destination() {
        let orders = [("orders", "eu-west-1:1")];
        let job = JobIdentity::default().admit(&run(&orders, "http", None, "a"), &"state").unwrap();
        let admits = |run: RunIdentity| job.admit(&run, &"state").is_ok();
        assert!(admits(run(&orders, "http", None, "b")));
        assert!(!admits(RunIdentity { is_default_state: true, ..run(&orders, "http", None, "b") }));
        assert!(admits(RunIdentity { is_default_state: true, ..run(&orders, "http", None, "a") }));
        assert!(!admits(run(&orders, "stdout", None, "a")));
        assert!(!admits(run(&[("refunds", "eu-west-1:1")], "http", None, "a")));
        assert!(!admits(run(&[("orders", "us-east-1:1")], "http", None, "a")));
        assert!(!admits(run(&[("orders", "eu-west-1:2")], "http", None, "a")));
        assert!(admits(RunIdentity { destination: None, ..run(&orders, "", None, "") }));

        let both = job.admit(&run(&[orders[0], ("refunds", "us-east-1:1")], "http", None, "a"), &"state").unwrap();
        assert!(both.admit(&run(&[("refunds", "us-east-1:1")], "http", None, "a"), &"state").is_ok());

        let archive = JobIdentity::default().admit(&run(&orders, "archive", Some("/a"), ""), &"state").unwrap();
        assert!(archive.admit(&run(&orders, "archive", Some("/b"), ""), &"state").is_err());
        assert!(archive.admit(&RunIdentity { destination: None, ..run(&orders, "", None, "") }, &"state").is_err());
    }
}
