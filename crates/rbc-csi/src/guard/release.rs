//! The pods of the chart's release, as one machine's guard sees them.

use anyhow::bail;
use serde::Deserialize;

use super::options::GuardOptions;
use crate::api::{Api, List, Metadata, Pod};

/// The names of the chart's containers.
const NODE: &str = "rbc";
const ENDORSER: &str = "endorser";
const GUARD: &str = "guard";
const HASH: &str = "controller-revision-hash";

pub(super) struct Release {
    here: String,
    pods: Vec<Pod>,
    revisions: Vec<Revision>,
}

/// One version of a DaemonSet's pods.
#[derive(Deserialize)]
struct Revision {
    metadata: Metadata,
    revision: i64,
}

pub(super) fn volume_of(pod: &Pod) -> Option<String> {
    pod.metadata.labels.get("app.kubernetes.io/component").filter(|_| pod.job() == NODE).cloned()
}

impl Release {
    pub(super) async fn look(api: &Api, options: &GuardOptions) -> anyhow::Result<Self> {
        let GuardOptions { namespace, release, node, .. } = options;
        let labels = format!("app.kubernetes.io/name=rbc,app.kubernetes.io/instance={release}");
        let revisions = ["apis", "apps", "v1", "namespaces", namespace, "controllerrevisions"];
        let revisions: List<_> = api.get(&revisions, &labels).await?;
        let pods: List<_> =
            api.get(&["api", "v1", "namespaces", namespace, "pods"], &labels).await?;
        Ok(Self { here: node.clone(), pods: pods.items, revisions: revisions.items })
    }

    /// Those of nodes and endorsers.
    fn keepers(&self) -> impl Iterator<Item = &Pod> {
        self.pods.iter().filter(|pod| [NODE, ENDORSER].contains(&pod.job()))
    }

    fn is_outdated(&self, Pod { metadata: pod, .. }: &Pod) -> bool {
        let own = self.revisions.iter().filter(|it| it.metadata.controller() == pod.controller());
        let newest = own.max_by_key(|it| it.revision);
        newest.is_some_and(|it| it.metadata.labels.get(HASH) != pod.labels.get(HASH))
    }

    pub(super) fn outdated_here(&self) -> impl Iterator<Item = &Pod> {
        let here = self.keepers().filter(|pod| pod.spec.node_name == self.here);
        here.filter(|pod| self.is_outdated(pod) && !pod.is_leaving())
    }

    /// The volumes whose nodes may have a process on this machine, and how many endorsers.
    pub(super) fn running_here(&self) -> (Vec<String>, usize) {
        let here =
            || self.keepers().filter(|pod| pod.spec.node_name == self.here && !pod.is_waiting());
        (here().filter_map(volume_of).collect(), here().filter(|it| it.job() == ENDORSER).count())
    }

    /// One that is stopping still answers, so a status would count on it.
    pub(super) fn check_none_is_stopping(&self) -> anyhow::Result<()> {
        match self.keepers().find(|pod| pod.is_leaving()) {
            Some(pod) => bail!("pod {} is stopping", pod.metadata.id.name),
            None => Ok(()),
        }
    }

    /// Machines are updated in the order of their names, and none while another is drained.
    pub(super) fn check_turn(&self) -> anyhow::Result<()> {
        self.check_none_is_stopping()?;
        if self.pods.iter().any(|pod| pod.job() == GUARD && !pod.is_ready()) {
            bail!("a guard is missing, as on a node that is drained; uncordon that node");
        }
        let mut earlier = self.keepers().filter(|pod| pod.spec.node_name < self.here);
        match earlier.find(|pod| self.is_outdated(pod) || !pod.is_ready()) {
            Some(pod) => bail!("pod {} comes first, and is not ready yet", pod.metadata.id.name),
            None => Ok(()),
        }
    }
}
