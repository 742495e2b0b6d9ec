//! Requests to the store run on tasks of their own, so that a coordinator never waits for the store.

use tokio::task::JoinSet;

use crate::util::{Error, Result};

/// Runs at most one call at a time, on a task of its own that borrows the client.
pub(crate) struct SingleFlight<Client, Outcome> {
    /// None while a call has it, and after a task has panicked.
    client: Option<Client>,
    running: JoinSet<(Client, Outcome)>,
}

impl<Client: Send + 'static, Outcome: Send + 'static> SingleFlight<Client, Outcome> {
    pub fn new(client: Client) -> Self {
        Self { client: Some(client), running: JoinSet::new() }
    }

    pub fn start<F: Future<Output = (Client, Outcome)> + Send + 'static>(&mut self, task: impl FnOnce(Client) -> F) {
        if let Some(client) = self.client.take() {
            self.running.spawn(task(client));
        }
    }

    /// Waits for ever if no task runs. It is safe to cancel.
    pub async fn finished(&mut self) -> Result<Outcome> {
        let Some(ended) = self.running.join_next().await else { return std::future::pending().await };
        let (client, outcome) = ended.map_err(|cause| Error::panicked("a request to the state store", cause))?;
        self.client = Some(client);
        Ok(outcome)
    }
}
