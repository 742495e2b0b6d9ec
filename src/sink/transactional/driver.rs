//! Ties the committer to the fetcher. Each shard's task only passes its messages on.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;

use super::api::TransactionalSink;
use super::committer::{Committer, Input};
use super::destination::Destination;
use crate::fetcher::{Phase, ShardConsumer, ShardInbox, ShardMessage, StopCause};
use crate::sink::driver::{Connection, Delivery, Driver};
use crate::sink::gate::DeliveryGate;
use crate::sink::supervisor::supervise;
use crate::util::Result;

pub(in crate::sink) struct Transactional<K>(pub Arc<K>);

impl<K: TransactionalSink> Driver for Transactional<K> {
    fn connect(&self, Connection { fetcher, launcher, dmux, drain_timeout, .. }: Connection<'_>) -> Result<Delivery> {
        let control = fetcher.handle.control.clone();
        let gate = Arc::new(DeliveryGate::new(dmux, control.clone()));
        let destination = Arc::new(Destination::new(
            self.0.clone(),
            launcher.store.clone(),
            fetcher.handle(),
            &launcher.services.settings.source.filter,
        ));
        let (sender, inputs) = mpsc::unbounded_channel();
        launcher.consumer = Some(Arc::new(Forwarder { committer: sender, drain_timeout }));
        launcher.destination = Some(destination.clone());

        let committer = Committer::new(destination, gate.clone(), self.0.options(), dmux.sideline.is_some());
        let background = async move {
            tokio::select! {
                biased;
                () = control.reached(Phase::Closed) => Ok(()),
                outcome = committer.run(inputs) => outcome,
            }
        };
        Ok(Delivery::without_finish(supervise(fetcher, gate, drain_timeout, background)))
    }
}

struct Forwarder {
    committer: mpsc::UnboundedSender<Input>,
    drain_timeout: Duration,
}

#[async_trait]
impl ShardConsumer for Forwarder {
    async fn consume(self: Arc<Self>, inbox: ShardInbox) -> Result<()> {
        let ShardInbox { shard, mut messages, stop, restores } = inbox;
        let id = shard.session_id();
        let send = |input| self.committer.send(input).ok();
        let (closed, is_closed) = oneshot::channel();
        shard.update(|state| state.can_flush = true);
        send(Input::Open { shard: shard.clone(), restores, closed });
        while let Some(Some(message)) = stop.interrupt(messages.recv()).await {
            match message {
                ShardMessage::Open => None,
                // Records wait in their pages for the committer, so only the byte budget holds reading back.
                ShardMessage::Page { page, .. } => send(Input::Page(id, page)),
                ShardMessage::Flush | ShardMessage::MemoryFull => send(Input::Hurry(id)),
                ShardMessage::End => send(Input::End(id)),
            };
        }
        // A commit that lands later is harmless, so nothing is an error here.
        if stop.received().await != StopCause::Revocation {
            send(Input::Stop(id));
            tokio::select! {
                biased;
                _ = is_closed => {}
                _ = timeout(self.drain_timeout, shard.control.stop_deadline_passed()) => {
                    tracing::warn!("drain_timeout has passed during a commit; the next start finds out whether it landed");
                }
            }
        }
        Ok(())
    }
}
