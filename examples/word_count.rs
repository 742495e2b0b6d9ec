//! Trident's word count: the Dmux stage alone, over a fixed list of words.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use shardmux::dmux::{Dmux, DmuxSettings, Failure, FixedBatchSource, Sink};

const TEXT: &str = "an order is paid before an order is packed and an order is packed before it is sent";

#[derive(Clone, Default)]
struct Counts(Arc<Mutex<BTreeMap<String, u32>>>);

impl Sink<String> for Counts {
    async fn consume(&mut self, word: &String) -> Result<(), Failure> {
        *self.0.lock().map_err(Failure::fatal)?.entry(word.clone()).or_default() += 1;
        Ok(())
    }
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let (words, counts) = (FixedBatchSource::new(3, TEXT.split(' ').map(String::from)), Counts::default());
    Dmux::new(DmuxSettings::with_size(4)).connect(words.clone(), counts.clone())?.join().await?;

    let counts = counts.0.lock().expect("no worker panicked");
    println!("{} batches gave {counts:?}", words.acked());
    anyhow::ensure!(counts.values().sum::<u32>() as usize == TEXT.split(' ').count());
    Ok(())
}
