//! The benchmark's load: `load IDENTITY STORE_FOLDER append|read|create CLIENTS AMOUNT`.
//!
//! It appends or reads for AMOUNT seconds, or creates AMOUNT ledgers. It prints the requests, the
//! seconds, and the median and 90th percentile of the latency in microseconds.

use std::error::Error;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::future::try_join_all;
use hex::FromHex;
use rbc_ledger::{FileLedger, LedgerError};
use rbc_nimble::{Client, Coordinator, GrpcNetwork};

/// About the size of a volume's record.
const BLOCK: [u8; 1024] = [7; 1024];

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    // `cargo bench` adds that argument.
    let arguments = Vec::from_iter(std::env::args().skip(1).filter(|it| it != "--bench"));
    if arguments.is_empty() {
        eprintln!("skipped: this needs endorsers, which `make bench ARGS=nimble` starts");
        return Ok(());
    }
    let [identity, folder, work, clients, amount] =
        <[String; 5]>::try_from(arguments).map_err(|_| "see the top of load.rs")?;
    let (identity, clients, amount) =
        (<[u8; 32]>::from_hex(identity)?, clients.parse::<u64>()?, amount.parse::<u64>()?);
    let store = Arc::new(FileLedger::new(folder.into()));
    let coordinator = Coordinator::new(identity, store, Arc::new(GrpcNetwork::default()));
    let client = Client::new(identity, &[1; 32], Arc::new(coordinator));

    let began = Instant::now();
    let run = async |nth: u64| {
        let (name, mut latencies) = (nth.to_string(), Vec::new());
        let mut index = client.read(&name).await?.map_or(0, |latest| latest.0);
        for round in 0.. {
            let (at, ledger) = (Instant::now(), round * clients + nth);
            match work.as_str() {
                "create" if ledger < amount => {
                    client.update(&format!("new {ledger}"), &[], 1).await?
                }
                "create" => break,
                _ if began.elapsed() >= Duration::from_secs(amount) => break,
                "read" => drop(client.read(&name).await?),
                _ => {
                    index += 1;
                    client.update(&name, &BLOCK, index).await?;
                }
            }
            latencies.push(at.elapsed().as_micros());
        }
        Ok::<_, LedgerError>(latencies)
    };
    let mut latencies = try_join_all((0..clients).map(run)).await?.concat();
    latencies.sort_unstable();
    let at =
        |percent: usize| latencies.get(latencies.len() * percent / 100).ok_or("no request ended");
    println!("{} {} {} {}", latencies.len(), began.elapsed().as_secs_f64(), at(50)?, at(90)?);
    Ok(())
}
