//! The load, and a stream that is split and merged under it.

use std::time::Duration;

use shardmux::emulator::Emulator;

pub const KEYS: u64 = 500;
pub const TICK: Duration = Duration::from_millis(100);
pub const RECORDS_PER_TICK: u64 = 50;
pub const TICKS_PER_DISTURBANCE: u64 = 20;
const SHARDS: usize = 4;

pub struct Shards {
    /// In the order of their ranges.
    open: Vec<usize>,
    pub closed: Vec<usize>,
    next: usize,
    pub reshards: u32,
}

impl Shards {
    pub fn create(kinesis: &Emulator) -> Self {
        kinesis.create_stream("orders", SHARDS);
        Self { open: (0..SHARDS).collect(), closed: Vec::new(), next: SHARDS, reshards: 0 }
    }

    pub fn reshard(&mut self, kinesis: &Emulator) {
        let place = fastrand::usize(..self.open.len() - 1);
        if self.open.len() > SHARDS {
            kinesis.merge("orders", self.open[place], self.open[place + 1]);
            self.closed.extend(self.open.splice(place..place + 2, [self.next]));
            self.next += 1;
        } else {
            kinesis.split("orders", self.open[place]);
            self.closed.extend(self.open.splice(place..=place, [self.next, self.next + 1]));
            self.next += 2;
        }
        self.reshards += 1;
    }
}
