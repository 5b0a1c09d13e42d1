//! What the counter runs on: a plain disk image, or real rbc processes.

use std::fs::File;
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::bail;
use rbc_daemon::{DaemonStatus, RunDir, Via, request};
use rbc_node::State;
use rustix::process::{Pid, Signal, kill_process};

use super::program::run_program;

const VOLUME_BYTES: u64 = 32 << 20;
const DISK_BYTES: u64 = 96 << 20;
const PATIENCE: Duration = Duration::from_secs(60);

pub(super) trait Machine {
    /// The file that the host controls.
    fn disk(&self) -> PathBuf;

    /// Returns the device.
    fn boot(&mut self) -> anyhow::Result<PathBuf>;

    fn crash(&mut self) -> anyhow::Result<()>;
}

pub(super) struct PlainDisk(PathBuf);

pub(super) struct Cluster {
    folder: PathBuf,
    /// Unique, so that `/dev/rbc/NAME` of a real volume is left alone.
    volume: String,
    via: Via,
    primary: Option<Child>,
    backup: Option<Child>,
}

impl PlainDisk {
    pub(super) fn create(folder: &Path) -> anyhow::Result<Self> {
        let path = folder.join("plain.img");
        File::create(&path)?.set_len(VOLUME_BYTES)?;
        Ok(Self(path))
    }
}

impl Machine for PlainDisk {
    fn disk(&self) -> PathBuf {
        self.0.clone()
    }

    fn boot(&mut self) -> anyhow::Result<PathBuf> {
        Ok(self.disk())
    }

    /// An image has no process. Whatever is written after this is lost with the swapped file.
    fn crash(&mut self) -> anyhow::Result<()> {
        Ok(())
    }
}

impl Cluster {
    pub(super) fn create(folder: &Path, via: &Via) -> anyhow::Result<Self> {
        let volume = format!("demo-{}", std::process::id());
        let mut cluster = Self {
            folder: folder.to_owned(),
            volume,
            via: via.clone(),
            primary: None,
            backup: None,
        };
        let mut init = cluster.rbc()?;
        init.args([
            "init",
            &cluster.volume,
            "--size",
            &VOLUME_BYTES.to_string(),
            "--ledger",
            "file:ledger",
            "--dir",
            ".",
        ]);
        let ports = [TcpListener::bind("127.0.0.1:0")?, TcpListener::bind("127.0.0.1:0")?];
        for (node, port) in ["primary", "backup"].into_iter().zip(ports) {
            File::create(folder.join(node).with_extension("img"))?.set_len(DISK_BYTES)?;
            init.arg(format!("--node={node}={}", port.local_addr()?));
        }
        run_program(&mut init)?;
        cluster.backup = Some(cluster.serve("backup")?);
        Ok(cluster)
    }

    fn rbc(&self) -> anyhow::Result<Command> {
        let mut command = Command::new(std::env::current_exe()?);
        // They are meant for the user's own volumes, and some run commands.
        for (name, _) in std::env::vars_os() {
            if name.as_encoded_bytes().starts_with(b"RBC_") {
                command.env_remove(name);
            }
        }
        command
            .current_dir(&self.folder)
            .env("RBC_CONFIG", format!("{}.toml", self.volume))
            .env("RBC_RUN_DIR", "run");
        Ok(command)
    }

    fn serve(&self, node: &str) -> anyhow::Result<Child> {
        let log = File::options()
            .create(true)
            .append(true)
            .open(self.folder.join(node).with_extension("log"))?;
        let via = if node == "primary" { self.via.to_string() } else { Via::Auto.to_string() };
        let arguments = ["serve", &format!("{node}.img"), "--node", node, "--via", &via];
        Ok(self
            .rbc()?
            .args(arguments)
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(log)
            .spawn()?)
    }
}

impl Machine for Cluster {
    fn disk(&self) -> PathBuf {
        self.folder.join("primary.img")
    }

    fn boot(&mut self) -> anyhow::Result<PathBuf> {
        self.primary = Some(self.serve("primary")?);
        let run_dir = RunDir::new(&self.folder.join("run"), &self.volume, "primary");
        let deadline = Instant::now() + PATIENCE;
        loop {
            if let Ok(Ok(DaemonStatus { device: Some(device), node, .. })) =
                rbc_daemon::call(&run_dir, request::Status, Some(PATIENCE))
                && node.state == State::Protected
            {
                return Ok(device);
            }
            let has_ended = |node: &mut Child| !matches!(node.try_wait(), Ok(None));
            if self.primary.iter_mut().chain(&mut self.backup).any(has_ended)
                || Instant::now() > deadline
            {
                let logs = ["primary.log", "backup.log"]
                    .map(|log| std::fs::read_to_string(self.folder.join(log)).unwrap_or_default());
                bail!("the volume did not open:\n{}", logs.concat());
            }
            std::thread::sleep(Duration::from_millis(50));
        }
    }

    fn crash(&mut self) -> anyhow::Result<()> {
        if let Some(mut primary) = self.primary.take() {
            primary.kill()?;
            primary.wait()?;
        }
        Ok(())
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        for mut node in self.primary.take().into_iter().chain(self.backup.take()) {
            if matches!(node.try_wait(), Ok(None))
                && kill_process(Pid::from_child(&node), Signal::TERM).is_ok()
            {
                node.wait().ok();
            }
        }
    }
}
