//! What the self-test has found, in a form that can be posted in public.

use std::time::Instant;

use crate::cli::terminal::say;
use crate::util::text::printable;

const ACCOUNT_DIGITS: usize = 12;

pub(super) struct Report {
    lines: Vec<String>,
    bucket: String,
}

impl Report {
    pub fn new(region: &str, has_own_endpoint: bool, state: &str) -> Self {
        let target = if has_own_endpoint { "an endpoint that was given, which may not be AWS" } else { "AWS" };
        let version = env!("CARGO_PKG_VERSION");
        Self {
            lines: vec![format!("shardmux {version} on {}, in {region}, against {target}", std::env::consts::ARCH)],
            bucket: state.trim_start_matches("s3://").split('/').next().unwrap_or_default().into(),
        }
    }

    pub async fn step<R>(&mut self, name: &str, work: impl Future<Output = anyhow::Result<R>>) -> anyhow::Result<R> {
        let began = Instant::now();
        let outcome = work.await;
        let seconds = began.elapsed().as_secs_f64();
        self.note(match &outcome {
            Ok(_) => format!("ok      {name} ({seconds:.1} s)"),
            Err(error) => format!("FAILED  {name} ({seconds:.1} s): {}", self.without_names(&format!("{error:#}"))),
        });
        outcome
    }

    pub fn note(&mut self, line: String) {
        say(&line).ok();
        self.lines.push(line);
    }

    /// AWS's messages name the caller and the resource, and a refused signature quotes the whole request.
    fn without_names(&self, message: &str) -> String {
        let is_private = |word: &str| {
            let has_account = word.split(|other: char| !other.is_ascii_digit()).any(|run| run.len() == ACCOUNT_DIGITS);
            let marks = ["arn:", "://", "AKIA", "ASIA", &self.bucket];
            (has_account && !word.contains("shardId-")) || marks.iter().any(|mark| word.contains(mark))
        };
        let first_line = printable(message.lines().next().unwrap_or_default());
        Vec::from_iter(first_line.split(' ').map(|word| if is_private(word) { "…" } else { word })).join(" ")
    }

    pub fn into_text(self, has_passed: bool) -> String {
        format!("{}\n{}\n", self.lines.join("\n"), if has_passed { "PASSED" } else { "FAILED" })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_loses_its_account_its_bucket_and_a_quoted_request() {
        let report = Report::new("eu-west-1", false, "s3://acme-lake/tmp");
        let message = "arn:aws:iam::1:user/ann in 123456789012, acme-lake/tmp: denied\nx-amz-security-token:hush";
        assert_eq!(report.without_names(message), "… in … … denied");
    }
}
