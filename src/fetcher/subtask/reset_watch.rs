//! Finds a reset whose command died before it had fenced this subtask.
//!
//! A reset fences the running subtasks, stores its generation, and fences again. Only a subtask that claims its index in
//! between depends on the second fence. So a subtask looks for a newer generation while it is young, ever more seldom,
//! and a steady one makes no request for it.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use super::handle::{Message, SubtaskHandle};
use crate::state::StateStore;

const FIRST_LOOK: Duration = Duration::from_secs(5);
/// The last of them comes over ten minutes after the claim, when no write of that reset can be on its way any more.
const LOOKS: u32 = 7;

pub(crate) async fn watch_for_reset(store: StateStore, subtask: Arc<SubtaskHandle>) {
    for look in 0..LOOKS {
        let generation = loop {
            sleep(FIRST_LOOK * (1 << look)).await;
            // The snapshots report a store that fails.
            if let Ok(generation) = store.generation().await {
                break generation;
            }
        };
        if generation > subtask.generation {
            return subtask.send(Message::Reset);
        }
    }
}
