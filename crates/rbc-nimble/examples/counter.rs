//! Counts its own runs in a ledger, so that no copy of any file can bring an old count back.
//!
//! ```sh
//! rbc endorser --listen 127.0.0.1:7500 &
//! rbc ledger init --store file:/tmp/store --key /tmp/operator.key --endorser 127.0.0.1:7500 --vouch
//! cargo run -p rbc-nimble --example counter -- IDENTITY /tmp/store
//! ```

use std::error::Error;
use std::sync::Arc;

use hex::FromHex;
use rbc_ledger::{FileLedger, LedgerError};
use rbc_nimble::{Client, Coordinator, GrpcNetwork};

/// A real application gets this as it gets its other secrets, such as by attestation.
const SECRET: [u8; 32] = *b"not secret: this is an example..";

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let [_, identity, folder] = <[String; 3]>::try_from(Vec::from_iter(std::env::args()))
        .map_err(|_| "usage: counter IDENTITY STORE_FOLDER")?;
    let identity = <[u8; 32]>::from_hex(identity)?;
    let store = Arc::new(FileLedger::new(folder.into()));
    let coordinator = Coordinator::new(identity, store, Arc::new(GrpcNetwork::default()));
    let client = Client::new(identity, &SECRET, Arc::new(coordinator));

    loop {
        let (index, block) = client.read("runs").await?.unwrap_or((0, b"0".into()));
        let runs = String::from_utf8(block)?.parse::<u64>()? + 1;
        match client.update("runs", runs.to_string().as_bytes(), index + 1).await {
            // Another run was quicker.
            Err(LedgerError::Conflict) => {}
            updated => return Ok(updated.map(|()| println!("This is run {runs}."))?),
        }
    }
}
