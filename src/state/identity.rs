//! The record of the job that a state belongs to. Each change takes the next number, and the highest counts.

use super::format::Stored;
use super::job_identity::{DestinationId, EarlierRecords, JobIdentity, RunIdentity};
use super::store::StateStore;
use crate::util::{COMMAND_TIMEOUT, Result, retry_for};

const FOLDER: &str = "job";

impl Stored for JobIdentity {
    const HIGHEST_FORMAT: u32 = 3;

    fn format(&self) -> u32 {
        3
    }
}

impl StateStore {
    /// It is empty where no run of this release has recorded one.
    pub(crate) async fn job_identity(&self) -> Result<JobIdentity> {
        Ok(self.read_highest(FOLDER).await?.map(|(_, identity)| identity).unwrap_or_default())
    }

    /// Refuses `run` if it is another job. It writes nothing.
    pub(crate) async fn check_job(&self, run: &RunIdentity) -> Result<()> {
        self.job_identity().await?.admit(run, self).map(drop)
    }

    /// As [`check_job`](Self::check_job), and records what is new about `run`.
    pub(crate) async fn record_job(&self, run: &RunIdentity) -> Result<()> {
        self.change_identity(|job| job.admit(run, self)).await
    }

    async fn change_identity(&self, change: impl Fn(&JobIdentity) -> Result<JobIdentity>) -> Result<()> {
        let next = |stored: Option<&JobIdentity>| change(stored.unwrap_or(&JobIdentity::default()));
        self.update_highest(FOLDER, next).await.map(drop)
    }

    /// Makes `destination` the job's, from the positions that are stored once its subtasks have been stopped.
    ///
    /// 1. The record names the new destination. A subtask checks it after its claim, so none of the old sink starts now.
    /// 2. Those that run are fenced, so the positions stand still.
    /// 3. The record notes how far they are, and only then lets the new sink's subtasks in.
    pub(crate) async fn switch_destination(&self, destination: &DestinationId, now: i64) -> Result<()> {
        let switch = || async {
            let switching = |job: &JobIdentity| {
                Ok(JobIdentity { destination: Some(destination.clone()), is_switching: true, ..job.clone() })
            };
            self.change_identity(switching).await?;
            self.stop_subtasks(u64::MAX, now).await?;
            let state = self.load().await?;
            let earlier_records = EarlierRecords::in_state(&state, now).or(EarlierRecords::before_reset(&state));
            self.change_identity(|job| Ok(JobIdentity { is_switching: false, earlier_records, ..job.clone() })).await
        };
        retry_for(COMMAND_TIMEOUT, switch).await
    }
}
