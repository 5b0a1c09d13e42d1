//! Real endorser processes, and the Nimble ledger over them.

use std::fs::{self, File};
use std::net::TcpStream;
use std::path::PathBuf;
use std::process::{Child, Command};

use rustix::process::{Pid, Signal, kill_process};

use super::{Ran, eventually, own_address};

pub(crate) struct Endorsers {
    /// Empty until there is a ledger.
    pub(crate) url: String,
    /// The processes, in the order in which they were started.
    processes: Vec<(String, Option<Child>)>,
    folder: tempfile::TempDir,
}

impl Endorsers {
    pub(crate) fn new() -> Self {
        let folder = tempfile::Builder::new().prefix("rbc-endorsers-").tempdir().unwrap();
        Self { url: String::new(), processes: Vec::new(), folder }
    }

    /// Three endorsers, with a ledger over `store`.
    pub(crate) fn over(store: &str) -> Self {
        let mut this = Self::new();
        let named = this.start_three(&[]);
        this.url = this
            .ledger(&format!("init --store {store} --key key --vouch {named}"))
            .ok()
            .trim()
            .into();
        this
    }

    /// Returns the options that name them.
    pub(crate) fn start_three(&mut self, options: &[&str]) -> String {
        Vec::from_iter((0..3).map(|_| self.add(options))).join(" ")
    }

    /// Starts one more, and returns the option that names it.
    pub(crate) fn add(&mut self, options: &[&str]) -> String {
        self.processes.push((format!("{}:7500", own_address()), None));
        self.start(self.processes.len() - 1, options);
        format!("--endorser {}", self.address(self.processes.len() - 1))
    }

    pub(crate) fn start(&mut self, nth: usize, options: &[&str]) {
        let (address, mut command) = (self.address(nth).to_owned(), self.command());
        command.args(["endorser", "--listen", &address]).args(options);
        let log = File::create(self.path(&format!("{nth}.log"))).unwrap();
        self.processes[nth].1 = Some(command.stderr(log).spawn().unwrap());
        eventually("the endorser offers a key", || {
            self.offered_key(nth).and(TcpStream::connect(&address).ok())
        });
    }

    pub(crate) fn kill(&mut self, nth: usize) {
        if let Some(mut process) = self.processes[nth].1.take() {
            process.kill().and_then(|()| process.wait()).unwrap();
        }
    }

    pub(crate) fn signal(&self, nth: usize, signal: Signal) {
        kill_process(Pid::from_child(self.processes[nth].1.as_ref().unwrap()), signal).unwrap();
    }

    pub(crate) fn address(&self, nth: usize) -> &str {
        &self.processes[nth].0
    }

    /// Restarts the first three, which forget everything, and returns the options that name them.
    pub(crate) fn restart_three(&mut self) -> String {
        let restart = |nth| {
            self.kill(nth);
            self.start(nth, &[]);
            format!("--endorser {}", self.address(nth))
        };
        Vec::from_iter((0..3).map(restart)).join(" ")
    }

    /// Consents to a new identity over what the store has now. Returns the old URL.
    pub(crate) fn refound(&mut self, named: &str) -> String {
        let survey = self.ledger("refound").ok();
        let token = survey.split_whitespace().last().unwrap();
        let consent = format!("refound --key key --vouch {named} --accept-rollback {token}");
        let new = self.ledger(&consent).ok().trim().to_owned();
        std::mem::replace(&mut self.url, new)
    }

    /// The last key in its log.
    pub(crate) fn offered_key(&self, nth: usize) -> Option<String> {
        let log = fs::read_to_string(self.path(&format!("{nth}.log"))).unwrap();
        Some(log.rsplit_once("offers the key ")?.1.get(..64)?.to_owned())
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// `rbc ledger`, with the words of `line`.
    pub(crate) fn ledger_command(&self, line: &str) -> Command {
        let mut command = self.command();
        command.arg("ledger").args(line.split_whitespace());
        command.args((!self.url.is_empty()).then(|| format!("--ledger={}", self.url)));
        command
    }

    pub(crate) fn ledger(&self, line: &str) -> Ran {
        Ran::of(&mut self.ledger_command(line))
    }

    pub(crate) fn status(&self) -> serde_json::Value {
        let ran = self.ledger("status --json");
        let status: serde_json::Value = serde_json::from_str(&ran.stdout).unwrap();
        assert_eq!(ran.code, if status["state"] == "unavailable" { 3 } else { 0 }, "{ran:?}");
        status
    }

    pub(crate) fn command(&self) -> Command {
        let mut command = Command::new(super::program());
        command.current_dir(self.folder.path()).env("RBC_RUN_DIR", self.path("run"));
        command.envs(
            [super::Provider::S3, super::Provider::Azure].map(|it| it.credentials()).concat(),
        );
        command
    }
}

impl Drop for Endorsers {
    fn drop(&mut self) {
        (0..self.processes.len()).for_each(|nth| self.kill(nth));
    }
}
