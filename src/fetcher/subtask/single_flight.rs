//! Requests to the store run on tasks of their own, so that a coordinator never waits for the store.

use tokio::task::JoinSet;

use crate::util::{Error, Result};

/// Lends a tool to one task at a time.
pub(crate) struct Lane<Tool, Outcome> {
    /// None while it is lent, and after a task has panicked.
    tool: Option<Tool>,
    running: JoinSet<(Tool, Outcome)>,
}

impl<Tool: Send + 'static, Outcome: Send + 'static> Lane<Tool, Outcome> {
    pub fn new(tool: Tool) -> Self {
        Self { tool: Some(tool), running: JoinSet::new() }
    }

    pub fn start<F: Future<Output = (Tool, Outcome)> + Send + 'static>(&mut self, task: impl FnOnce(Tool) -> F) {
        if let Some(tool) = self.tool.take() {
            self.running.spawn(task(tool));
        }
    }

    /// Waits for ever if no task runs. It is safe to cancel.
    pub async fn finished(&mut self) -> Result<Outcome> {
        let Some(ended) = self.running.join_next().await else { return std::future::pending().await };
        let (tool, outcome) = ended.map_err(|cause| Error::panicked("a request to the state store", cause))?;
        self.tool = Some(tool);
        Ok(outcome)
    }
}
