//! One node's folder in the run directory.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use rbc_types::Identity;

use crate::holders::claim_when_free;

/// `RUN_DIR/VOLUME@NODE`, so that several nodes and volumes can share a run directory.
#[derive(Clone, Debug)]
pub struct RunDir(PathBuf);

impl RunDir {
    pub fn new(root: &Path, volume: &str, node: &str) -> Self {
        Self(root.join(format!("{volume}@{node}")))
    }

    /// Those in `root` in which a node runs, or may for all that this user can see, in order.
    pub fn running_in(root: &Path) -> io::Result<Vec<Self>> {
        let mut found = Vec::new();
        match fs::read_dir(root) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            entries => {
                entries?.try_for_each(|entry| entry.map(|it| found.push(Self(it.path()))))?
            }
        }
        let is_hidden = |it: &Self| {
            fs::read_dir(&it.0).is_err_and(|it| it.kind() == io::ErrorKind::PermissionDenied)
        };
        found.retain(|it| it.names().is_some() && (it.is_locked() || is_hidden(it)));
        found.sort_by(|a, b| a.0.cmp(&b.0));
        Ok(found)
    }

    /// The volume's and the node's.
    pub fn names(&self) -> Option<(&str, &str)> {
        self.0.file_name()?.to_str()?.split_once('@')
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Where a node that was started in the background logs.
    pub fn log(&self) -> PathBuf {
        self.0.join("log")
    }

    pub(crate) fn control_socket(&self) -> PathBuf {
        self.0.join("control")
    }

    /// Creates the folder, and returns it by its canonical path.
    pub fn create(&self) -> io::Result<Self> {
        self.0.parent().map(fs::create_dir_all).transpose()?;
        DirBuilder::new().recursive(true).mode(0o700).create(&self.0)?;
        Ok(Self(self.0.canonicalize()?))
    }

    /// Whether a process runs as this node.
    pub fn is_locked(&self) -> bool {
        let file = File::open(self.0.join("lock"));
        file.is_ok_and(|file| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)))
    }

    /// Who has reserved the device. That means nothing unless [a node runs](Self::is_locked).
    pub fn reservation(&self) -> Option<String> {
        fs::read_to_string(self.0.join("reservation")).ok()
    }

    pub(crate) fn reserve(&self, holder: &str) -> io::Result<()> {
        fs::write(self.0.join("reservation"), holder)
    }

    pub fn end_reservation(&self) {
        fs::remove_file(self.0.join("reservation")).ok();
    }

    /// Notes which process holds the lock now, and returns the one that held it before.
    pub(crate) fn succeed(&self, identity: Identity) -> Option<Identity> {
        let file = self.0.join("identity");
        let before = fs::read(&file).ok().and_then(|bytes| bytes.try_into().ok());
        // Without it, the next start may only wait longer than it need.
        fs::write(file, identity.0).ok();
        before.map(Identity)
    }

    /// Claims this node until the file is closed. `None` if another process has.
    pub async fn lock(&self) -> io::Result<Option<File>> {
        let file = File::create(self.0.join("lock"))?;
        Ok(claim_when_free(|| Ok(file.try_lock()?)).await?.map(|()| file))
    }
}
