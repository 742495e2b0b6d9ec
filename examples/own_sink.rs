//! The fetcher in a program of your own: typed payments, 16 workers, and a sideline for what cannot be booked.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};

use serde::Deserialize;
use shardmux::dmux::{Dmux, DmuxSettings, Failure, SidelineSettings, Sink};
use shardmux::emulator::Emulator;
use shardmux::{Fetcher, RawRecord, Record, Selection, SourceSettings, StateStore, StoreSideline};

#[derive(Deserialize)]
struct Payment {
    cents: i64,
}

#[derive(Clone, Default)]
struct Books(Arc<AtomicI64>);

impl Sink<Record<Payment>> for Books {
    async fn consume(&mut self, payment: &Record<Payment>) -> Result<(), Failure> {
        if payment.value().cents < 0 {
            return Err(Failure::reject("a negative amount"));
        }
        self.0.fetch_add(payment.value().cents, Ordering::Relaxed);
        Ok(())
    }
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let kinesis = Emulator::start().await?;
    kinesis.create_stream("payments", 2);
    for (account, cents) in [("ann", 500), ("bo", -1), ("ann", 250), ("bo", 100)] {
        kinesis.put("payments", account, format!(r#"{{"cents": {cents}}}"#).as_bytes());
    }

    // On AWS, leave `.aws(..)` out, and open a folder or an S3 prefix.
    let (store, books) = (StateStore::memory(), Books::default());
    let fetcher =
        Fetcher::typed(store.clone(), |record: RawRecord<'_>| Ok(Some(serde_json::from_slice(record.data())?)))
            .aws(&kinesis.sdk_config())
            .source(SourceSettings::for_stream("payments"))
            .until_caught_up(true)
            .start()
            .await?;
    let sideline = StoreSideline::new(store, &SidelineSettings::default());
    Dmux::new(DmuxSettings::with_size(16))
        .connect_with_sideline(fetcher, books.clone(), sideline.clone())?
        .join()
        .await?;

    let booked = books.0.load(Ordering::Relaxed);
    println!("booked {booked} cents");
    sideline
        .list(&Selection::all(), |parked| println!("parked for {:?}: {}", parked.record.key(), parked.error))
        .await?;
    anyhow::ensure!(booked == 750, "bo's second payment must wait behind the first");
    Ok(())
}
