//! Drives a [`ShardSink`]. Each open shard has a task, which takes the shard's messages in order and calls the sink.
//!
//! 1. A call waits at the [`DeliveryGate`], and is made again until it succeeds.
//! 2. A stop lets the call in flight finish, and starts no other. What is left in the inbox is read again next time.
//! 3. The sink is then flushed and closed. One deadline covers steps 2 and 3.

use std::ops::ControlFlow;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use backon::Retryable;
use tokio::time::{sleep, timeout};

use super::diversion::Diversion;
use super::gate::DeliveryGate;
use super::shard::{CloseReason, ShardSink, ShardSinkOptions};
use super::slice::Slice;
use crate::dmux::{Failure, FailureKind};
use crate::fetcher::{
    Queued, REVOCATION_GRACE, ShardConsumer, ShardHandle, ShardInbox, ShardMessage, SinkWait, StopCause, StopSignal,
};
use crate::util::{Error, ErrorKind, Result, WarningLimit, backoff, duration};

pub(super) struct ShardDriver<K> {
    pub sink: Arc<K>,
    pub options: ShardSinkOptions,
    pub gate: Arc<DeliveryGate>,
    /// None for a sink that takes no replay, and so cannot run beside parked keys.
    pub diversion: Option<Diversion>,
    pub drain_timeout: Duration,
}

enum Call {
    Open,
    /// The first slice of a page holds the shard's reads back until its turn has come.
    Write(Slice, Option<Queued>),
    Flush,
    End,
}

/// One session of a shard on its way to the sink.
struct ShardDelivery<'a, K: ShardSink> {
    driver: &'a ShardDriver<K>,
    shard: &'a ShardHandle,
    stop: &'a StopSignal,
    /// None before the sink has opened the shard, and after its end.
    state: Option<K::Shard>,
    /// The offset after the last record that the sink has accepted.
    written_until: u64,
}

impl<K: ShardSink> ShardDriver<K> {
    /// Ends once the fetcher is closed and the sink has every event.
    pub async fn forward_events(&self) -> Result<()> {
        let warnings = WarningLimit::default();
        while let Some(event) = self.gate.control.next_event().await {
            (|| self.sink.event(&event))
                .retry(backoff::waits())
                .when(|failure| failure.kind != FailureKind::Fatal)
                .adjust(|failure, wait| wait.max(Some(failure.wait)))
                .notify(|failure, _| {
                    warnings.warn(format_args!("the sink did not take an event: {failure}; trying again"))
                })
                .await
                .map_err(sink_error)?;
        }
        Ok(())
    }

    /// When calls are given up after a stop. A handover waits for them, or the next member would run beside one.
    async fn deadline(&self, stop: &StopSignal) {
        let limit = match stop.received().await {
            StopCause::Revocation => REVOCATION_GRACE,
            StopCause::Handover if !self.options.ends_calls_on_drop => Duration::MAX,
            StopCause::Handover | StopCause::Stop => self.drain_timeout,
        };
        timeout(limit, self.gate.control.stop_deadline_passed()).await.ok();
    }

    /// Takes out of `slice` what a failure says is done, and parks a rejected record. True if it has parked one.
    async fn narrow(&self, slice: &mut Slice, failure: &Failure, attempts: u32) -> Result<bool> {
        let indexes: Vec<_> = slice.records().map(|record| record.index).collect();
        let suspects = match &failure.suspects {
            Some(named) if named.end <= indexes.len() => named.clone(),
            _ => 0..indexes.len(),
        };
        slice.skip(indexes[..suspects.start].iter().copied());
        match &self.diversion {
            Some(diversion) if failure.kind == FailureKind::Reject && suspects.len() == 1 => {
                diversion.park(slice, indexes[suspects.start], failure, attempts).await
            }
            _ => Ok(false),
        }
    }

    fn report_unfinished(&self, shard: &ShardHandle) -> Result<()> {
        let waited = duration::format(self.drain_timeout);
        let problem = format!("drain_timeout ({waited}) passed before the sink had finished {shard}");
        if has_unsettled(shard) {
            return Err(Error::new(
                ErrorKind::DrainTimeout,
                format_args!("{problem}; its unsettled records are sent again"),
            ));
        }
        tracing::warn!("{problem}; all its records are settled");
        Ok(())
    }
}

#[async_trait]
impl<K: ShardSink> ShardConsumer for ShardDriver<K> {
    async fn consume(self: Arc<Self>, inbox: ShardInbox) -> Result<()> {
        let ShardInbox { shard, mut messages, stop, .. } = inbox;
        shard.update(|state| state.can_flush = self.options.can_flush);
        let mut delivery = ShardDelivery { driver: &self, shard: &shard, stop: &stop, state: None, written_until: 0 };
        let mut deadline = pin!(self.deadline(&stop));

        let deliver = async {
            while let Some(Some(message)) = stop.interrupt(messages.recv()).await {
                if delivery.handle(message).await.is_break() {
                    break;
                }
            }
        };
        let is_in_time = tokio::select! {
            biased;
            () = deliver => true,
            () = &mut deadline => false,
        };
        if is_in_time && delivery.state.is_none() {
            return Ok(());
        }
        if stop.received().await == StopCause::Revocation {
            timeout(REVOCATION_GRACE, delivery.close(CloseReason::Revoked)).await.ok();
            return Ok(());
        }
        if is_in_time {
            tokio::select! {
                biased;
                closed = delivery.flush_and_close() => return closed.map_err(sink_error),
                () = deadline => {}
            }
        }
        drop(delivery);
        self.report_unfinished(&shard)
    }

    async fn sync(&self) -> Result<()> {
        self.sink.sync().await
    }
}

impl<K: ShardSink> ShardDelivery<'_, K> {
    /// Breaks once the session needs no more calls but a close.
    async fn handle(&mut self, message: ShardMessage) -> ControlFlow<()> {
        match message {
            ShardMessage::Open => self.complete(Call::Open).await,
            ShardMessage::Page { page, queued } => {
                let mut queued = Some(queued);
                for slice in Slice::cut(&page, self.driver.options.slice_bytes, self.driver.gate.largest_call) {
                    self.complete(Call::Write(slice, queued.take())).await?;
                }
                ControlFlow::Continue(())
            }
            ShardMessage::Flush if self.needs_flush() && self.is_awaited() => self.complete(Call::Flush).await,
            // Accepting frees memory, so only the writes that are on their way can help a full pool.
            ShardMessage::Flush | ShardMessage::MemoryFull => ControlFlow::Continue(()),
            ShardMessage::End => {
                if self.needs_flush() {
                    self.complete(Call::Flush).await?;
                }
                self.complete(Call::End).await?;
                ControlFlow::Break(())
            }
        }
    }

    /// Reading may have gone on while a request to flush lay in the inbox.
    fn is_awaited(&self) -> bool {
        self.shard.read(|state| state.wait_for_sink()).flatten() == Some(SinkWait::Acknowledgement)
    }

    fn needs_flush(&self) -> bool {
        let is_behind = self.shard.read(|state| state.ledger.checkpoint().next_offset < self.written_until);
        self.driver.options.can_flush && is_behind == Some(true)
    }

    /// Makes `call` until it succeeds. Breaks if the session is stopped or rewound first, or the failure is fatal.
    async fn complete(&mut self, mut call: Call) -> ControlFlow<()> {
        let gate = &self.driver.gate;
        let mut failures = 0;
        loop {
            let records = if let Call::Write(slice, _) = &call { slice.records().count() } else { 0 };
            let Some(worker) = self.stop.interrupt(gate.enter(records)).await else { return ControlFlow::Break(()) };
            if self.shard.session.is_cancelled() {
                return ControlFlow::Break(());
            }
            let outcome = self.attempt(&mut call).await;
            drop(worker);
            let Err(failure) = outcome else { return ControlFlow::Continue(()) };
            if failure.kind == FailureKind::Fatal {
                self.shard.stop_job(sink_error(failure));
                return ControlFlow::Break(());
            }
            if self.shard.session.is_cancelled() {
                return ControlFlow::Break(());
            }
            failures = if failure.is_postponement { 0 } else { failures + 1 };
            if let Call::Write(slice, _) = &mut call {
                match self.driver.narrow(slice, &failure, failures).await {
                    Ok(true) => {
                        failures = 0;
                        continue;
                    }
                    Ok(false) => {}
                    Err(error) => {
                        self.shard.stop_job(error);
                        return ControlFlow::Break(());
                    }
                }
            }
            if failure.is_postponement {
                self.shard.clear_failure();
                tokio::task::yield_now().await;
                continue;
            }
            self.shard.note_failure(gate.note_retry(&failure, self.shard));
            if self.stop.interrupt(sleep(backoff::usual(failures).max(failure.wait))).await.is_none() {
                return ControlFlow::Break(());
            }
        }
    }

    async fn attempt(&mut self, call: &mut Call) -> Result<(), Failure> {
        let sink = &self.driver.sink;
        match (call, &mut self.state) {
            (Call::Write(slice, queued), Some(state)) => {
                *queued = None;
                if let Some(diversion) = &self.driver.diversion {
                    diversion.park_followers(slice).await.map_err(Failure::fatal)?;
                }
                sink.write(state, slice).await?;
                self.written_until = slice.next_offset();
                self.shard.accept_until(self.written_until);
                return Ok(());
            }
            (Call::Open, _) => self.state = Some(sink.open(self.shard.clone()).await?),
            (Call::Flush, _) => self.flush().await?,
            (Call::End, _) => {
                self.close(CloseReason::Ended).await?;
                self.shard.update(|state| state.is_open_in_sink = false);
            }
            (Call::Write(..), None) => return Err(Failure::fatal("a write to a shard that is not open")),
        }
        self.shard.clear_failure();
        Ok(())
    }

    /// A sink that forgets to acknowledge must be a stall with a name, and not a position that merely stands still.
    async fn flush(&mut self) -> Result<(), Failure> {
        let Some(state) = &mut self.state else { return Ok(()) };
        self.driver.sink.flush(state).await?;
        if self.needs_flush() {
            return Err(Failure::retry("a flush that has not acknowledged all that was written"));
        }
        Ok(())
    }

    async fn close(&mut self, reason: CloseReason) -> Result<(), Failure> {
        if let Some(state) = &mut self.state {
            self.driver.sink.close(state, reason).await?;
        }
        self.state = None;
        Ok(())
    }

    /// The caller sets the time limit.
    async fn flush_and_close(&mut self) -> Result<(), Failure> {
        let mut failures = 0;
        while self.needs_flush()
            && let Some(state) = &mut self.state
        {
            match self.driver.sink.flush(state).await {
                Ok(()) => break,
                Err(failure) if failure.kind == FailureKind::Fatal => return Err(failure),
                Err(failure) => self.shard.note_failure(self.driver.gate.note_retry(&failure, self.shard)),
            }
            failures += 1;
            sleep(backoff::usual(failures)).await;
        }
        self.close(CloseReason::Stopped).await
    }
}

fn has_unsettled(shard: &ShardHandle) -> bool {
    shard.read(|state| !state.ledger.is_empty()) == Some(true)
}

fn sink_error(failure: Failure) -> Error {
    Error::new(ErrorKind::Sink, failure)
}
