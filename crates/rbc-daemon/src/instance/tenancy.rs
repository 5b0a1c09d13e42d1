//! How a switchover gets the device away from its users.

use std::sync::Weak;

use async_trait::async_trait;
use rbc_node::{Tenant, Vacancy};

use super::{Instance, InstanceState};

const STOPPING: &str = "the node is stopping";

pub(crate) struct Tenancy(pub(crate) Weak<Instance>);

#[async_trait]
impl Tenant for Tenancy {
    async fn user(&self) -> Option<String> {
        self.0.upgrade()?.user().await
    }

    async fn move_in(&self) -> Result<(), String> {
        let instance = self.0.upgrade().ok_or(STOPPING)?;
        // An error of an earlier term says nothing of this one.
        instance.state.lock().device_error = None;
        instance.changed.notify();
        let outcome = || match &*instance.state.lock() {
            InstanceState { device: Some(_), .. } => Some(Ok(())),
            InstanceState { device_error: Some(error), .. } => Some(Err(error.clone())),
            InstanceState { stopping, .. } => stopping.then(|| Err(STOPPING.into())),
        };
        let replaced = "it was replaced at once";
        let volume = instance.node()?.volume().ok_or(replaced)?;
        tokio::select! {
            biased;
            () = volume.failed() => Err(replaced.into()),
            outcome = instance.changed.wait_for(outcome) => outcome,
        }
    }

    async fn vacate(&self) -> Result<Vacancy, String> {
        let instance = self.0.upgrade().ok_or(STOPPING)?;
        let gate = instance.gate.clone().lock_owned().await;
        let has_command = instance.options.commands.on_demote.is_some();
        let in_use = |user: String| match has_command {
            true => format!("although the primary's --on-demote command has run, {user}"),
            false => format!("on the primary, {user}. Or have `rbc serve --on-demote` do that"),
        };
        if instance.state.lock().stopping {
            return Err(STOPPING.into());
        } else if !has_command {
            instance.check_unused().await.map_err(in_use)?;
        }
        let vacated = match instance.hooks.demote().await {
            Ok(()) => instance.withdraw_device().await.map_err(in_use),
            Err(error) => Err(format!("on the primary, {error}")),
        };
        let kept =
            Some(instance.state.lock()).filter(|it| !it.stopping).and_then(|it| it.device.clone());
        if let Some(device) = kept {
            instance.hooks.promote(device).await;
        }
        vacated.map(|()| Box::new(gate) as Vacancy)
    }
}
