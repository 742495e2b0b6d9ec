//! One worker's child. It starts with the worker's first event, and again after it has died or hung.

use std::io;
use std::process::Stdio;
use std::time::Duration;

use bytes::Bytes;
use tokio::process::Command;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep_until, timeout};

use super::reply::{describe_error, function_error};
use super::runtime_api::{Answer, Call, Invocation, RuntimeApi};
use crate::sink::Failure;
use crate::sinks::children::{Child, Program, started_too_late};
use crate::util::{backoff, duration, time};

/// A start may take this long even where `sink.timeout` is shorter.
const SHORTEST_START: Duration = Duration::from_secs(30);

/// How children are started.
pub(super) struct Launch {
    pub program: Program,
    pub region: String,
    /// What `--profile` names.
    pub profile: Option<String>,
    pub timeout: Duration,
}

impl Launch {
    fn function_name() -> String {
        std::env::var("AWS_LAMBDA_FUNCTION_NAME").unwrap_or_else(|_| "shardmux".into())
    }

    /// The child's SDK must find the region and the account that flags have chosen. boto3 reads only the second name.
    fn pass_on_identity(&self, command: &mut Command) {
        command.envs([("AWS_REGION", &self.region), ("AWS_DEFAULT_REGION", &self.region)]);
        if let Some(profile) = &self.profile {
            command.env("AWS_PROFILE", profile);
            for name in ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_DEFAULT_PROFILE"] {
                command.env_remove(name);
            }
        }
    }

    async fn start(&self) -> io::Result<Instance> {
        let api = RuntimeApi::start().await?;
        let name = Self::function_name();
        let defaults = [
            ("AWS_LAMBDA_FUNCTION_NAME", name.clone()),
            ("AWS_LAMBDA_FUNCTION_VERSION", "$LATEST".into()),
            ("AWS_LAMBDA_FUNCTION_MEMORY_SIZE", "1024".into()),
            ("AWS_LAMBDA_LOG_GROUP_NAME", format!("/aws/lambda/{name}")),
            ("AWS_LAMBDA_LOG_STREAM_NAME", format!("shardmux-{}", api.address.port())),
            ("LAMBDA_TASK_ROOT", std::env::current_dir()?.to_string_lossy().into()),
            ("TZ", ":UTC".into()),
            // Node's client ignores a handler that is given as an argument.
            ("_HANDLER", self.program.last_argument().unwrap_or_default().into()),
        ];
        let mut command = self.program.command();
        command.envs(defaults.into_iter().filter(|(name, _)| std::env::var_os(name).is_none()));
        self.pass_on_identity(&mut command);
        // With that variable a client takes several events at once.
        command.env("AWS_LAMBDA_RUNTIME_API", api.address.to_string()).env_remove("AWS_LAMBDA_MAX_CONCURRENCY");
        let mut child = Child::start(command.stdin(Stdio::null()), format!("handler-{}", api.address.port()))?;
        child.log_stdout();
        let function_arn = format!("arn:aws:lambda:{}:000000000000:function:{}", self.region, name.escape_default());
        Ok(Instance { child, api, function_arn, asker: None })
    }
}

pub(super) struct Outgoing<'a> {
    pub body: Bytes,
    /// Asked at the last moment, since a child may take long to start.
    pub may_go: &'a (dyn Fn() -> bool + Sync),
}

struct Instance {
    child: Child,
    api: RuntimeApi,
    function_arn: String,
    /// The child's request for an event, if it came when none could be given.
    asker: Option<oneshot::Sender<Invocation>>,
}

impl Instance {
    /// An error says how the child ended.
    async fn next_call(&mut self) -> Result<Call, String> {
        tokio::select! {
            biased;
            Some(call) = self.api.calls.recv() => Ok(call),
            exit = self.child.exit() => Err(exit),
        }
    }

    /// Waits until the child asks for an event. Until then no record is at fault.
    async fn next_asker(&mut self) -> Result<oneshot::Sender<Invocation>, Failure> {
        if let Some(asker) = self.asker.take() {
            return Ok(asker);
        }
        let ended = |exit| Failure::outage(format_args!("a handler that {exit} before its event"));
        loop {
            match self.next_call().await.map_err(ended)? {
                Call::Next(asker) => return Ok(asker),
                Call::InitError(body) => {
                    return Err(Failure::outage(format_args!(
                        "a handler that cannot start ({})",
                        describe_error(&body)
                    )));
                }
                Call::Answer { .. } => {}
            }
        }
    }

    /// Gives the child an event once it asks. False if the event may not go any more by then.
    async fn hand_over(&mut self, id: &str, event: &Outgoing<'_>, limit: Duration) -> Result<bool, Failure> {
        loop {
            let asker = self.next_asker().await?;
            if !(event.may_go)() {
                self.asker = Some(asker);
                return Ok(false);
            }
            let deadline = time::local_now().saturating_add(time::millis(limit));
            let function_arn = self.function_arn.clone();
            if asker.send(Invocation { id: id.into(), function_arn, deadline, event: event.body.clone() }).is_ok() {
                return Ok(true);
            }
        }
    }

    async fn answer_to(&mut self, wanted: &str) -> Result<Answer, Failure> {
        loop {
            match self.next_call().await.map_err(|exit| Failure::retry(format_args!("a handler that {exit}")))? {
                Call::Answer { id, answer } if id == wanted => return Ok(answer),
                Call::Next(_) => {
                    return Err(Failure::retry("a handler that asked for another event without answering"));
                }
                Call::Answer { .. } | Call::InitError(_) => {}
            }
        }
    }

    /// None if the event was not sent. An error means that the child is of no further use.
    async fn invoke(&mut self, event: &Outgoing<'_>, limit: Duration) -> Result<Option<Answer>, Failure> {
        let id = request_id();
        let start_limit = limit.max(SHORTEST_START);
        let silent =
            |_| Failure::outage(format_args!("a handler that asked for no event in {}", duration::format(start_limit)));
        if !timeout(start_limit, self.hand_over(&id, event, limit)).await.map_err(silent)?? {
            return Ok(None);
        }
        let late = |_| Failure::timeout(format_args!("no answer within sink.timeout ({})", duration::format(limit)));
        timeout(limit, self.answer_to(&id)).await.map_err(late)?.map(Some)
    }
}

/// In the form of a UUID, as Lambda's are.
fn request_id() -> String {
    let digits = format!("{:032x}", fastrand::u128(..));
    [0..8, 8..12, 12..16, 16..20, 20..32].map(|group| &digits[group]).join("-")
}

#[derive(Default)]
pub(super) struct Runtime {
    instance: Option<Instance>,
    /// The children that have ended since the last answer.
    losses: u32,
    next_start: Option<Instant>,
}

impl Runtime {
    /// Gives what the handler returned.
    pub async fn invoke(&mut self, launch: &Launch, event: Outgoing<'_>) -> Result<Bytes, Failure> {
        let mut instance = match self.instance.take() {
            Some(instance) => instance,
            None => {
                sleep_until(self.next_start.unwrap_or_else(Instant::now)).await;
                launch
                    .start()
                    .await
                    .map_err(|cause| Failure::outage(format_args!("a handler that cannot start ({cause})")))?
            }
        };
        let answer = match instance.invoke(&event, launch.timeout).await {
            Ok(answer) => answer,
            Err(failure) => {
                instance.child.end().await;
                self.losses += 1;
                self.next_start = Some(time::after(backoff::usual(self.losses)));
                return Err(failure);
            }
        };
        self.instance = Some(instance);
        self.losses = 0;
        match answer.ok_or_else(started_too_late)? {
            Answer::Returned(body) => Ok(body),
            Answer::Threw(body) => Err(function_error(&body)),
            Answer::Unreadable => Err(Failure::retry("a reply that is over 6 MiB, or broke off")),
        }
    }
}
