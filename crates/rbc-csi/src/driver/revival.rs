//! A device that has ended never works again (R7), so the pods that have it are replaced.

use std::fs;
use std::time::Duration;

use reqwest::StatusCode;

use super::shared::Driver;
use super::volume::Volume;
use crate::api::{Api, PodId, code_of};

const INTERVAL: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_secs(5);

pub(super) async fn watch(driver: Driver, api: Option<Api>) {
    let Some(api) = api else {
        return tracing::warn!("this is no pod, so pods whose device ends are not replaced");
    };
    let mut handled = Vec::new();
    loop {
        let stranded = stranded(&driver);
        handled.retain(|pod| stranded.contains(pod));
        for pod in stranded {
            if handled.contains(&pod) {
                continue;
            }
            match replace(&api, &pod).await {
                Err(error) if code_of(&error) != Some(StatusCode::NOT_FOUND) => {
                    tracing::error!("cannot delete pod {}/{}: {error:#}", pod.namespace, pod.name);
                    tokio::time::sleep(RETRY).await;
                }
                _ => handled.push(pod),
            }
        }
        tokio::time::sleep(INTERVAL).await;
    }
}

/// It reads only small files in memory, and a note that it cannot read fails the kubelet's calls too.
fn stranded(Driver(driver): &Driver) -> Vec<PodId> {
    let files = fs::read_dir(&driver.notes).into_iter().flatten().flatten();
    let volumes = files.filter_map(|file| Volume::find(driver, file.file_name().to_str()?).ok());
    volumes.flat_map(|volume| volume.stranded()).collect()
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
