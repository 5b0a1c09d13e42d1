//! What the kubelet's calls do to one volume. Each can be repeated, also after a crash in its middle.

use std::path::{Path, PathBuf};

use anyhow::{anyhow, ensure};
use rbc_daemon::request::{Grow, IsBlank};
use rbc_types::BLOCK_BYTES;
use tonic::Status;

use super::access::Access;
use super::file_system;
use super::local_node::LocalNode;
use super::shared::Shared;
use super::staging::{Note, Staging, Target};
use crate::api::PodId;
use crate::proto::statistics::Usage;

const DEAD: &str = "the device behind this pod's volume has ended; the pod must be replaced";

pub(super) struct Volume {
    node: LocalNode,
    file: PathBuf,
    note: Note,
}

impl Volume {
    pub(super) fn find(driver: &Shared, handle: &str) -> anyhow::Result<Self> {
        let unknown = || Status::not_found(format!("{handle:?} is no rbc volume's NAME:ID"));
        let node = LocalNode::of(handle, &driver.options.run_root, &driver.options.node);
        let (node, file) = (node.ok_or_else(unknown)?, driver.notes.join(handle));
        Ok(Self { node, note: Note::read(&file)?, file })
    }

    fn save(&mut self) -> anyhow::Result<()> {
        self.note.write(&self.file)
    }

    /// With its device, if that still works.
    fn staged(&self) -> Option<(Staging, PathBuf)> {
        let staging =
            self.note.staging.clone().filter(|it| self.node.is_reserved_by(&it.holder))?;
        staging.device.clone().map(|device| (staging, device))
    }

    pub(super) fn stage(&mut self, path: &Path, access: Access) -> anyhow::Result<()> {
        let is_there =
            |it: &Staging| it.access == Access::Block || file_system::is_mounted(&it.path);
        if let Some((staging, _)) = self.staged().filter(|it| is_there(&it.0)) {
            let other = || Status::already_exists("it is staged here already, in another way");
            ensure!(staging.path == path && staging.access == access, other());
            return Ok(());
        }
        self.unstage()?;
        let holder = format!("{} (staging {:016x})", self.node.holder_prefix(), getrandom::u64()?);
        let mut staging = Staging { holder, path: path.into(), access, device: None };
        self.note.staging = Some(staging.clone());
        self.save()?;
        match self.prepare(&staging) {
            Ok(device) => staging.device = Some(device),
            // The kubelet does not unstage what has failed.
            Err(error) => return self.unstage().and(Err(error)),
        }
        self.note.staging = Some(staging);
        self.save()
    }

    fn prepare(&self, Staging { holder, path, access, .. }: &Staging) -> anyhow::Result<PathBuf> {
        let (device, name) = (self.node.reserve(holder)?, &self.node.name);
        if let Access::Mount { kind, options } = access {
            // Another volume's device may have got the name of one that has ended.
            let pinned = std::fs::File::open(&device)?;
            // What the kernel has cached counts as data too.
            pinned.sync_all()?;
            let is_blank = self.node.ask(IsBlank)?;
            ensure!(self.node.is_reserved_by(holder), "the device has ended meanwhile");
            if is_blank {
                tracing::info!(
                    event = "formatting",
                    "volume {name:?} is new, and gets a file system"
                );
                file_system::make(&device, kind.as_deref())?;
            }
            file_system::mount(&device, path, kind.as_deref(), options)?;
        }
        tracing::info!(event = "staged", "volume {name:?} is staged on {}", device.display());
        Ok(device)
    }

    fn unstage(&mut self) -> anyhow::Result<()> {
        if let Some(staging) = self.note.staging.take() {
            file_system::unmount(&staging.path)?;
        }
        self.node.release();
        self.save()
    }

    /// Whether a call has been cut short, which the kubelet may never repeat or undo. It is also true during a call.
    pub(super) fn is_untidy(&self) -> bool {
        self.has_half_staging() || self.note.targets.keys().any(|it| !file_system::is_mounted(it))
    }

    fn has_half_staging(&self) -> bool {
        match &self.note.staging {
            Some(staging) => staging.device.is_none(),
            None => self.node.holder().is_some(),
        }
    }

    pub(super) fn tidy(&mut self) -> anyhow::Result<()> {
        let unmounted = self.note.targets.extract_if(.., |path, _| !file_system::is_mounted(path));
        // The kubelet cannot remove a pod's folder while one of these is in it.
        unmounted.for_each(|(path, _)| drop(file_system::remove(&path)));
        if self.has_half_staging() { self.unstage() } else { self.save() }
    }

    pub(super) fn unstage_from(&mut self, path: &Path) -> anyhow::Result<()> {
        let Some(staging) = self.note.staging.as_ref().filter(|it| it.path == path) else {
            return Ok(());
        };
        let is_used = self.note.targets.values().any(|it| it.holder == staging.holder);
        ensure!(!is_used, Status::failed_precondition("a pod still has the volume"));
        self.unstage()
    }

    pub(super) fn publish(
        &mut self,
        (staging_path, access): (&Path, Access),
        path: &Path,
        is_read_only: bool,
        pod: Option<PodId>,
    ) -> anyhow::Result<()> {
        if let Some(target) = self.note.targets.get(path) {
            // Its containers would keep the dead mount, whatever is put in its place. After a final
            // error the kubelet would forget that mount, and never undo it.
            ensure!(self.node.is_reserved_by(&target.holder), Status::unavailable(DEAD));
            let other = || Status::already_exists("it is published there already, in another way");
            ensure!(target.is_read_only == is_read_only, other());
            if file_system::is_mounted(path) {
                // The last call may have ended between its two steps.
                return if is_read_only { file_system::make_read_only(path) } else { Ok(()) };
            }
        }
        // The kubelet does not stage anew for a pod that follows another closely.
        self.stage(staging_path, access)?;
        let (Staging { holder, access, .. }, device) = self.staged().ok_or(anyhow!(DEAD))?;
        self.note.targets.insert(path.into(), Target { holder, is_read_only, pod });
        self.save()?;
        let source = if access == Access::Block { &device } else { staging_path };
        file_system::bind(source, path, is_read_only)
            .or_else(|it| self.unpublish(path).and(Err(it)))
    }

    pub(super) fn unpublish(&mut self, path: &Path) -> anyhow::Result<()> {
        file_system::unmount(path)?;
        file_system::remove(path)?;
        self.note.targets.remove(path).map_or(Ok(()), |_| self.save())
    }

    /// The staging and the device behind `path`.
    fn behind(&self, path: &Path) -> anyhow::Result<(Staging, PathBuf)> {
        let staging = self.note.staging.iter().filter(|it| it.path == path).map(|it| &it.holder);
        let holder = staging.chain(self.note.targets.get(path).map(|it| &it.holder)).next();
        let holder = holder.ok_or(Status::not_found("the volume is not at that path"))?;
        self.staged().filter(|it| it.0.holder == *holder).ok_or(anyhow!(DEAD))
    }

    pub(super) fn usage(&self, path: &Path) -> anyhow::Result<Vec<Usage>> {
        let (staging, device) = self.behind(path)?;
        Ok(file_system::usage(if staging.access == Access::Block { &device } else { path })?)
    }

    /// Grows the volume to at least `bytes`, and its file system. Returns the size.
    pub(super) fn expand(&self, path: &Path, bytes: u64) -> anyhow::Result<u64> {
        let (staging, device) = self.behind(path)?;
        // After any other error the kubelet would start no pod with this volume until it has grown.
        let refusal = |error| Status::failed_precondition(format!("{error:#}")).into();
        self.grow(&staging, &device, bytes).map_err(refusal)
    }

    fn grow(&self, staging: &Staging, device: &Path, bytes: u64) -> anyhow::Result<u64> {
        if file_system::size_of(device)? < bytes {
            let known = self.node.status()?.node.size.unwrap_or(0);
            self.node.ask(Grow { blocks: Some(bytes.max(known).div_ceil(BLOCK_BYTES)) })?;
        }
        let size = file_system::size_of(device)?;
        ensure!(
            size >= bytes,
            "the volume has grown, but ublk cannot show that before Linux 6.16; delete rbc's pod on this node, which restarts the application"
        );
        if staging.access != Access::Block {
            file_system::grow(device, &staging.path)?;
        }
        Ok(size)
    }

    /// The pods whose device has ended.
    pub(super) fn stranded(&self) -> Vec<PodId> {
        let dead = self.note.targets.values().filter(|it| !self.node.is_reserved_by(&it.holder));
        dead.filter_map(|it| it.pod.clone()).collect()
    }
}
