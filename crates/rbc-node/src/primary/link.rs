//! The primary's streams to its backups.

use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, stream};
use rbc_recovery::Member;
use rbc_replication::Flow;
use rbc_types::{Backoff, Ballot, Mutex};

use crate::context::Context;
use crate::replica::Replica;
use crate::{PeerError, Volume};

/// One backup of one configuration.
struct Link {
    cx: Arc<Context>,
    replica: Arc<Replica>,
    volume: Arc<Volume>,
    ballot: Ballot,
    number: usize,
    backup: Member,
}

/// Starts streaming to the backups of the volume's configuration.
pub(super) fn start_all(cx: &Arc<Context>, replica: &Arc<Replica>, volume: &Arc<Volume>) {
    let ballot = volume.ballot();
    for (number, backup) in volume.configuration().backups.into_iter().enumerate() {
        let (replica, volume) = (replica.clone(), volume.clone());
        cx.spawn(Link { cx: cx.clone(), replica, volume, ballot, number, backup }.run());
    }
}

impl Link {
    async fn run(self) {
        let (register, name) = (&self.cx.register, &self.backup.name);
        let entry = register.record().entry(name);
        let has_moved =
            || register.record().has_node(name) && register.record().entry(name) != entry;
        tokio::select! {
            biased;
            () = self.volume.leaves(self.ballot) => {}
            () = self.cx.changed.wait_until(has_moved) => self.give_up("its name has gone to another address".into()),
            () = self.keep_streaming() => {}
        }
    }

    fn give_up(&self, reason: String) {
        self.volume.give_up((self.ballot, self.number), reason);
    }

    async fn keep_streaming(&self) {
        let mut backoff = Backoff::new(Duration::from_millis(20), self.cx.timeouts.tick);
        loop {
            let Err(error) = self.stream().await;
            match error {
                PeerError::Unreachable(_) => backoff.wait(&*self.cx.runtime).await,
                PeerError::Superseded(ballot) => return self.replica.hear_of(ballot),
                PeerError::Refused(_) | PeerError::Astray => {
                    return self.give_up(error.to_string());
                }
            }
        }
    }

    async fn stream(&self) -> Result<std::convert::Infallible, PeerError> {
        let (flow, ballot) = (Arc::new(Mutex::new(Flow::default())), self.ballot);
        // The stream ends with this call, whoever still holds it.
        let ends = (self.volume.clone(), Arc::downgrade(&flow));
        let frames = stream::unfold(ends, move |(volume, flow)| async move {
            let frame = volume.next_frame(ballot, &*flow.upgrade()?).await;
            Some((frame, (volume, flow)))
        });
        let peer = self.cx.peers.named(&self.backup.name);
        let mut acks = peer.replicate(ballot, self.backup.identity, frames.boxed()).await?;
        while let Some(ack) = acks.next().await {
            let ack = ack?;
            self.volume.acknowledge((ballot, self.number), &flow, ack);
            self.cx.sightings.note(Some(&self.backup.name), ballot, ack.journaled);
        }
        Err(PeerError::Unreachable("the stream has ended".into()))
    }
}
