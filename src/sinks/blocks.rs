//! A file's packed bytes, in blocks of one size. No buffer doubles, and what one file frees fits the next.

use std::io::{self, Write};

use bytes::Bytes;

/// Only decoding gives a record above this size. It gets special care, since a few copies of it pass the memory bound.
pub(super) const HUGE_RECORD: usize = 16 << 20;
const BLOCK_BYTES: usize = 64 << 10;

#[derive(Default)]
pub(super) struct Blocks {
    full: Vec<Bytes>,
    last: Vec<u8>,
}

impl Blocks {
    pub fn len(&self) -> usize {
        self.full.len() * BLOCK_BYTES + self.last.len()
    }

    /// Takes out the blocks that are full.
    #[cfg_attr(not(feature = "iceberg"), allow(dead_code, reason = "only Iceberg uploads a file while it grows"))]
    pub fn take_full(&mut self) -> Vec<Bytes> {
        std::mem::take(&mut self.full)
    }

    pub fn into_chunks(mut self) -> Vec<Bytes> {
        self.full.push(self.last.into());
        self.full
    }
}

impl Write for Blocks {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.last.len() == BLOCK_BYTES {
            self.full.push(std::mem::take(&mut self.last).into());
        }
        let taken = bytes.len().min(BLOCK_BYTES - self.last.len());
        // Only a file that is small so far has a small block.
        let capacity = if self.full.is_empty() { (self.last.len() + taken).next_power_of_two() } else { BLOCK_BYTES };
        self.last.reserve_exact(capacity - self.last.len());
        self.last.extend_from_slice(&bytes[..taken]);
        Ok(taken)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
