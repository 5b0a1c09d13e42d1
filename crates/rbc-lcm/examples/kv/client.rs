//! One operation, by a client that keeps its state in a file and may be killed at any moment.

use std::io::{Write, stdout};
use std::net::TcpStream;
use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Context;
use rbc_lcm::{Client, Completed};

use crate::files;
use crate::table::Operation;
use crate::tcp::Connection;

/// How long it waits for a server that is starting.
const PATIENCE: Duration = Duration::from_secs(10);

pub(crate) fn run(file: &Path, address: &str, operation: &Operation) -> anyhow::Result<()> {
    let (_lock, saved) = files::take(file)?;
    let mut client =
        Client::restore(&saved).with_context(|| format!("cannot open {}", file.display()))?;
    if client.request().is_some() {
        eprintln!("finishing the operation of an earlier run first");
        finish(&mut client, file, address)?;
    }
    client.invoke(&borsh::to_vec(operation)?)?;
    files::replace(file, &client.save())?;
    let Completed { result, sequence, stable } = finish(&mut client, file, address)?;
    eprintln!("operation {sequence}; stable up to {stable}");
    if let Operation::Get(_) = operation {
        writeln!(stdout(), "{}", String::from_utf8_lossy(&result))?;
    }
    Ok(())
}

fn finish(client: &mut Client, file: &Path, address: &str) -> anyhow::Result<Completed> {
    let (request, began) = (client.request().unwrap_or_default(), Instant::now());
    let call = || Connection::new(TcpStream::connect(address)?)?.call(&request);
    let reply = loop {
        match call() {
            Err(_) if began.elapsed() < PATIENCE => sleep(Duration::from_millis(100)),
            reply => break reply,
        }
    };
    let reply = reply.with_context(|| {
        format!("no reply from {address}; the next run will send this operation again")
    })?;
    let completed = client.complete(&reply);
    // An alarm is saved too.
    files::replace(file, &client.save())?;
    Ok(completed?)
}
