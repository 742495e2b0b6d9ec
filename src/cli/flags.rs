//! The settings that each command's flags stand for.

use super::arguments::{
    Command, Common, ConsumerCommand, DeliveryFlags, JobFlags, Payloads, SidelineCommand, StateCommand,
};
use crate::job::context::AwsChoice;
use crate::job::{Job, JobBuilder};

pub(super) fn builder_for(command: &Command, common: &Common) -> JobBuilder {
    let mut flags = Flags(Job::builder().with_variables());
    flags.set_common(common);
    match command {
        Command::Run { job, .. } | Command::Check(job) => flags.set_job(job),
        Command::Tail(tail) => {
            flags.set_payloads(&tail.payloads);
            flags.set("source.from", Some(&tail.from));
        }
        Command::Status(status) => flags.set_list("source.streams", &status.streams.names),
        Command::State(StateCommand::Import { streams, .. }) => flags.set_list("source.streams", &streams.names),
        Command::Schema(schema) => {
            flags.set_payloads(&schema.payloads);
            flags.set("source.from", Some(&schema.from));
        }
        Command::State(StateCommand::SwitchSink { sink, table, .. }) => flags.set_sink(sink.as_ref(), table.as_ref()),
        Command::Sideline(
            SidelineCommand::List { sink, .. }
            | SidelineCommand::Replay { sink, .. }
            | SidelineCommand::Skip { sink, .. }
            | SidelineCommand::Drop { sink, .. },
        ) => {
            flags.set_sink(sink.sink.as_ref(), sink.table.as_ref());
            flags.set_delivery(&sink.delivery);
        }
        Command::Consumer(ConsumerCommand::Deregister { streams, consumer, .. }) => {
            flags.set_list("source.streams", &streams.names);
            flags.set("source.consumer", consumer.as_ref());
        }
        _ => {}
    }
    flags.0
}

/// A flag that is not given sets nothing.
struct Flags(JobBuilder);

impl Flags {
    fn set(&mut self, key: &str, value: Option<&String>) {
        if let Some(value) = value {
            self.0.layers.flags.push((key.into(), value.as_str().into()));
        }
    }

    fn set_list(&mut self, key: &str, list: &[String]) {
        if !list.is_empty() {
            self.0.layers.flags.push((key.into(), list.into()));
        }
    }

    fn set_common(&mut self, common: &Common) {
        self.0.layers.file = common.config.clone();
        self.0.aws = AwsChoice {
            region: common.region.clone(),
            profile: common.profile.clone(),
            endpoint_url: common.endpoint_url.clone(),
            config: None,
        };
        self.set("state", common.state.as_ref());
    }

    fn set_payloads(&mut self, payloads: &Payloads) {
        self.set("source.until", payloads.until.as_ref());
        self.set_list("source.decode", &payloads.decode);
        self.set_list("source.filter", &payloads.filter);
    }

    fn set_job(&mut self, job: &JobFlags) {
        self.set_payloads(&job.payloads);
        self.set_list("source.streams", &job.streams.names);
        self.set("source.from", job.from.as_ref());
        self.set("source.consumer", job.consumer.as_ref());
        self.set("subtask.index", job.subtask_index.as_ref());
        self.set("subtask.parallelism", job.parallelism.as_ref());
        self.set("admin.listen", job.admin.as_ref());
        self.set_sink(job.sink.as_ref(), job.table.as_ref());
        self.set_delivery(&job.delivery);
    }

    fn set_delivery(&mut self, delivery: &DeliveryFlags) {
        self.set("sink.format", delivery.format.as_ref());
        self.set("dmux.size", delivery.workers.as_ref());
        self.set("dmux.batch_size", delivery.batch_size.as_ref());
    }

    fn set_sink(&mut self, sink: Option<&String>, table: Option<&String>) {
        self.0.layers.sink_flag = sink.cloned();
        self.set("sink.table", table);
    }
}
