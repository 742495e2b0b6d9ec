//! A transactional sink of your own: sums that stay exact through a kill.
//!
//! The sums and the shards' positions are one file, which a rename replaces as a whole. The example starts itself as
//! a child, kills that child halfway, and lets a second run finish.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use shardmux::emulator::Emulator;
use shardmux::sink::{AnySink, Commit, Failure, Transaction, TransactionalSink};
use shardmux::{Job, anyhow};

const PAYMENTS: i64 = 2000;

#[derive(Default, Serialize, Deserialize)]
struct Books {
    cents: BTreeMap<String, i64>,
    positions: BTreeMap<String, String>,
}

/// One process uses the file at a time. With several, the comparison and the write would need a lock around them.
struct BooksFile(PathBuf);

impl BooksFile {
    fn read(&self) -> anyhow::Result<Books> {
        match std::fs::read(&self.0) {
            Ok(bytes) => Ok(serde_json::from_slice(&bytes)?),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Books::default()),
            Err(error) => Err(error.into()),
        }
    }

    fn write(&self, books: &Books) -> anyhow::Result<()> {
        let draft = self.0.with_extension("new");
        let file = std::fs::File::create(&draft)?;
        serde_json::to_writer(&file, books)?;
        file.sync_all()?;
        Ok(std::fs::rename(draft, &self.0)?)
    }
}

impl TransactionalSink for BooksFile {
    async fn positions(&self) -> Result<BTreeMap<String, String>, Failure> {
        Ok(self.read().map_err(Failure::outage)?.positions)
    }

    async fn commit(&self, transaction: &Transaction) -> Result<Commit, Failure> {
        let mut books = self.read().map_err(Failure::outage)?;
        for step in transaction.moves() {
            if books.positions.insert(step.key.clone(), step.to.clone()) != step.from {
                return Ok(Commit::Conflict);
            }
        }
        for payment in transaction.records() {
            let cents: i64 = serde_json::from_slice(payment.data()).map_err(Failure::reject)?;
            *books.cents.entry(payment.key().unwrap_or_default().into()).or_default() += cents;
        }
        self.write(&books).map_err(Failure::outage)?;
        Ok(Commit::Done)
    }
}

/// The rate limit makes the run long enough to be killed.
async fn book_payments(endpoint: &str, folder: &Path) -> anyhow::Result<()> {
    let job = Job::builder()
        .aws(&Emulator::sdk_config_for(endpoint))
        .stream("payments")
        .state(&folder.join("state").to_string_lossy())
        .sink(AnySink::transactional(BooksFile(folder.join("books.json"))))
        .set("dmux.rate_limit", 500)
        .until_caught_up(true);
    job.start().await?.join().await?;
    Ok(())
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    if let [_, endpoint, folder] = &std::env::args().collect::<Vec<_>>()[..] {
        return book_payments(endpoint, folder.as_ref()).await;
    }
    let kinesis = Emulator::start().await?;
    kinesis.create_stream("payments", 2);
    for cents in 1..=PAYMENTS {
        kinesis.put("payments", &format!("account {}", cents % 7), cents.to_string().as_bytes());
    }
    let folder = tempfile::tempdir()?;
    let file = BooksFile(folder.path().join("books.json"));
    let total = || anyhow::Ok(file.read()?.cents.values().sum::<i64>());

    let mut child =
        std::process::Command::new(std::env::current_exe()?).arg(kinesis.url()).arg(folder.path()).spawn()?;
    while total()? == 0 && child.try_wait()?.is_none() {
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    child.kill()?;
    child.wait()?;
    println!("killed at {} cents", total()?);

    book_payments(kinesis.url(), folder.path()).await?;
    println!("finished at {} cents", total()?);
    anyhow::ensure!(total()? == PAYMENTS * (PAYMENTS + 1) / 2, "the sum must be exact");
    Ok(())
}
