//! The key-value example's table, sockets, batches, cipher and file, with LCM and without.
//!
//! As in the paper, there are 1,000 keys of 40 bytes with values of 100, and clients keep their
//! state in memory.

#[expect(dead_code, reason = "only one process has the state, so nothing is locked")]
#[path = "../examples/kv/files.rs"]
mod files;
#[path = "../examples/kv/service.rs"]
mod service;
#[path = "../examples/kv/table.rs"]
mod table;
#[path = "../examples/kv/tcp.rs"]
mod tcp;

use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::anyhow;
use aws_lc_rs::aead::{AES_256_GCM_SIV, Aad, Nonce, RandomizedNonceKey};
use clap::Parser;
use rbc_lcm::{Application, Key, Server, found};

use crate::service::protected;
use crate::table::{Operation, Table};
use crate::tcp::{Connection, Service};

const KEYS: usize = 1000;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Mode {
    Lcm,
    /// Encryption alone
    Plain,
    /// Encryption alone, and a batch of reads is not stored
    Lazy,
}

/// Prints the operations per second, half of them writes
#[derive(Parser)]
struct Options {
    /// Where to keep the state
    #[arg(default_value = env!("CARGO_TARGET_TMPDIR"))]
    folder: PathBuf,
    #[arg(default_value = "lcm")]
    mode: Mode,
    #[arg(default_value_t = 1)]
    clients: usize,
    #[arg(default_value_t = 1)]
    seconds: u64,
}

fn main() -> anyhow::Result<()> {
    // `cargo bench` adds that argument.
    let arguments = std::env::args().filter(|argument| argument != "--bench");
    let Options { folder, mode, clients: count, seconds } = Options::parse_from(arguments);
    let folder = tempfile::tempdir_in(folder)?;
    let (state, key) = (folder.path().join("state"), Key::random());
    let table =
        || Table((0..KEYS).map(|nth| (format!("{nth:040}"), format!("{nth:0100}"))).collect());
    let (sealed, _, clients) = found(table(), count, &key)?;
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let address = listener.local_addr()?;
    if mode == Mode::Lcm {
        let service = protected(Server::open(&key, &sealed)?, state);
        thread::spawn(|| tcp::serve(listener, service));
    } else {
        let service = encrypted(table(), Cipher::new(&key)?, state, mode);
        thread::spawn(|| tcp::serve(listener, service));
    }

    let began = Instant::now();
    let start = |mut client: rbc_lcm::Client| {
        let key = key.clone();
        thread::spawn(move || {
            let (cipher, mut done) = (Cipher::new(&key)?, 0);
            let mut connection = Connection::new(TcpStream::connect(address)?)?;
            while began.elapsed() < Duration::from_secs(seconds) {
                let (name, is_read) =
                    (format!("{:040}", fastrand::usize(..KEYS)), fastrand::bool());
                let operation = if is_read {
                    Operation::Get(name)
                } else {
                    Operation::Put(name, format!("{done:0100}"))
                };
                let operation = borsh::to_vec(&operation)?;
                let result = if mode == Mode::Lcm {
                    client.invoke(&operation)?;
                    let reply = connection.call(&client.request().unwrap_or_default())?;
                    client.complete(&reply)?.result
                } else {
                    cipher.open(connection.call(&cipher.seal(operation)?)?)?
                };
                anyhow::ensure!(result.len() == if is_read { 100 } else { 0 }, "a result is wrong");
                done += 1;
            }
            Ok(done)
        })
    };
    let threads: Vec<_> = clients.into_iter().map(start).collect();
    let counts = threads
        .into_iter()
        .map(|thread| thread.join().map_err(|_| anyhow!("a client panicked"))?);
    let done: u32 = counts.sum::<anyhow::Result<_>>()?;
    println!("{:.0}", f64::from(done) / began.elapsed().as_secs_f64());
    Ok(())
}

fn encrypted(mut table: Table, cipher: Cipher, state: PathBuf, mode: Mode) -> impl Service {
    move |requests: Vec<Vec<u8>>| {
        let (mut results, mut must_store) = (Vec::new(), mode == Mode::Plain);
        for request in requests {
            let result = table.execute(&cipher.open(request)?);
            // Here only a write has no result.
            must_store |= result.is_empty();
            results.push(result);
        }
        if must_store {
            let mut bytes = Vec::with_capacity(borsh::object_length(&table)? + 32);
            borsh::to_writer(&mut bytes, &table)?;
            files::replace(&state, &cipher.seal(bytes)?)?;
        }
        results.into_iter().map(|result| cipher.seal(result).map(Some)).collect()
    }
}

struct Cipher(RandomizedNonceKey);

impl Cipher {
    fn new(key: &Key) -> anyhow::Result<Self> {
        Ok(Self(RandomizedNonceKey::new(&AES_256_GCM_SIV, key.expose())?))
    }

    fn seal(&self, mut bytes: Vec<u8>) -> anyhow::Result<Vec<u8>> {
        let nonce = self.0.seal_in_place_append_tag(Aad::empty(), &mut bytes)?;
        bytes.extend(nonce.as_ref());
        Ok(bytes)
    }

    fn open(&self, mut bytes: Vec<u8>) -> anyhow::Result<Vec<u8>> {
        let (text, nonce) =
            bytes.split_last_chunk_mut::<12>().ok_or_else(|| anyhow!("a message is short"))?;
        Ok(self.0.open_in_place(Nonce::from(&*nonce), Aad::empty(), text)?.to_vec())
    }
}
