//! Requests and replies over TCP, each after its length. Those that wait together form a batch.

use std::io::{self, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::thread;
use std::time::Duration;

const MAX_MESSAGE_BYTES: u32 = 2 << 20;
/// Further connections are closed at once. Each has one request at a time.
const MAX_CONNECTIONS: usize = 256;
const PATIENCE: Duration = Duration::from_secs(10);

/// Answers a batch. `None` closes that request's connection.
pub(crate) trait Service:
    FnMut(Vec<Vec<u8>>) -> anyhow::Result<Vec<Option<Vec<u8>>>>
{
}
impl<F: FnMut(Vec<Vec<u8>>) -> anyhow::Result<Vec<Option<Vec<u8>>>>> Service for F {}

type Call = (Vec<u8>, SyncSender<Option<Vec<u8>>>);

pub(crate) struct Connection(BufReader<TcpStream>);

impl Connection {
    pub(crate) fn new(stream: TcpStream) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(PATIENCE))?;
        stream.set_write_timeout(Some(PATIENCE))?;
        Ok(Self(BufReader::new(stream)))
    }

    pub(crate) fn call(&mut self, request: &[u8]) -> io::Result<Vec<u8>> {
        self.send(request)?;
        self.receive()
    }

    fn send(&mut self, message: &[u8]) -> io::Result<()> {
        self.0.get_mut().write_all(&borsh::to_vec(message)?)
    }

    fn receive(&mut self) -> io::Result<Vec<u8>> {
        let mut length = [0; 4];
        self.0.read_exact(&mut length)?;
        let length = u32::from_le_bytes(length);
        if length > MAX_MESSAGE_BYTES {
            return Err(io::Error::other("the message is too long"));
        }
        let mut message = vec![0; length as usize];
        self.0.read_exact(&mut message).map(|()| message)
    }
}

/// Runs until `service` fails.
pub(crate) fn serve(listener: TcpListener, mut service: impl Service) -> anyhow::Result<()> {
    let (calls, waiting) = sync_channel::<Call>(MAX_CONNECTIONS);
    thread::spawn(move || {
        let calls = Arc::new(calls);
        for stream in listener.incoming().flatten() {
            if Arc::strong_count(&calls) <= MAX_CONNECTIONS {
                let calls = calls.clone();
                thread::spawn(move || converse(stream, &calls));
            }
        }
    });
    for first in &waiting {
        let (requests, callers): (_, Vec<_>) =
            [first].into_iter().chain(waiting.try_iter()).unzip();
        for (caller, reply) in callers.into_iter().zip(service(requests)?) {
            caller.send(reply)?;
        }
    }
    Ok(())
}

fn converse(stream: TcpStream, calls: &SyncSender<Call>) -> Option<()> {
    let (mut connection, (caller, replies)) = (Connection::new(stream).ok()?, sync_channel(1));
    loop {
        calls.send((connection.receive().ok()?, caller.clone())).ok()?;
        connection.send(&replies.recv().ok()??).ok()?;
    }
}
