//! Checks the kubelet's calls, and runs each on a thread of its own.

use std::path::PathBuf;

use tokio::task::spawn_blocking;
use tonic::{Request, Response, Status};

use super::access::Access;
use super::shared::{Driver, DriverOptions};
use super::volume::Volume;
use crate::api::PodId;
use crate::proto::capabilities::{Capability, Rpc, Type};
use crate::proto::identity_server::Identity;
use crate::proto::node_info::Topology;
use crate::proto::node_server::Node;
use crate::proto::{
    Capabilities, Empty, ExpandRequest, Expanded, NodeInfo, PathRequest, PluginCapabilities,
    PluginInfo, PublishRequest, StageRequest, Statistics, plugin_capabilities as plugin,
};

type Reply<T> = Result<Response<T>, Status>;

fn given(what: &str, text: String) -> Result<String, Status> {
    let missing = || Status::invalid_argument(format!("the {what} is missing"));
    Some(text).filter(|it| !it.is_empty()).ok_or_else(missing)
}

fn handle_and_path(handle: String, path: String) -> Result<(String, PathBuf), Status> {
    Ok((given("volume's id", handle)?, given("path", path)?.into()))
}

impl Driver {
    async fn look<T: Send + 'static>(
        &self,
        handle: String,
        work: impl FnOnce(&mut Volume) -> anyhow::Result<T> + Send + 'static,
    ) -> Reply<T> {
        let driver = self.0.clone();
        let done = spawn_blocking(move || work(&mut Volume::find(&driver, &handle)?)).await;
        done.map_err(|error| Status::internal(error.to_string()))?.map(Response::new).map_err(
            |error| error.downcast().unwrap_or_else(|error| Status::internal(format!("{error:#}"))),
        )
    }

    /// One at a time for each volume, and to its end even if the kubelet gives up.
    pub(super) async fn change<T: Send + 'static>(
        &self,
        handle: String,
        work: impl FnOnce(&mut Volume) -> anyhow::Result<T> + Send + 'static,
    ) -> Reply<T> {
        if !self.0.busy.lock().insert(handle.clone()) {
            return Err(Status::aborted("an earlier call for this volume is still under way"));
        }
        let driver = self.clone();
        let changed = tokio::spawn(async move {
            let reply = driver.look(handle.clone(), work).await;
            driver.0.busy.lock().remove(&handle);
            reply.inspect_err(|error| tracing::warn!("volume {handle:?}: {}", error.message()))
        });
        changed.await.map_err(|error| Status::internal(error.to_string()))?
    }
}

#[tonic::async_trait]
impl Identity for Driver {
    async fn get_plugin_info(&self, _: Request<Empty>) -> Reply<PluginInfo> {
        let (name, vendor_version) = (self.0.options.name.clone(), rbc_node::VERSION.into());
        Ok(Response::new(PluginInfo { name, vendor_version }))
    }

    async fn get_plugin_capabilities(&self, _: Request<Empty>) -> Reply<PluginCapabilities> {
        let service =
            Some(plugin::Service { r#type: plugin::Type::VolumeAccessibilityConstraints.into() });
        Ok(Response::new(PluginCapabilities { capabilities: vec![plugin::Capability { service }] }))
    }

    async fn probe(&self, _: Request<Empty>) -> Reply<Empty> {
        Ok(Response::new(Empty {}))
    }
}

#[tonic::async_trait]
impl Node for Driver {
    async fn node_get_info(&self, _: Request<Empty>) -> Reply<NodeInfo> {
        let DriverOptions { name, node, volumes, .. } = &self.0.options;
        let labels = volumes.iter().map(|volume| (format!("{name}/{volume}"), "true".into()));
        let accessible_topology = Some(Topology { segments: labels.collect() });
        Ok(Response::new(NodeInfo { node_id: node.clone(), accessible_topology }))
    }

    async fn node_get_capabilities(&self, _: Request<Empty>) -> Reply<Capabilities> {
        let all = [Type::StageUnstageVolume, Type::GetVolumeStats, Type::ExpandVolume];
        let capabilities = all.map(|it| Capability { rpc: Some(Rpc { r#type: it.into() }) }).into();
        Ok(Response::new(Capabilities { capabilities }))
    }

    async fn node_stage_volume(&self, request: Request<StageRequest>) -> Reply<Empty> {
        let request = request.into_inner();
        let (handle, path) = handle_and_path(request.volume_id, request.staging_target_path)?;
        let access = Access::try_from(request.volume_capability)?;
        self.change(handle, move |it| it.stage(&path, access).map(|()| Empty {})).await
    }

    async fn node_unstage_volume(&self, request: Request<PathRequest>) -> Reply<Empty> {
        let request = request.into_inner();
        let (handle, path) = handle_and_path(request.volume_id, request.path)?;
        self.change(handle, move |it| it.unstage_from(&path).map(|()| Empty {})).await
    }

    async fn node_publish_volume(&self, request: Request<PublishRequest>) -> Reply<Empty> {
        let request = request.into_inner();
        let (handle, path) = handle_and_path(request.volume_id, request.target_path)?;
        let access = Access::try_from(request.volume_capability)?;
        let staging = PathBuf::from(given("staging path", request.staging_target_path)?);
        let of_pod = |key| request.volume_context.get(&format!("csi.storage.k8s.io/pod.{key}"));
        let pod = match ["namespace", "name", "uid"].map(|key| of_pod(key).cloned()) {
            [Some(namespace), Some(name), Some(uid)] => Some(PodId { namespace, name, uid }),
            _ => None,
        };
        let publish = move |it: &mut Volume| {
            it.publish((&staging, access), &path, request.readonly, pod).map(|()| Empty {})
        };
        self.change(handle, publish).await
    }

    async fn node_unpublish_volume(&self, request: Request<PathRequest>) -> Reply<Empty> {
        let request = request.into_inner();
        let (handle, path) = handle_and_path(request.volume_id, request.path)?;
        self.change(handle, move |it| it.unpublish(&path).map(|()| Empty {})).await
    }

    async fn node_get_volume_stats(&self, request: Request<PathRequest>) -> Reply<Statistics> {
        let request = request.into_inner();
        let (handle, path) = handle_and_path(request.volume_id, request.path)?;
        self.look(handle, move |it| Ok(Statistics { usage: it.usage(&path)? })).await
    }

    async fn node_expand_volume(&self, request: Request<ExpandRequest>) -> Reply<Expanded> {
        let request = request.into_inner();
        let (handle, path) = handle_and_path(request.volume_id, request.volume_path)?;
        let bytes = u64::try_from(request.capacity_range.unwrap_or_default().required_bytes);
        let bytes = bytes.map_err(|_| Status::out_of_range("the size is negative"))?;
        let expand = move |it: &mut Volume| it.expand(&path, bytes);
        Ok(self.change(handle, expand).await?.map(|size| Expanded { capacity_bytes: size as i64 }))
    }
}
