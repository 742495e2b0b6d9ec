//! A client of the protocol in docs/client-protocol.md, with no code of the sink.

use std::io::{Read, Write};
use std::process::{ChildStdin, Command, Stdio};
use std::sync::mpsc;

use bytes::{Buf, Bytes};

use super::orders::{Pair, number};
use super::process::Process;

pub struct Client {
    pub process: Process,
    stdin: Option<ChildStdin>,
    frames: mpsc::Receiver<Bytes>,
}

pub struct Batch {
    pub call: u64,
    pub pairs: Vec<Pair>,
}

pub fn frame(kind: u8, fields: &[&[u8]]) -> Vec<u8> {
    let body = fields.concat();
    [&(body.len() as u32 + 1).to_le_bytes()[..], &[kind], &body].concat()
}

/// `P` or `D`.
pub fn handled(kind: u8, call: u64, records: usize) -> Vec<u8> {
    frame(kind, &[&call.to_le_bytes(), &(records as u32).to_le_bytes()])
}

pub fn failed(call: u64, records: usize) -> Vec<u8> {
    frame(b'F', &[&call.to_le_bytes(), &(records as u32).to_le_bytes(), &[0], &2u32.to_le_bytes(), b"no"])
}

fn strings(frame: &mut Bytes, count: usize) -> Vec<Bytes> {
    let ends: Vec<_> = (0..count).map(|_| frame.get_u32_le() as usize).collect();
    let starts = [0].into_iter().chain(ends.clone());
    starts.zip(ends).map(|(start, end)| frame.split_to(end - start)).collect()
}

fn read_batch(mut frame: Bytes) -> Batch {
    let call = frame.get_u64_le();
    frame.advance(8 + 8 + 1);
    let count = frame.get_u32_le() as usize;
    strings(&mut frame, 1);
    strings(&mut frame, 1);
    frame.advance(count * (8 + 8 + 4 + 1));
    let [_sequences, keys, data] = [(); 3].map(|()| strings(&mut frame, count));
    assert!(frame.is_empty());
    let pair = |(key, data): (&Bytes, &Bytes)| (str::from_utf8(key).unwrap().into(), number(data));
    Batch { call, pairs: keys.iter().zip(&data).map(pair).collect() }
}

impl Client {
    pub fn start(mut command: Command, version: u32) -> Self {
        let (mut output, stdout) = std::io::pipe().unwrap();
        let mut process = Process::start(command.stdin(Stdio::piped()).stdout(stdout));
        let (sender, frames) = mpsc::channel();
        std::thread::spawn(move || {
            let mut length = [0; 4];
            while output.read_exact(&mut length).is_ok() {
                let mut frame = vec![0; u32::from_le_bytes(length) as usize];
                if output.read_exact(&mut frame).is_ok() {
                    sender.send(frame.into()).ok();
                }
            }
        });
        let mut client = Self { stdin: process.child.stdin.take(), process, frames };
        client.send(&frame(b'H', &[&version.to_le_bytes()]));
        client
    }

    pub fn send(&mut self, bytes: &[u8]) {
        self.stdin.as_mut().unwrap().write_all(bytes).ok();
    }

    pub fn try_batch(&self) -> Option<Batch> {
        self.frames.try_iter().find(|frame| frame[0] == b'B').map(|frame| read_batch(frame.slice(1..)))
    }

    pub async fn batch(&self) -> Batch {
        let mut batch = None;
        super::until("a batch", || {
            batch = self.try_batch();
            batch.is_some()
        })
        .await;
        batch.unwrap()
    }

    /// As when the program is killed.
    pub async fn disconnect(mut self) -> Process {
        self.stdin = None;
        self.process.exits(0).await
    }
}
