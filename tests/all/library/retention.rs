//! Loss is judged by the retention as it is now.

use std::time::Duration;

use shardmux::ErrorKind;
use shardmux::dmux::Failure;
use tokio::time::sleep;

use super::Job;

/// Reads fail for 30 minutes, and in their first the retention changes. Gives the error that ends the run, if any.
async fn outage(before: Duration, after: Duration) -> Option<ErrorKind> {
    let job = Job::new(1);
    job.stream.contents.lock().retention = before;
    job.stream.write(1, 1);
    let stage = job.run(0, 1).await;
    job.sink.until_taken(1).await;
    job.stream.contents.lock().is_unreadable = true;
    sleep(Duration::from_mins(1)).await;
    job.stream.contents.lock().retention = after;
    stage.join_timeout(Duration::from_mins(29)).await.map(|outcome| outcome.unwrap_err().kind())
}

#[tokio::test(start_paused = true)]
async fn a_retention_that_is_lowered_under_a_running_job_hides_no_loss() {
    assert_eq!(outage(Duration::from_hours(1), Duration::from_mins(10)).await, Some(ErrorKind::DataLoss));
}

#[tokio::test(start_paused = true)]
async fn a_retention_that_is_raised_in_time_raises_no_alarm() {
    assert_eq!(outage(Duration::from_mins(10), Duration::from_hours(1)).await, None);
}

#[tokio::test(start_paused = true)]
async fn a_child_that_waits_for_its_parent_for_longer_than_the_retention_is_a_loss() {
    for (wait, expected) in [(5, None), (30, Some(ErrorKind::DataLoss))] {
        let job = Job::new(1);
        job.stream.contents.lock().retention = Duration::from_mins(10);
        job.sink.answer(|_| (Duration::ZERO, Err(Failure::retry("stuck"))));
        job.stream.write(1, 1);
        let stage = job.run(0, 1).await;
        job.stream.split(0);
        job.stream.write(10, 5);
        sleep(Duration::from_mins(wait)).await;
        job.sink.answer(|_| (Duration::ZERO, Ok(())));
        let outcome = stage.join_timeout(Duration::from_mins(1)).await;
        assert_eq!(outcome.map(|outcome| outcome.unwrap_err().kind()), expected);
    }
}
