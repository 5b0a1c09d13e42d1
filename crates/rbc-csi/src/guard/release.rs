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
        Ok(Self::new(node, pods.items, revisions.items))
    }

    fn new(here: &str, mut pods: Vec<Pod>, revisions: Vec<Revision>) -> Self {
        pods.retain(|pod| !pod.has_ended());
        Self { here: here.into(), pods, revisions }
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

    /// With those that have no node yet, which would otherwise be nobody's.
    pub(super) fn outdated_here(&self) -> impl Iterator<Item = &Pod> {
        let here = self.keepers().filter(|pod| ["", &self.here].contains(&&*pod.spec.node_name));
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

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn metadata(name: &str, hash: &str) -> Value {
        json!({"name": name, "ownerReferences": [{"uid": "set", "controller": true}],
            "labels": {HASH: hash, "app.kubernetes.io/component": "pg"}})
    }

    /// Each pod is its container, its node or `-`, its revision and its state.
    fn seen_from(here: &str, pods: &[&str]) -> Release {
        let pod = |text: &&str| {
            let [job, node, hash, state] = Vec::from_iter(text.split(' '))[..] else { panic!() };
            let mut metadata = metadata(&format!("{job}@{node}"), hash);
            metadata["deletionTimestamp"] = (state == "leaving").then_some("now").into();
            let container =
                json!({"ready": state == "ready" || state == "leaving", "state": {state: {}}});
            json!({"metadata": metadata, "status": {"phase": state, "containerStatuses": [container]},
                "spec": {"nodeName": node.trim_matches('-'), "containers": [{"name": job}]}})
        };
        let revisions = [("new", 7), ("old", 6)].map(
            |(hash, revision)| json!({"metadata": metadata(hash, hash), "revision": revision}),
        );
        let pods = serde_json::from_value(Value::from_iter(pods.iter().map(pod))).unwrap();
        Release::new(here, pods, serde_json::from_value(revisions.into()).unwrap())
    }

    #[test]
    fn a_machine_is_updated_only_in_its_turn() {
        for (other, obstacle) in [
            ("rbc a new ready", None),
            ("rbc c old ready", None),
            ("guard a new Failed", None),
            ("driver a new leaving", None),
            ("rbc a old ready", Some("rbc@a comes first")),
            ("endorser a new running", Some("endorser@a comes first")),
            ("rbc - new Pending", Some("comes first")),
            ("endorser c old leaving", Some("endorser@c is stopping")),
            ("guard c new leaving", Some("a guard is missing")),
            ("guard - new Pending", Some("a guard is missing")),
        ] {
            let turn =
                seen_from("b", &["rbc b old ready", "guard b new ready", other]).check_turn();
            match (turn.map_err(|error| error.to_string()), obstacle) {
                (Ok(()), None) => {}
                (Err(said), Some(obstacle)) if said.contains(obstacle) => {}
                outcome => panic!("{other}: {outcome:?}"),
            }
        }
    }

    #[test]
    fn it_replaces_and_asks_only_what_is_its_own() {
        let pods =
            ["rbc b old ready", "rbc a old ready", "rbc - old Pending", "driver b old ready"];
        let release = seen_from("b", &[&pods[..], &["endorser b new waiting"]].concat());
        let outdated = release.outdated_here().map(|it| (&*it.metadata.id.name, it.is_waiting()));
        assert_eq!(Vec::from_iter(outdated), [("rbc@b", false), ("rbc@-", true)]);
        assert_eq!(release.running_here(), (vec!["pg".into()], 0));
    }
}
