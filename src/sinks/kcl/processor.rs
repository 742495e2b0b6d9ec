//! The task that talks with one shard's child. It listens between requests too, so it sees a child die at any time.

use std::io;
use std::pin::pin;
use std::process::Stdio;
use std::time::Duration;

use tokio::process::{ChildStdin, ChildStdout};
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;
use tracing::Instrument;

use super::dialect::DialectGuess;
use super::messages;
use super::messages::{Action, CheckpointRequest, CheckpointTarget, FromChild, Refusal};
use crate::sink::{CheckpointTracker, CloseReason, ShardHandle, Slice};
use crate::sinks::children::{Child, Lines, Program, log_line};
use crate::util::{duration, time};
use crate::{Error, ErrorKind};

/// How long a child may take to exit once its stdin is closed.
const EXIT_TIMEOUT: Duration = Duration::from_secs(5);
const SILENCE_WARNING: Duration = Duration::from_mins(1);
/// A child's exit, and the end of its stdout, come at nearly the same time and in either order.
const ENDS_APART: Duration = Duration::from_millis(200);
const WAITING_MESSAGES: usize = 16;

pub(super) enum Task {
    /// It is done once the child has answered `initialize`.
    AwaitStart,
    Process(Slice),
    Close(CloseReason),
}

/// `done` is dropped if the task fails.
pub(super) struct Request {
    pub task: Task,
    pub done: oneshot::Sender<()>,
}

/// What the child did wrong, in words that follow "the processor".
type Fault = String;

/// What all processors of the sink have in common.
#[derive(Clone)]
pub(super) struct Options {
    pub timeout: Option<Duration>,
    pub empty_batch_interval: Option<Duration>,
    pub dialect: DialectGuess,
}

pub(super) struct Processor {
    shard: ShardHandle,
    child: Child,
    stdin: ChildStdin,
    messages: mpsc::Receiver<FromChild>,
    checkpoints: CheckpointTracker,
    options: Options,
    /// It has exited, or closed a pipe.
    has_ended: bool,
    /// It has checkpointed all of the shard in `shardEnded`.
    has_finished_shard: bool,
    /// Dropped only after a fault has ended the shard's session, so that nothing is tried again on a dead child.
    done: Option<oneshot::Sender<()>>,
}

impl Processor {
    pub fn start(program: &Program, shard: ShardHandle, options: Options) -> io::Result<Self> {
        let mut child = Child::start(program.command().stdin(Stdio::piped()), shard.to_string())?;
        let (stdin, stdout) = child.process.stdin.take().zip(child.process.stdout.take()).expect("both are pipes");
        let (sender, messages) = mpsc::channel(WAITING_MESSAGES);
        tokio::spawn(sort_output(stdout, sender, child.label.clone()).in_current_span());
        let checkpoints = CheckpointTracker::new(shard.position());
        Ok(Self {
            shard,
            child,
            stdin,
            messages,
            checkpoints,
            options,
            has_ended: false,
            has_finished_shard: false,
            done: None,
        })
    }

    /// `start` is what `initialize` says for a shard without a position.
    pub async fn run(mut self, start: &'static str, mut requests: mpsc::Receiver<Request>) {
        match self.serve(start, &mut requests).await {
            Ok(()) => {
                drop(self.stdin);
                if timeout(EXIT_TIMEOUT, self.child.exit()).await.is_err() {
                    let time_limit = duration::format(EXIT_TIMEOUT);
                    tracing::warn!(
                        "{}: the processor is killed, {time_limit} after its stdin was closed",
                        self.child.label
                    );
                }
                self.child.end().await;
                self.done.map(|done| done.send(()));
            }
            Err(fault) => {
                self.child.end().await;
                self.shard.rewind(&format!("the processor {fault}"));
            }
        }
    }

    async fn serve(&mut self, start: &str, requests: &mut mpsc::Receiver<Request>) -> Result<(), Fault> {
        let initialize = messages::initialize(self.shard.shard().id(), self.shard.position().as_ref(), start);
        self.request(Action::Initialize, Body::Message(initialize)).await?;
        loop {
            let empty_batch_at = self.options.empty_batch_interval.map(|interval| time::later(time::now(), interval));
            let request = tokio::select! {
                biased;
                message = self.next_message() => {
                    if let FromChild::Checkpoint(request) = message? {
                        self.answer(&request, None).await?;
                    }
                    continue;
                }
                request = requests.recv() => request,
                () = time::reached(empty_batch_at) => {
                    if self.shard.may_deliver() {
                        let message = messages::empty_batch(self.shard.read_lag());
                        self.request(Action::ProcessRecords, Body::Message(message)).await?;
                    }
                    continue;
                }
            };
            let Some(Request { task, done }) = request else { return Ok(()) };
            self.done = Some(done);
            match task {
                Task::AwaitStart => {}
                Task::Process(slice) => self.process(slice).await?,
                Task::Close(reason) => return self.close(reason).await,
            }
            self.done.take().map(|done| done.send(()));
        }
    }

    async fn process(&mut self, slice: Slice) -> Result<(), Fault> {
        if slice.records().next().is_none() {
            return Ok(());
        }
        self.checkpoints.note_batch(&slice);
        self.request(Action::ProcessRecords, Body::Records(&slice)).await
    }

    async fn close(&mut self, reason: CloseReason) -> Result<(), Fault> {
        if reason == CloseReason::Ended {
            let answered = self.announce(Action::ShardEnded).await;
            let unfinished = "did not checkpoint in shardEnded, so the shard's children wait";
            return if self.has_finished_shard { Ok(()) } else { answered.and(Err(unfinished.into())) };
        }
        let actions = [Action::ShutdownRequested, Action::LeaseLost];
        for action in &actions[usize::from(reason == CloseReason::Revoked)..] {
            if let Err(fault) = self.announce(*action).await {
                tracing::warn!("{}: the processor {fault} in {}", self.child.label, action.name());
                break;
            }
        }
        Ok(())
    }

    /// Sends one of the messages that close a shard, and learns from the outcome which dialect the client speaks.
    async fn announce(&mut self, action: Action) -> Result<(), Fault> {
        let dialect = self.options.dialect.current();
        let outcome = self.request(action, Body::Message(dialect.message(action))).await;
        if action != Action::ShutdownRequested {
            if outcome.is_ok() {
                self.options.dialect.note_answer(dialect);
            } else if self.has_ended {
                self.options.dialect.note_exit(dialect);
            }
        }
        outcome
    }

    async fn request(&mut self, action: Action, body: Body<'_>) -> Result<(), Fault> {
        let Some(limit) = self.options.timeout else { return self.exchange_without_limit(action, body).await };
        let late = |_| format!("did not finish {} within sink.timeout ({})", action.name(), duration::format(limit));
        timeout(limit, self.exchange(action, body)).await.map_err(late)?
    }

    /// As in KCL, a processor may take for ever. But a stall must not be silent.
    async fn exchange_without_limit(&mut self, action: Action, body: Body<'_>) -> Result<(), Fault> {
        let shard = self.shard.clone();
        let mut exchange = pin!(self.exchange(action, body));
        if let Ok(outcome) = timeout(SILENCE_WARNING, &mut exchange).await {
            return outcome;
        }
        let problem =
            format!("the processor has not finished {} in {}", action.name(), duration::format(SILENCE_WARNING));
        let advice = "see that it flushes its stdout, or set sink.timeout to have it started again";
        let error = Error::new(ErrorKind::Sink, format_args!("{problem}; {advice}"));
        tracing::warn!("{shard}: {error}");
        shard.set_error(Some(&error));
        let outcome = exchange.await;
        shard.set_error(None);
        outcome
    }

    async fn exchange(&mut self, action: Action, body: Body<'_>) -> Result<(), Fault> {
        let sent_name = match &body {
            Body::Message(message) => message["action"].as_str().unwrap_or_default(),
            Body::Records(_) => action.name(),
        };
        let write = async {
            match &body {
                Body::Message(message) => messages::write_message(&mut self.stdin, message).await,
                Body::Records(slice) => messages::write_records(&mut self.stdin, slice, self.shard.read_lag()).await,
            }
        };
        tokio::select! {
            biased;
            written = write => if written.is_err() { return Err(self.how_it_ended("closed its stdin").await) },
            _ = self.child.exit() => return Err(self.how_it_ended("exited").await),
        }
        loop {
            match self.next_message().await? {
                FromChild::Checkpoint(request) => self.answer(&request, Some(action)).await?,
                FromChild::Status { response_for } if response_for == sent_name => return Ok(()),
                FromChild::Status { response_for } => {
                    return Err(format!("answered {sent_name} with a status for {response_for:.40?}"));
                }
            }
        }
    }

    /// It is safe to cancel.
    async fn next_message(&mut self) -> Result<FromChild, Fault> {
        let message = tokio::select! {
            biased;
            message = self.messages.recv() => message,
            _ = self.child.exit() => timeout(ENDS_APART, self.messages.recv()).await.ok().flatten(),
        };
        match message {
            Some(message) => Ok(message),
            None => Err(self.how_it_ended("closed its stdout").await),
        }
    }

    async fn how_it_ended(&mut self, otherwise: &str) -> Fault {
        self.has_ended = true;
        timeout(ENDS_APART, self.child.exit()).await.unwrap_or_else(|_| otherwise.into())
    }

    /// `during` is the request that is open, if one is.
    async fn answer(&mut self, request: &CheckpointRequest, during: Option<Action>) -> Result<(), Fault> {
        let refusal = self.checkpoint(request, during).err();
        let written = messages::write_message(&mut self.stdin, &messages::checkpoint_reply(request, refusal)).await;
        written.map_err(|_| "closed its stdin".into())
    }

    fn checkpoint(&mut self, request: &CheckpointRequest, during: Option<Action>) -> Result<(), Refusal> {
        let is_ending = during == Some(Action::ShardEnded);
        let asked = match CheckpointTarget::parse(request)? {
            _ if matches!(during, Some(Action::Initialize | Action::LeaseLost)) => return Err(Refusal::InvalidState),
            _ if !self.shard.is_owned() => return Err(Refusal::Shutdown),
            CheckpointTarget::ShardEnd if !is_ending => return Err(Refusal::IllegalArgument),
            CheckpointTarget::ShardEnd | CheckpointTarget::AllGiven => None,
            CheckpointTarget::At(position) => Some(position),
        };
        if let Some(token) = self.checkpoints.accept(asked).map_err(|_| Refusal::IllegalArgument)? {
            self.shard.ack_through(&token);
        }
        self.has_finished_shard |= is_ending && self.checkpoints.is_complete();
        Ok(())
    }
}

enum Body<'a> {
    Message(serde_json::Value),
    Records(&'a Slice),
}

/// Passes the protocol's messages on, and logs all else.
async fn sort_output(stdout: ChildStdout, messages: mpsc::Sender<FromChild>, label: String) {
    let mut lines = Lines::new(stdout);
    while let Some(line) = lines.next().await {
        match FromChild::parse(&line) {
            Some(message) => {
                messages.send(message).await.ok();
            }
            None => log_line(&label, &line),
        }
    }
}
