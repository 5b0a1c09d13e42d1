//! A key-value server over TCP, whose clients notice if its state file is rolled back.
//!
//! ```sh
//! kv init keys state 3
//! kv serve keys state 127.0.0.1:7600 &
//! kv put keys/client-1 127.0.0.1:7600 balance 100
//! kv get keys/client-2 127.0.0.1:7600 balance
//! ```

mod client;
mod files;
mod service;
mod table;
mod tcp;

use std::fs::DirBuilder;
use std::net::TcpListener;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, anyhow, ensure};
use clap::Parser;
use rbc_lcm::{Error, Key, Server, found};

use crate::table::{Operation, Table};

/// A key-value store whose clients detect rollbacks. They end with status 3 if they have
#[derive(Parser)]
enum Command {
    /// Create the state, and a folder of secrets: the server's key and a file for each client
    Init { keys: PathBuf, state: PathBuf, clients: usize },
    /// Serve the state
    Serve { keys: PathBuf, state: PathBuf, address: String },
    /// Set a value
    Put { client: PathBuf, address: String, key: String, value: String },
    /// Print a value
    Get { client: PathBuf, address: String, key: String },
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Init { keys, state, clients } => init(&keys, &state, clients),
        Command::Serve { keys, state, address } => serve(&keys, &state, &address),
        Command::Put { client, address, key, value } => {
            client::run(&client, &address, &Operation::Put(key, value))
        }
        Command::Get { client, address, key } => {
            client::run(&client, &address, &Operation::Get(key))
        }
    };
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    eprintln!("kv: {error:#}");
    ExitCode::from(if error.downcast_ref() == Some(&Error::Forked) { 3 } else { 1 })
}

fn init(keys: &Path, state: &Path, count: usize) -> anyhow::Result<()> {
    ensure!(!state.exists(), "{} exists; name a new file", state.display());
    let sealing = Key::random();
    let (sealed, admin, clients) = found(Table::default(), count, &sealing)?;
    let created = DirBuilder::new().mode(0o700).create(keys);
    created.with_context(|| format!("cannot create the folder {}", keys.display()))?;
    files::replace(&keys.join("server"), sealing.expose())?;
    files::replace(&keys.join("admin"), &admin.save())?;
    for client in clients {
        files::replace(&keys.join(format!("client-{}", client.id())), &client.save())?;
    }
    files::replace(state, &sealed)
}

/// A real server gets its key as it gets its other secrets, such as by attestation.
fn serve(keys: &Path, state: &Path, address: &str) -> anyhow::Result<()> {
    let key = files::read(&keys.join("server"))?.try_into();
    let sealing = Key::new(&key.map_err(|_| anyhow!("the server's key is not 32 bytes"))?);
    let (_lock, sealed) = files::take(state)?;
    let server = Server::open(&sealing, &sealed)
        .with_context(|| format!("cannot open {}", state.display()))?;
    let listener =
        TcpListener::bind(address).with_context(|| format!("cannot listen on {address}"))?;
    tcp::serve(listener, service::protected(server, state.into()))
}
