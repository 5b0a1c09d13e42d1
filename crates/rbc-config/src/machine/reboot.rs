//! Whether every volume and every ledger can do without this machine for a while.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures::future::join_all;
use rbc_daemon::DaemonStatus;
use rbc_endorser::PublicKey;
use rbc_nimble::{Answer, Failure, GrpcNetwork, Held, Network, Request};

use super::{Machine, names, status_of};
use crate::blocking::block_on;

impl Machine {
    /// How many nodes and endorsers run here.
    pub fn count(&self) -> (usize, usize) {
        (self.nodes.len(), self.endorsers.len())
    }

    /// Why it should not reboot now. A node whose status is `known` is not asked again.
    pub fn reboot_obstacles(&self, known: Option<&DaemonStatus>) -> anyhow::Result<Vec<String>> {
        let volumes = self.each(|node| {
            let known = known.filter(|it| names(node) == (&it.volume, &it.node.node));
            let DaemonStatus { node: status, .. } =
                match known.cloned().map_or_else(|| status_of(node), Ok) {
                    Ok(status) => status,
                    Err(why) => return Some(why),
                };
            let is_safe = status.safe_to_stop && status.has_sound_ledger();
            let why =
                status.stop_reason.or(status.reason).unwrap_or_else(|| "see `rbc status`".into());
            (!is_safe).then(|| format!("volume {:?}: {why}", names(node).0))
        });
        let mut obstacles = Vec::from_iter(volumes.into_iter().flatten());
        let twice = self.nodes.windows(2).filter(|pair| names(&pair[0]).0 == names(&pair[1]).0);
        obstacles.extend(twice.map(|pair| format!("volume {:?}: several of its nodes run here; in a trial, say which is this machine's with --node", names(&pair[0]).0)));
        if !self.endorsers.is_empty() {
            obstacles.extend(block_on(async { Ok(self.weigh_endorsers().await) })?);
        }
        Ok(obstacles)
    }

    async fn weigh_endorsers(&self) -> BTreeSet<String> {
        let network: Arc<dyn Network> = Arc::new(GrpcNetwork::default());
        let (mut obstacles, mut seats) = (BTreeSet::new(), Vec::new());
        for address in &self.endorsers {
            match network.call(address, PublicKey([0; 32]), &Request::Seats).await {
                Ok(Answer::Seats(own)) => seats.extend(own),
                _ => drop(obstacles.insert(format!("the endorser at {address} does not answer"))),
            }
        }
        let here = Vec::from_iter(seats.iter().map(|seat| seat.key));
        let weighed = join_all(seats.iter().map(|seat| weigh(seat, &here, &network))).await;
        obstacles.extend(weighed.into_iter().flatten());
        obstacles
    }
}

/// Why the view of `panel` cannot do without the members that are `here`.
async fn weigh(
    Held { panel, is_active, .. }: &Held,
    here: &[PublicKey],
    network: &Arc<dyn Network>,
) -> Option<String> {
    let view = &panel.mandate.view;
    if panel.addresses.is_empty() || panel.addresses.len() != view.members.len() {
        return Some(
            "the endorser here does not know where the others are; see `rbc ledger status`".into(),
        );
    }
    let troubles = panel.troubles(network).await;
    let gone = troubles.iter().flatten().filter(|failure| failure.is_final()).count();
    // It has been replaced or lost, and a reboot changes neither.
    if view.members.len() - gone < view.majority() {
        return None;
    } else if !is_active {
        return Some(
            "the endorsers are handing over; if that lasts, run `rbc ledger replace --resume`"
                .into(),
        );
    }
    let others = view.members.iter().zip(panel.addresses.iter().zip(&troubles));
    let others = Vec::from_iter(others.filter(|(member, _)| !here.contains(member)).map(|it| it.1));
    let missing = |(address, trouble): &(&String, &Option<Failure>)| {
        Some(format!(
            "the endorser here is needed while endorser {address} is missing: {}; see `rbc ledger status`",
            trouble.as_ref()?
        ))
    };
    others.iter().find_map(missing).or_else(|| {
        (others.len() < view.majority())
            .then(|| "the ledger would lose its majority with this machine's endorsers; add others with `rbc ledger replace`".into())
    })
}
