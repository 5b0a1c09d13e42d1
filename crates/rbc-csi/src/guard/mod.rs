//! The guard of one machine, which lets a drain or an update go on only when the volumes and the
//! ledger can do without it.
//!
//! A drain ignores the pods of DaemonSets, but evicts the guard and waits for it to end. A disruption
//! budget lets only one guard be away, and a drained machine has none until it is uncordoned.

mod machine;
mod options;
mod release;

use std::pin::pin;
use std::time::Duration;

use anyhow::{Context, ensure};
use reqwest::StatusCode;
use serde_json::Value;
use tokio::time::sleep;

use self::machine::Leave;
pub use self::options::GuardOptions;
use self::release::Release;
use crate::api::{Api, code_of};

const DRAIN_INTERVAL: Duration = Duration::from_secs(2);
const INTERVAL: Duration = Duration::from_secs(10);
const LASTING: [StatusCode; 3] =
    [StatusCode::UNAUTHORIZED, StatusCode::FORBIDDEN, StatusCode::NOT_FOUND];

/// Runs until SIGTERM or SIGINT and, on a node that is being drained, until that may reboot.
pub async fn guard(options: GuardOptions) -> anyhow::Result<()> {
    let mut signalled = pin!(rbc_daemon::stop_signal()?);
    let api = Api::of_this_pod()?.context("the guard runs only in a pod; install the chart")?;
    let mut said = String::new();
    let mut say = |what: &str, error: anyhow::Error| {
        let line = format!("the {what} waits: {error:#}");
        if line != said {
            tracing::warn!(event = "waiting", "{line}");
        }
        said = line;
    };
    let mut is_ready = false;
    loop {
        if !is_ready {
            is_ready = report_ready(&api, &options).await.map_err(|it| say("guard", it)).is_ok();
        } else if options.updates {
            update(&api, &options).await.unwrap_or_else(|error| say("update", error));
        }
        tokio::select! {
            () = &mut signalled => break,
            () = sleep(INTERVAL) => {}
        }
    }
    while let Err(error) = drain(&api, &options).await {
        say("drain", error);
        sleep(DRAIN_INTERVAL).await;
    }
    Ok(())
}

async fn is_cordoned(api: &Api, options: &GuardOptions) -> anyhow::Result<bool> {
    let node: Value = api.get(&["api", "v1", "nodes", &options.node], "").await?;
    Ok(node["spec"]["unschedulable"] == true)
}

/// A guard that tolerates the cordon must not make a drained machine count for the budget.
async fn report_ready(api: &Api, options: &GuardOptions) -> anyhow::Result<()> {
    ensure!(!is_cordoned(api, options).await?, "this node is cordoned");
    Ok(std::fs::write(&options.ready_file, "")?)
}

async fn drain(api: &Api, options: &GuardOptions) -> anyhow::Result<()> {
    let expected = match is_cordoned(api, options).await {
        Ok(false) => return Ok(()),
        Ok(true) => {
            let release = Release::look(api, options).await?;
            release.check_none_is_stopping()?;
            release.running_here()
        }
        // The release is uninstalled, the node deleted or the token too old. What runs here can still be asked.
        Err(error) if code_of(&error).is_some_and(|code| LASTING.contains(&code)) => {
            Default::default()
        }
        Err(error) => return Err(error),
    };
    machine::make_way(options, expected, Leave::NoPrimary).await?;
    tracing::info!(event = "drained", "this machine can reboot now");
    Ok(())
}

/// Replaces this machine's outdated pods, if it is its turn.
async fn update(api: &Api, options: &GuardOptions) -> anyhow::Result<()> {
    let release = Release::look(api, options).await?;
    let (idle, running): (Vec<_>, Vec<_>) = release.outdated_here().partition(|it| it.is_waiting());
    // One that cannot start has nothing to lose, and would hold up the update that mends it.
    let outdated = if idle.is_empty() { &running } else { &idle };
    if idle.is_empty() && !running.is_empty() {
        release.check_turn()?;
        let volumes = running.iter().filter_map(|pod| release::volume_of(pod)).collect();
        machine::make_way(options, release.running_here(), Leave::PrimariesInUse(volumes)).await?;
        // That may have taken long.
        Release::look(api, options).await?.check_turn()?;
    }
    for pod in outdated {
        api.delete(&pod.metadata.id).await?;
        tracing::info!(
            event = "pod_deleted",
            "the outdated pod {} is deleted",
            pod.metadata.id.name
        );
    }
    Ok(())
}
