//! Other nodes as the store's sources.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use rbc_store::{PageRequest, Source, Unreachable};
use rbc_types::{Blocks, Runtime};

use crate::node::within;
use crate::{Node, Peer};

struct PeerSource {
    peer: Arc<dyn Peer>,
    runtime: Arc<dyn Runtime>,
    limit: Duration,
}

impl Node {
    pub(crate) fn source(&self, peer: Arc<dyn Peer>) -> Arc<dyn Source> {
        Arc::new(PeerSource {
            peer,
            runtime: self.runtime.clone(),
            limit: self.settings.timeout * 2,
        })
    }
}

#[async_trait]
impl Source for PeerSource {
    async fn page(&self, request: PageRequest) -> Result<Option<Bytes>, Unreachable> {
        within(&*self.runtime, self.limit, self.peer.page(request))
            .await
            .map_err(|error| Unreachable(error.to_string()))
    }

    async fn blocks(&self, runs: Vec<Blocks>) -> Result<Bytes, Unreachable> {
        within(&*self.runtime, self.limit, self.peer.blocks(runs))
            .await
            .map_err(|error| Unreachable(error.to_string()))
    }

    async fn verify(&self, runs: Vec<Blocks>) -> Result<bool, Unreachable> {
        // The node may ask all others in turn, several times.
        within(&*self.runtime, self.limit * 8, self.peer.verify(runs))
            .await
            .map_err(|error| Unreachable(error.to_string()))
    }
}
