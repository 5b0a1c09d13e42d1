//! The way of a restore's or an import's blocks from the command to the node.

use std::io;

use rbc_node::Fill;
use rbc_recovery::Filling;
use rbc_types::{Blocks, Digest, Plaintext};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;

use crate::connect::converse;
use crate::frames::{self, Incoming, Outgoing};
use crate::request;
use crate::run_dir::RunDir;

/// The node answers the last two, and whichever order is the first to fail.
#[derive(Serialize, Deserialize)]
enum Order {
    Write(u64),
    Zero(Blocks),
    Note(Option<Filling>),
    Compare(Digest),
}

/// The volume, as a fill finds it.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Found {
    pub blocks: u64,
    /// `None` if it has only zeros.
    pub earlier: Option<Filling>,
}

/// The command's side.
pub struct Filler {
    incoming: Incoming,
    outgoing: Outgoing,
}

/// The node's side, once the volume has no device.
pub(crate) async fn serve(fill: Fill, socket: UnixStream) {
    obey(&fill, socket).await.ok();
    fill.end().await;
}

async fn obey(fill: &Fill, socket: UnixStream) -> io::Result<()> {
    let (mut incoming, mut outgoing) = frames::split(socket);
    let found = fill.close_volume().await.map(|earlier| Found { blocks: fill.blocks(), earlier });
    outgoing.send(&found, &[]).await?;
    let mut goes_on = found.is_ok();
    while goes_on {
        let (order, length) = incoming.head().await?;
        let mut data = Plaintext::dirty(length);
        incoming.0.read_exact(data.expose_mut()).await?;
        let outcome = match &order {
            Order::Write(start) => fill.write(*start, data).await,
            Order::Zero(blocks) => fill.zero(blocks.clone()).await,
            Order::Note(filling) => fill.note(*filling).await,
            Order::Compare(hash) => {
                outgoing.send(&Ok::<_, String>(fill.has_noted(*hash)), &[]).await?;
                continue;
            }
        };
        if outcome.is_err() || matches!(order, Order::Note(_)) {
            outgoing.send(&outcome, &[]).await?;
        }
        goes_on = outcome.is_ok() && !matches!(order, Order::Note(None));
    }
    Ok(())
}

impl Filler {
    /// Closes the volume of the node in `run_dir`, unless that refuses.
    pub async fn begin(run_dir: &RunDir) -> Result<(Self, Found), String> {
        let (mut incoming, outgoing) = converse(run_dir, request::Fill).await.map_err(gone)??;
        let (found, _): (Result<_, String>, _) = incoming.head().await.map_err(gone)?;
        Ok((Self { incoming, outgoing }, found?))
    }

    /// `data` is whole blocks, and has at most 16 MiB.
    pub async fn write(&mut self, start: u64, data: &Plaintext) -> Result<(), String> {
        self.send(Order::Write(start), data.expose()).await
    }

    pub async fn zero(&mut self, blocks: Blocks) -> Result<(), String> {
        if blocks.is_empty() { Ok(()) } else { self.send(Order::Zero(blocks), &[]).await }
    }

    /// Flushes, and then records how far the fill has got. `None` ends it, and opens the volume.
    pub async fn note(&mut self, filling: Option<Filling>) -> Result<(), String> {
        self.send(Order::Note(filling), &[]).await?;
        self.answer().await
    }

    /// Whether that is the hash in the last note.
    pub async fn has_noted(&mut self, hash: Digest) -> Result<bool, String> {
        self.send(Order::Compare(hash), &[]).await?;
        self.answer().await
    }

    async fn send(&mut self, order: Order, body: &[u8]) -> Result<(), String> {
        match self.outgoing.send(&order, body).await {
            Ok(()) => Ok(()),
            Err(error) => self.answer::<()>().await.and(Err(gone(error))),
        }
    }

    async fn answer<T: DeserializeOwned>(&mut self) -> Result<T, String> {
        self.incoming.head().await.map_err(gone)?.0
    }
}

fn gone(error: io::Error) -> String {
    format!("the node has ended meanwhile ({error}); see its log")
}
