//! A repository of snapshots in a folder, and the commands that use it.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use rbc_nbd::NbdClient;
use serde_json::Value;

use super::{Cluster, Ran, eventually, program};

pub(crate) struct Repo {
    pub(crate) url: String,
    /// For every command.
    pub(crate) variables: Vec<(&'static str, String)>,
    folder: tempfile::TempDir,
}

/// A command in the background, which is killed when this is dropped.
pub(crate) struct Background(pub(crate) Child);

impl Background {
    pub(crate) fn start(command: &mut Command) -> Self {
        Self(command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap())
    }

    pub(crate) fn finish(mut self) -> Ran {
        let status = eventually("the command has ended", || self.0.try_wait().unwrap());
        let stdout = std::io::read_to_string(self.0.stdout.take().unwrap()).unwrap();
        let stderr = std::io::read_to_string(self.0.stderr.take().unwrap()).unwrap();
        Ran { code: status.code().unwrap_or(-1), stdout, stderr }
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).ok();
    }
}

pub(crate) fn noise(seed: u64, bytes: usize) -> Vec<u8> {
    let mut data = vec![0; bytes];
    fastrand::Rng::with_seed(seed).fill(&mut data);
    data
}

/// All of the volume.
pub(crate) fn contents(client: &mut NbdClient) -> Vec<u8> {
    let (size, step) = (client.size(), 4 << 20);
    let read = |at: u64| client.read(at, (size - at).min(step) as u32).unwrap();
    Vec::from_iter((0..size).step_by(step as usize).map(read)).concat()
}

/// All that is beneath `folder`.
pub(crate) fn files(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    paths.flat_map(|path| if path.is_dir() { files(&path) } else { vec![path] }).collect()
}

impl Repo {
    pub(crate) fn new() -> Self {
        let folder = tempfile::Builder::new().prefix("rbc-test-").tempdir().unwrap();
        let url = format!("file:{}/the repo", folder.path().display());
        Self { url, variables: Vec::new(), folder }
    }

    /// For a file beside it.
    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub(crate) fn folder(&self) -> PathBuf {
        self.path("the repo")
    }

    pub(crate) fn bytes(&self) -> u64 {
        files(&self.folder()).iter().filter_map(|file| Some(file.metadata().ok()?.len())).sum()
    }

    fn complete(&self, mut command: Command, words: &str) -> Command {
        command.arg("snapshot").args(words.split_whitespace()).args(["--repo", &self.url]);
        command.envs(self.variables.clone());
        command
    }

    /// `rbc snapshot WORDS` on a node's machine.
    pub(crate) fn command(&self, cluster: &Cluster, node: &str, words: &str) -> Command {
        self.complete(cluster.command(node), words)
    }

    pub(crate) fn run(&self, cluster: &Cluster, words: &str) -> Ran {
        Ran::of(&mut self.command(cluster, "a", words))
    }

    /// The same on a machine that has only this `key`.
    pub(crate) fn run_elsewhere(&self, key: &Path, words: &str) -> Ran {
        let mut command = Command::new(program());
        command.env_clear().current_dir(self.folder.path()).stdin(fs::File::open(key).unwrap());
        Ran::of(self.complete(command, words).arg("--source-key=-"))
    }

    /// Returns the ID.
    #[track_caller]
    pub(crate) fn create(&self, cluster: &Cluster, node: &str) -> String {
        Ran::of(&mut self.command(cluster, node, "create")).ok().trim_end().to_owned()
    }

    #[track_caller]
    pub(crate) fn list(&self, cluster: &Cluster) -> Vec<Value> {
        serde_json::from_str(&self.run(cluster, "list --json").ok()).unwrap()
    }

    #[track_caller]
    pub(crate) fn ids(&self, cluster: &Cluster) -> Vec<String> {
        self.list(cluster).iter().map(|it| it["id"].as_str().unwrap().to_owned()).collect()
    }

    #[track_caller]
    pub(crate) fn export(&self, source: &Cluster, id: &str) -> Vec<u8> {
        self.run_elsewhere(&source.key_file(), &format!("export {id} --to image")).ok();
        fs::read(self.path("image"))
            .inspect(|_| fs::remove_file(self.path("image")).unwrap())
            .unwrap()
    }

    /// Into node a of `target`. `words` begin with the ID.
    pub(crate) fn restore(&self, source: &Cluster, target: &Cluster, words: &str) -> Command {
        let mut command = self.command(target, "a", &format!("restore {words}"));
        command.arg("--source-key").arg(source.key_file());
        if words.starts_with("latest") {
            command.arg("--source-config").arg(source.config());
        }
        command
    }
}
