//! What no call of the kubelet's asks for. A device that has ended never works again (R7), so the pods
//! that have it are replaced. And what a call that was cut short has left is undone.

use std::fs;
use std::time::Duration;

use reqwest::StatusCode;
use tokio::task::spawn_blocking;

use super::shared::Driver;
use super::volume::Volume;
use crate::api::{Api, PodId, code_of};

const INTERVAL: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_secs(5);

pub(super) async fn watch(driver: Driver, api: Option<Api>) {
    if api.is_none() {
        tracing::warn!("this is no pod, so pods whose device ends are not replaced");
    }
    let mut handled = Vec::new();
    loop {
        tokio::time::sleep(INTERVAL).await;
        let looked = driver.clone();
        let Ok((stranded, untidy)) = spawn_blocking(move || survey(&looked)).await else { return };
        for handle in untidy {
            driver.change(handle, Volume::tidy).await.ok();
        }
        let Some(api) = &api else { continue };
        handled.retain(|pod| stranded.contains(pod));
        for pod in stranded {
            if handled.contains(&pod) {
                continue;
            }
            match replace(api, &pod).await {
                Err(error) if code_of(&error) != Some(StatusCode::NOT_FOUND) => {
                    tracing::error!("cannot delete pod {}/{}: {error:#}", pod.namespace, pod.name);
                    tokio::time::sleep(RETRY).await;
                }
                _ => handled.push(pod),
            }
        }
    }
}

/// The pods whose device has ended, and the volumes to tidy. A note that cannot be read fails the kubelet's calls too.
fn survey(Driver(driver): &Driver) -> (Vec<PodId>, Vec<String>) {
    let (mut stranded, mut untidy) = (Vec::new(), Vec::new());
    for file in fs::read_dir(&driver.notes).into_iter().flatten().flatten() {
        let handle = file.file_name().to_string_lossy().into_owned();
        let is_idle = || !driver.busy.lock().contains(&handle);
        let was_idle = is_idle();
        let Ok(volume) = Volume::find(driver, &handle) else { continue };
        stranded.extend(volume.stranded());
        if was_idle && volume.is_untidy() && is_idle() {
            untidy.push(handle);
        }
    }
    (stranded, untidy)
}

async fn replace(api: &Api, id @ PodId { namespace, name, .. }: &PodId) -> anyhow::Result<()> {
    let pod = api.pod(id).await?;
    if pod.metadata.id != *id || pod.is_leaving() {
        return Ok(());
    } else if pod.metadata.controller().is_none() {
        tracing::error!(
            event = "pod_stranded",
            "the device of pod {namespace}/{name} has ended, and no controller would replace that pod; delete it and create it again"
        );
        return Ok(());
    }
    api.delete(id).await?;
    tracing::warn!(
        event = "pod_deleted",
        "pod {namespace}/{name} is deleted, since its device has ended"
    );
    Ok(())
}
