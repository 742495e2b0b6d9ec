//! The two pipes to the program. A thread reads one and a thread writes the other, so neither side can block the other.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufReader, IsTerminal, Write};
use std::os::fd::AsFd;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::incoming::{Answer, Incoming, read_frame};
use super::outgoing::{self, CheckpointResult, VERSION};
use crate::sink::{CheckpointTracker, JobSignals, ShardHandle};
use crate::{Error, ErrorKind, Position, Result};

const HELLO_TIMEOUT: Duration = Duration::from_secs(10);
/// Each call has one frame, so only a program that sends checkpoints and reads no replies gets here.
const MOST_UNSENT_FRAMES: usize = 100_000;

/// Settles the first so many records of a batch.
type OnProgress = Box<dyn Fn(usize) + Send>;

struct OpenCall {
    records: usize,
    /// As of the last progress. It may not go back.
    handled: usize,
    on_progress: Option<OnProgress>,
    answer: oneshot::Sender<Answer>,
}

/// One shard of a program that checkpoints.
pub(super) struct Session {
    pub shard: ShardHandle,
    pub checkpoints: CheckpointTracker,
}

#[derive(Default)]
struct State {
    last_call: u64,
    calls: BTreeMap<u64, OpenCall>,
    sessions: BTreeMap<u64, Session>,
    /// The program has closed its end, or has broken the protocol.
    is_gone: bool,
}

pub(super) struct Connection {
    state: Mutex<State>,
    frames: mpsc::SyncSender<Vec<u8>>,
    signals: JobSignals,
}

/// Once it is dropped, nothing that the program says of the call counts.
struct CallGuard<'a> {
    connection: &'a Connection,
    call: u64,
}

impl Drop for CallGuard<'_> {
    fn drop(&mut self) {
        self.connection.state.lock().calls.remove(&self.call);
    }
}

fn no_program(problem: &str) -> Error {
    let advice = "start it from the Python package or the Java host, or give a KCL properties file its executableName";
    Error::setting("sink.type", format_args!("\"client\" needs a program on stdin and stdout, but {problem}; {advice}"))
}

fn protocol_error(problem: &str) -> Error {
    Error::new(ErrorKind::Sink, format_args!("the program has broken the client protocol: {problem}"))
}

impl Connection {
    /// Waits for the program's hello.
    pub async fn open(signals: JobSignals) -> Result<Arc<Self>> {
        if io::stdin().is_terminal() || io::stdout().is_terminal() {
            return Err(no_program("one of them is a terminal"));
        }
        let output = io::stdout().as_fd().try_clone_to_owned().map_err(|_| no_program("stdout is closed"))?;
        // A whole batch then takes one write. It is only slower where this fails.
        #[cfg(target_os = "linux")]
        rustix::pipe::fcntl_setpipe_size(&output, 1 << 20).ok();
        let (frames, unsent) = mpsc::sync_channel(MOST_UNSENT_FRAMES);
        let connection = Arc::new(Self { state: Mutex::default(), frames, signals });
        let (greeted, greeting) = oneshot::channel();
        let reader = connection.clone();
        std::thread::spawn(move || reader.read_all(greeted));
        timeout(HELLO_TIMEOUT, greeting).await.map_err(|_| no_program("no hello has come"))?.unwrap_or(Ok(()))?;

        let writer = connection.clone();
        std::thread::spawn(move || {
            let mut output = File::from(output);
            if unsent.iter().try_for_each(|frame: Vec<u8>| output.write_all(&frame)).is_err() {
                // Its last acknowledgements may still be in the other pipe, so the reader goes on.
                writer.signals.stop();
            }
        });
        connection.send(outgoing::hello());
        let starting = connection.clone();
        tokio::spawn(async move {
            starting.signals.started().await;
            starting.send(outgoing::ready());
        });
        Ok(connection)
    }

    fn read_all(&self, greeted: oneshot::Sender<Result<()>>) {
        let mut input = BufReader::new(io::stdin().lock());
        let greeting = match read_frame(&mut input) {
            Ok(Some(Incoming::Hello { version: VERSION })) => Ok(()),
            Ok(Some(Incoming::Hello { version })) => {
                let problem =
                    format!("the program speaks version {version} of the client protocol, and this binary {VERSION}");
                Err(Error::setting(
                    "sink.type",
                    format_args!("{problem}; use a client and a binary of the same release"),
                ))
            }
            Ok(None) => Err(no_program("stdin is closed")),
            Ok(Some(_)) | Err(_) => Err(no_program("what has come on stdin is no hello")),
        };
        let is_greeted = greeting.is_ok();
        if greeted.send(greeting).is_err() || !is_greeted {
            return;
        }
        match self.take_frames(&mut input) {
            Ok(()) => self.signals.stop(),
            Err(problem) => self.signals.fail(protocol_error(&problem)),
        }
        let mut state = self.state.lock();
        state.is_gone = true;
        state.calls.clear();
    }

    fn take_frames(&self, input: &mut impl io::Read) -> Result<(), String> {
        while let Some(frame) = read_frame(input)? {
            match frame {
                Incoming::Hello { .. } => return Err("it has sent a second hello".into()),
                Incoming::Stop => self.signals.stop(),
                Incoming::Progress { call, handled } => self.state.lock().note_progress(call, handled as usize)?,
                Incoming::Answer { call, answer } => {
                    let mut state = self.state.lock();
                    // The record that has failed must be one of the batch.
                    let is_past_end = |open: &OpenCall| open.records > 0 && answer.handled as usize >= open.records;
                    if answer.failure.is_some() && state.calls.get(&call).is_some_and(is_past_end) {
                        return Err(format!("call {call} has failed on a record that it does not have"));
                    }
                    state.note_progress(call, answer.handled as usize)?;
                    if let Some(open) = state.calls.remove(&call) {
                        open.answer.send(answer).ok();
                    }
                }
                Incoming::Checkpoint { request, session, position } => {
                    let result = self.state.lock().checkpoint(session, position);
                    self.send(outgoing::checkpoint_result(request, result));
                }
            }
        }
        Ok(())
    }

    pub fn send(&self, frame: Vec<u8>) {
        if let Err(mpsc::TrySendError::Full(_)) = self.frames.try_send(frame) {
            self.signals.fail(protocol_error("it does not read its frames"));
        }
    }

    /// Sends the frame that `encode` makes of the call's id, and waits for the answer. None if the program is gone.
    pub async fn call(
        &self,
        records: usize,
        on_progress: Option<OnProgress>,
        encode: impl FnOnce(u64) -> Vec<u8>,
    ) -> Option<Answer> {
        let (answer, answered) = oneshot::channel();
        let guard = {
            let mut state = self.state.lock();
            if state.is_gone {
                return None;
            }
            state.last_call += 1;
            let call = state.last_call;
            state.calls.insert(call, OpenCall { records, handled: 0, on_progress, answer });
            CallGuard { connection: self, call }
        };
        self.send(encode(guard.call));
        answered.await.ok()
    }

    pub fn add_session(&self, id: u64, session: Session) {
        self.state.lock().sessions.insert(id, session);
    }

    pub fn with_session<R>(&self, id: u64, change: impl FnOnce(&mut Session) -> R) -> Option<R> {
        self.state.lock().sessions.get_mut(&id).map(change)
    }

    /// Its later checkpoints are refused.
    pub fn remove_session(&self, id: u64) -> Option<Session> {
        self.state.lock().sessions.remove(&id)
    }
}

impl State {
    /// A call that we have given up may still be answered, and that is passed over.
    fn note_progress(&mut self, call: u64, handled: usize) -> Result<(), String> {
        if call == 0 || call > self.last_call {
            return Err(format!("it has answered call {call}, which was never made"));
        }
        let Some(open) = self.calls.get_mut(&call) else { return Ok(()) };
        if !(open.handled..=open.records).contains(&handled) {
            let (before, records) = (open.handled, open.records);
            return Err(format!(
                "it has handled {handled} records of call {call}, which must be from {before} to {records}"
            ));
        }
        if handled > std::mem::replace(&mut open.handled, handled)
            && let Some(settle) = &open.on_progress
        {
            settle(handled);
        }
        Ok(())
    }

    fn checkpoint(&mut self, session: u64, position: Position) -> CheckpointResult {
        let Some(session) = self.sessions.get_mut(&session).filter(|session| session.shard.is_owned()) else {
            return CheckpointResult::SessionClosed;
        };
        match session.checkpoints.accept(Some(position)) {
            Ok(Some(token)) => session.shard.ack_through(&token),
            Ok(None) => {}
            Err(_) => return CheckpointResult::OutOfRange,
        }
        CheckpointResult::Taken
    }
}
