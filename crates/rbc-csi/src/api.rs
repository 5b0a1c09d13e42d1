//! The few calls that rbc makes to Kubernetes' API server, as its pod's service account.

use std::collections::BTreeMap;
use std::time::Duration;
use std::{env, fs};

use anyhow::Context;
use reqwest::{Certificate, Client, Method, StatusCode, Url};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::json;

const ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
const PATIENCE: Duration = Duration::from_secs(20);

pub(crate) struct Api {
    client: Client,
    server: Url,
}

/// One pod, and no later one of its name.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct PodId {
    pub(crate) namespace: String,
    pub(crate) name: String,
    pub(crate) uid: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Metadata {
    #[serde(flatten)]
    pub(crate) id: PodId,
    pub(crate) labels: BTreeMap<String, String>,
    pub(crate) deletion_timestamp: Option<String>,
    owner_references: Vec<Owner>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Owner {
    uid: String,
    controller: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct Pod {
    pub(crate) metadata: Metadata,
    pub(crate) spec: PodSpec,
    status: PodStatus,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct PodSpec {
    pub(crate) node_name: String,
    containers: Vec<Container>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PodStatus {
    phase: String,
    container_statuses: Vec<Container>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Container {
    name: String,
    ready: bool,
    state: BTreeMap<String, serde::de::IgnoredAny>,
}

#[derive(Deserialize)]
pub(crate) struct List<T> {
    pub(crate) items: Vec<T>,
}

impl Metadata {
    /// The uid of what would replace it.
    pub(crate) fn controller(&self) -> Option<&str> {
        self.owner_references.iter().find(|it| it.controller).map(|it| it.uid.as_str())
    }
}

impl Pod {
    /// The name of its first container.
    pub(crate) fn job(&self) -> &str {
        self.spec.containers.first().map_or("", |it| &it.name)
    }

    pub(crate) fn is_leaving(&self) -> bool {
        self.metadata.deletion_timestamp.is_some()
    }

    /// A node's shutdown leaves such pods behind.
    pub(crate) fn has_ended(&self) -> bool {
        ["Succeeded", "Failed"].contains(&self.status.phase.as_str())
    }

    pub(crate) fn is_ready(&self) -> bool {
        self.status.container_statuses.first().is_some_and(|it| it.ready) && !self.is_leaving()
    }

    /// It has no process, as after a crash, while its image is missing, or while it fits on no node.
    pub(crate) fn is_waiting(&self) -> bool {
        let container = self.status.container_statuses.first();
        self.spec.node_name.is_empty()
            || container.is_some_and(|it| it.state.contains_key("waiting"))
    }
}

impl Api {
    /// `None` outside a pod.
    pub(crate) fn of_this_pod() -> anyhow::Result<Option<Self>> {
        let Ok(host) = env::var("KUBERNETES_SERVICE_HOST") else { return Ok(None) };
        let host = if host.contains(':') { format!("[{host}]") } else { host };
        let port = env::var("KUBERNETES_SERVICE_PORT").unwrap_or_else(|_| "443".into());
        let authority = fs::read(format!("{ACCOUNT}/ca.crt"));
        let authority = authority.context("this pod has no service account's token; mount one")?;
        let client = Client::builder().no_proxy().timeout(PATIENCE);
        let client = client.tls_certs_only(Certificate::from_pem_bundle(&authority)?).build()?;
        Ok(Some(Self { client, server: format!("https://{host}:{port}").parse()? }))
    }

    /// `path` is in segments, and `labels` is a selector or empty.
    pub(crate) async fn get<T: DeserializeOwned>(
        &self,
        path: &[&str],
        labels: &str,
    ) -> anyhow::Result<T> {
        let mut url = self.url(path);
        url.query_pairs_mut().append_pair("labelSelector", labels);
        Ok(serde_json::from_slice(&self.call(Method::GET, url, String::new()).await?)?)
    }

    pub(crate) async fn pod(&self, id: &PodId) -> anyhow::Result<Pod> {
        self.get(&pod_path(id), "").await
    }

    pub(crate) async fn delete(&self, id: &PodId) -> anyhow::Result<()> {
        let options = json!({"preconditions": {"uid": id.uid}}).to_string();
        self.call(Method::DELETE, self.url(&pod_path(id)), options).await.map(drop)
    }

    fn url(&self, path: &[&str]) -> Url {
        let mut url = self.server.clone();
        url.path_segments_mut().expect("an https URL has a path").clear().extend(path);
        url
    }

    async fn call(&self, method: Method, url: Url, body: String) -> anyhow::Result<Vec<u8>> {
        // The kubelet renews it, until the pod is told to stop.
        let token = fs::read_to_string(format!("{ACCOUNT}/token"))?;
        let request = self.client.request(method, url).bearer_auth(token.trim());
        let answer = request.header("content-type", "application/json").body(body).send().await?;
        Ok(answer.error_for_status()?.bytes().await?.into())
    }
}

fn pod_path(id: &PodId) -> [&str; 6] {
    ["api", "v1", "namespaces", &id.namespace, "pods", &id.name]
}

/// The server's answer, if that is the error.
pub(crate) fn code_of(error: &anyhow::Error) -> Option<StatusCode> {
    error.downcast_ref::<reqwest::Error>()?.status()
}
