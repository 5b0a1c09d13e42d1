//! A volume's nodes as real processes in a temporary folder, driven through the command line.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;

use rbc_nbd::NbdClient;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use super::suite::BACKING;
use super::{
    Backing, Endorsers, Relay, Store, command_in, eventually, in_vm, own_address, program, sh,
    succeed,
};

pub(crate) struct Spec<'a> {
    /// The default is one that no other test has.
    pub(crate) name: Option<&'a str>,
    pub(crate) nodes: &'a [&'a str],
    pub(crate) mebibytes: u64,
    /// Further arguments of `rbc init`.
    pub(crate) init: &'a [&'a str],
    /// Lines to add to the configuration.
    pub(crate) settings: &'a str,
    /// The default is a file ledger in the folder.
    pub(crate) ledger: Option<&'a str>,
    /// The default is NBD.
    pub(crate) via: Option<&'a str>,
    /// Each node's network namespace and address. The default is loopback.
    pub(crate) machines: &'a [(&'a str, &'a str)],
    /// The default is the binary under test.
    pub(crate) program: Option<&'a Path>,
    /// Where to make the folder. The default is the system's place for temporary files.
    pub(crate) parent: Option<&'a Path>,
}

impl Default for Spec<'_> {
    fn default() -> Self {
        Self {
            name: None,
            nodes: &["a", "b"],
            mebibytes: 32,
            init: &[],
            settings: "",
            ledger: None,
            via: None,
            machines: &[],
            program: None,
            parent: None,
        }
    }
}

pub(crate) struct Cluster {
    pub(crate) volume: String,
    pub(crate) addresses: BTreeMap<String, String>,
    pub(crate) disk_bytes: u64,
    /// Variables for one node's commands. They override the defaults.
    pub(crate) environment: BTreeMap<(&'static str, &'static str), OsString>,
    /// The binary that commands run from now on.
    pub(crate) program: PathBuf,
    via: Option<String>,
    namespaces: BTreeMap<String, String>,
    children: BTreeMap<String, Child>,
    endorsers: Option<Endorsers>,
    store: Option<(Arc<Store>, Relay)>,
    folder: tempfile::TempDir,
}

#[derive(Debug)]
pub(crate) struct Ran {
    pub(crate) code: i32,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

impl Ran {
    pub(crate) fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr]
            .map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        Self { code: output.status.code().unwrap_or(-1), stdout, stderr }
    }

    #[track_caller]
    pub(crate) fn ok(self) -> String {
        assert_eq!(self.code, 0, "{self:?}");
        self.stdout
    }

    #[track_caller]
    pub(crate) fn fails(&self, code: i32, message: &str) {
        assert!(
            self.code == code && self.stderr.contains(message),
            "expected {code} and {message:?}: {self:?}"
        );
    }
}

impl Cluster {
    fn without_files(spec: &Spec) -> Self {
        let ip = own_address();
        let address = |nth: usize| {
            format!(
                "{}:{}",
                spec.machines.get(nth).map_or(ip.to_string(), |machine| machine.1.to_owned()),
                7400 + nth
            )
        };
        let parent = spec.parent.map_or_else(std::env::temp_dir, Path::to_owned);
        Self {
            volume: spec.name.map_or_else(|| format!("test-{:x}", ip.to_bits()), str::to_owned),
            addresses: spec
                .nodes
                .iter()
                .enumerate()
                .map(|(nth, node)| (node.to_string(), address(nth)))
                .collect(),
            disk_bytes: (spec.mebibytes << 20) * 103 / 100 + (64 << 20),
            program: spec.program.map_or_else(program, Path::to_owned),
            via: spec.via.map(str::to_owned),
            namespaces: spec
                .nodes
                .iter()
                .zip(spec.machines)
                .map(|(node, machine)| (node.to_string(), machine.0.to_owned()))
                .collect(),
            environment: BTreeMap::new(),
            children: BTreeMap::new(),
            endorsers: None,
            store: None,
            folder: tempfile::Builder::new().prefix("rbc-test-").tempdir_in(parent).unwrap(),
        }
    }

    /// The volume in an archive of `tests/released`, moved to this test's folder and address.
    pub(crate) fn unpack(archive: &Path, nodes: &[&str]) -> Self {
        let mut cluster = Self::without_files(&Spec { nodes, ..Spec::default() });
        cluster.volume = "frozen".into();
        let folder = cluster.folder.path();
        succeed(Command::new("tar").arg("-xzf").arg(archive).arg("-C").arg(folder));
        cluster.replace_in_config("@FOLDER@", folder.to_str().unwrap());
        cluster.replace_in_config("@HOST@", cluster.addresses[nodes[0]].split(':').next().unwrap());
        cluster
    }

    /// Runs `rbc init` and makes blank disks.
    pub(crate) fn create(spec: Spec) -> Self {
        let mut cluster = Self::without_files(&spec);
        let file = format!("file:{}", cluster.path("ledger").display());
        let mut init = cluster.command(spec.nodes[0]);
        let own = &match BACKING.get() {
            None => "file:ledger".to_owned(),
            Some(Backing::Nimble) => cluster.endorsers.insert(Endorsers::over(&file)).url.clone(),
            Some(Backing::Bucket(provider)) => {
                let store = Store::shared(provider);
                let (_, way) = cluster.store.insert((store.clone(), Relay::to(&store.address)));
                provider.url(&way.address, &cluster.addresses[spec.nodes[0]].replace(':', "-"))
            }
        };
        // Nothing else gets them, so the nodes have only what is sealed.
        init.envs(
            [super::Provider::S3, super::Provider::Azure].map(|it| it.credentials()).concat(),
        );
        init.args(["init", &cluster.volume, "--dir", ".", "--ledger", spec.ledger.unwrap_or(own)])
            .args(spec.init);
        init.args((!spec.machines.is_empty()).then_some("--trust-host-with=ledger,key"));
        init.args((spec.mebibytes > 0).then(|| format!("--size={}M", spec.mebibytes)));
        Ran::of(init.args(
            spec.nodes.iter().map(|node| format!("--node={node}={}", cluster.addresses[*node])),
        ))
        .ok();
        cluster.configure(if in_vm() { "timeout = 30" } else { spec.settings });
        spec.nodes.iter().for_each(|node| cluster.blank(node));
        cluster
    }

    /// The same, and then serves every node until the volume is protected.
    pub(crate) fn start(spec: Spec) -> Self {
        let (nodes, mut cluster) = (spec.nodes, Self::create(spec));
        nodes.iter().rev().for_each(|node| cluster.serve(node));
        cluster.protected(nodes[0]);
        cluster
    }

    /// Has node a add a node, which gets a blank disk and is not started.
    pub(crate) fn add_node(&mut self, name: &str, more: &[&str]) {
        let address = format!("{}:7400", own_address());
        self.rbc("a", &[&["reconfigure", "--add", &format!("{name}={address}")], more].concat())
            .ok();
        self.addresses.insert(name.to_owned(), address);
        self.blank(name);
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub(crate) fn config(&self) -> PathBuf {
        self.path(&format!("{}.toml", self.volume))
    }

    pub(crate) fn key_file(&self) -> PathBuf {
        self.config().with_extension("key")
    }

    pub(crate) fn configure(&self, lines: &str) {
        writeln!(File::options().append(true).open(self.config()).unwrap(), "{lines}").unwrap();
    }

    #[track_caller]
    pub(crate) fn replace_in_config(&self, old: &str, new: &str) {
        let text = fs::read_to_string(self.config()).unwrap();
        assert!(text.contains(old), "{text}");
        fs::write(self.config(), text.replace(old, new)).unwrap();
    }

    /// Gives `node` a configuration of its own.
    pub(crate) fn configure_node(&mut self, node: &'static str, change: impl Fn(String) -> String) {
        let own = self.path(&format!("{node}.toml"));
        fs::write(&own, change(fs::read_to_string(self.config()).unwrap())).unwrap();
        self.environment.insert((node, "RBC_CONFIG"), own.into());
    }

    pub(crate) fn disk(&self, node: &str) -> PathBuf {
        self.path(&format!("{node}.img"))
    }

    pub(crate) fn socket(&self, node: &str) -> PathBuf {
        self.path(&format!("{node}.sock"))
    }

    pub(crate) fn command(&self, node: &str) -> Command {
        let mut command = command_in(self.namespaces.get(node).map(String::as_str), &self.program);
        command.current_dir(self.folder.path()).stdin(Stdio::null());
        command
            .env("RBC_CONFIG", self.config())
            .env("RBC_RUN_DIR", self.path("run"))
            .env("RBC_NODE", node);
        let own = self.environment.iter().filter(|((name, _), _)| *name == node);
        command.envs(own.map(|((_, variable), value)| (variable, value)));
        command
    }

    pub(crate) fn rbc(&self, node: &str, arguments: &[&str]) -> Ran {
        Ran::of(self.command(node).args(arguments))
    }

    pub(crate) fn on_disk(&self, verb: &str, node: &str) -> Command {
        let via =
            self.via.clone().unwrap_or_else(|| format!("nbd:{}", self.socket(node).display()));
        let mut command = self.command(node);
        command.arg(verb).arg(self.disk(node)).args(["--via", &via]);
        command
    }

    pub(crate) fn attach(&self, node: &str, options: &[&str]) -> Ran {
        Ran::of(self.on_disk("attach", node).args(options))
    }

    pub(crate) fn serve(&mut self, node: &str) {
        self.serve_until(node, None);
        self.wait(node, "it has started", |status| !status["primary"].is_null());
    }

    /// Starts a node that may find no record, and waits until it asks for consent.
    #[track_caller]
    pub(crate) fn serve_closed(&mut self, node: &str) -> Value {
        self.serve_until(node, None);
        eventually(&format!("{node} needs consent"), || {
            let ended = self.children.get_mut(node).unwrap().try_wait().unwrap();
            assert!(ended.is_none(), "{node} has ended: {ended:?}");
            self.try_status(node).filter(|status| status["state"] == "needs-consent")
        })
    }

    /// Does not wait for the node to answer. A debug build pauses itself once it has taken `steps`.
    pub(crate) fn serve_until(&mut self, node: &str, steps: Option<&str>) {
        let log = File::options()
            .create(true)
            .append(true)
            .open(self.path(&format!("{node}.log")))
            .unwrap();
        let mut serve = self.on_disk("serve", node);
        serve.stderr(log).envs(steps.map(|steps| ("RBC_STOP_AT", steps)));
        assert!(
            self.children.insert(node.to_owned(), serve.spawn().unwrap()).is_none(),
            "{node} is running"
        );
    }

    pub(crate) fn log(&self, node: &str) -> String {
        let logs = [format!("{node}.log"), format!("run/{}@{node}/log", self.volume)];
        logs.map(|log| fs::read_to_string(self.path(&log)).unwrap_or_default()).concat()
    }

    /// Has `node` log the steps of ballots, catch-ups and offers of the key, from its next start.
    pub(crate) fn log_steps(&mut self, node: &'static str) {
        self.environment.insert((node, "RBC_LOG_LEVEL"), "debug".into());
    }

    pub(crate) fn times_logged(&self, node: &str, words: &str) -> usize {
        self.log(node).matches(words).count()
    }

    /// Waits until `node` has logged `words` at least that many `times`.
    #[track_caller]
    pub(crate) fn await_log(&self, node: &str, words: &str, times: usize) {
        eventually(&format!("{node} has logged {words:?} {times} times"), || {
            (self.times_logged(node, words) >= times).then_some(())
        });
    }

    /// Waits until a signal, or the step that it was to stop at, has stopped the node.
    #[track_caller]
    pub(crate) fn await_pause(&self, node: &str) {
        let is_paused = || self.process_field(node, "State") == "T";
        eventually(&format!("{node} has paused"), || is_paused().then_some(()));
    }

    /// Keeps the nodes from the ledger that this test has been given, or from its store.
    pub(crate) fn without_ledger(&mut self, meanwhile: impl FnOnce(&mut Self)) {
        let (ledger, away) = (self.path("ledger"), self.path("away"));
        let cut = |cluster: &Self, is_cut: bool| match &cluster.store {
            Some((_, way)) => way.set_severed(is_cut),
            None if is_cut => fs::rename(&ledger, &away).unwrap(),
            None => fs::rename(&away, &ledger).unwrap(),
        };
        cut(self, true);
        meanwhile(self);
        cut(self, false);
    }

    pub(crate) fn try_status(&self, node: &str) -> Option<Value> {
        serde_json::from_str(&self.rbc(node, &["status", "--json"]).stdout).ok()
    }

    #[track_caller]
    pub(crate) fn status(&self, node: &str) -> Value {
        serde_json::from_str(&self.rbc(node, &["status", "--json"]).ok()).unwrap()
    }

    #[track_caller]
    pub(crate) fn wait(&self, node: &str, what: &str, holds: impl Fn(&Value) -> bool) -> Value {
        eventually(&format!("on {node}, {what}"), || self.try_status(node).filter(&holds))
    }

    #[track_caller]
    pub(crate) fn state(&self, node: &str, state: &str) -> Value {
        self.wait(node, &format!("the state is {state}"), |status| status["state"] == state)
    }

    #[track_caller]
    pub(crate) fn protected(&self, node: &str) -> Value {
        self.state(node, "protected")
    }

    /// The events of `rbc history`.
    #[track_caller]
    pub(crate) fn history(&self) -> Vec<Value> {
        serde_json::from_str(&self.rbc("a", &["history", "--json"]).ok()).unwrap()
    }

    /// Those of one `kind`.
    #[track_caller]
    pub(crate) fn events(&self, kind: &str) -> Vec<Value> {
        self.history().into_iter().filter(|event| event["kind"] == kind).collect()
    }

    /// Accepts the rollback that `node` asks about, once it does.
    #[track_caller]
    pub(crate) fn consent(&self, node: &str) {
        self.state(node, "needs-consent");
        self.accept(node, "");
    }

    /// `rbc recover`, with the words of `options`.
    pub(crate) fn recover(&self, node: &str, options: &str) -> Ran {
        Ran::of(self.command(node).arg("recover").args(options.split_whitespace()))
    }

    #[track_caller]
    pub(crate) fn outage(&self, node: &str, options: &str) -> Value {
        serde_json::from_str(&self.recover(node, &format!("--json {options}")).ok()).unwrap()
    }

    /// Accepts what `rbc recover` offers now, and returns that.
    #[track_caller]
    pub(crate) fn accept(&self, node: &str, options: &str) -> Value {
        let outage = self.outage(node, options);
        let token = outage["token"].as_str().unwrap_or_else(|| panic!("no token in {outage}"));
        self.recover(node, &format!("{options} --accept-rollback {token}")).ok();
        outage
    }

    /// Waits until the status gives a reason with `words` in it.
    #[track_caller]
    pub(crate) fn reason(&self, node: &str, words: &str) -> Value {
        self.wait(node, &format!("the reason has {words:?}"), |status| {
            status["reason"].as_str().is_some_and(|reason| reason.contains(words))
        })
    }

    #[track_caller]
    pub(crate) fn device(&self, node: &str) -> String {
        self.wait(node, "there is a device", |status| status["device"].is_string())["device"]
            .as_str()
            .unwrap()
            .to_owned()
    }

    #[track_caller]
    pub(crate) fn client(&self, node: &str) -> NbdClient {
        super::newcomer::connect(self.device(node).as_ref()).unwrap()
    }

    pub(crate) fn pid(&self, node: &str) -> i32 {
        self.children.get(node).map_or_else(
            || self.status(node)["pid"].as_i64().unwrap() as i32,
            |child| child.id() as i32,
        )
    }

    pub(crate) fn signal(&self, node: &str, signal: Signal) {
        kill_process(Pid::from_raw(self.pid(node)).unwrap(), signal).unwrap();
    }

    /// A field of the process's `/proc/PID/status`.
    pub(crate) fn process_field(&self, node: &str, field: &str) -> String {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid(node))).unwrap();
        status
            .lines()
            .find_map(|line| line.strip_prefix(field)?.split_whitespace().nth(1))
            .unwrap()
            .to_owned()
    }

    /// kill -9, of all at the same moment.
    pub(crate) fn kill(&mut self, nodes: &[&str]) {
        let pids: Vec<_> =
            nodes.iter().map(|node| Pid::from_raw(self.pid(node)).unwrap()).collect();
        for signal in [Signal::STOP, Signal::KILL] {
            pids.iter().for_each(|pid| kill_process(*pid, signal).unwrap());
        }
        for node in nodes {
            self.children.remove(*node).map(|mut child| child.wait());
            // Until then one of its writes could still land, on a disk that the test has changed.
            eventually("the disk is free", || File::open(self.disk(node)).unwrap().try_lock().ok());
        }
    }

    /// SIGTERM, which must end a served node with status 0.
    #[track_caller]
    pub(crate) fn stop(&mut self, node: &str) {
        self.signal(node, Signal::TERM);
        self.signal(node, Signal::CONT);
        self.reap(node);
    }

    #[track_caller]
    pub(crate) fn detach(&mut self, node: &str) {
        self.rbc(node, &["detach"]).ok();
        if self.children.contains_key(node) {
            self.reap(node);
        }
    }

    #[track_caller]
    pub(crate) fn reap(&mut self, node: &str) {
        assert_eq!(self.exit_code(node), Some(0));
    }

    #[track_caller]
    pub(crate) fn exit_code(&mut self, node: &str) -> Option<i32> {
        let status = eventually("the node has ended", || {
            self.children.get_mut(node).unwrap().try_wait().unwrap()
        });
        self.children.remove(node);
        status.code()
    }

    /// Zeros the disk, also under a running node.
    pub(crate) fn blank(&self, node: &str) {
        let disk =
            File::options().write(true).create(true).truncate(false).open(self.disk(node)).unwrap();
        if disk.metadata().unwrap().len() == 0 {
            disk.set_len(self.disk_bytes).unwrap();
        }
        let flags = rustix::fs::FallocateFlags::PUNCH_HOLE | rustix::fs::FallocateFlags::KEEP_SIZE;
        rustix::fs::fallocate(&disk, flags, 0, self.disk_bytes).unwrap();
    }

    /// Copies the disk, as the host can at any time.
    pub(crate) fn snapshot(&self, node: &str, name: &str) -> PathBuf {
        let copy = self.path(&format!("{node}.{name}"));
        sh(&format!("cp --sparse=always {} {}", self.disk(node).display(), copy.display()));
        copy
    }

    /// Puts a snapshot back, also under a running node.
    pub(crate) fn restore(&self, node: &str, name: &str) {
        self.blank(node);
        let (from, to) = (self.path(&format!("{node}.{name}")), self.disk(node));
        sh(&format!(
            "dd if={} of={} bs=1M conv=notrunc,sparse,fsync",
            from.display(),
            to.display()
        ));
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        let nodes: Vec<_> = self.addresses.keys().cloned().collect();
        for node in &nodes {
            let child = self.children.remove(node);
            let pid = child.as_ref().map(|child| child.id() as i32);
            pid.and_then(Pid::from_raw).map(|pid| kill_process(pid, Signal::CONT));
            let status = (child.is_none() || std::thread::panicking())
                .then(|| self.try_status(node))
                .flatten();
            if std::thread::panicking() {
                eprintln!(
                    "--- {node} of {}: {}\n{}",
                    self.volume,
                    status.clone().unwrap_or_default(),
                    self.log(node)
                );
                // A long campaign's output is easily lost, and its failure may never recur.
                let kept = format!("{}/{}@{node}.log", env!("CARGO_TARGET_TMPDIR"), self.volume);
                if fs::write(&kept, self.log(node)).is_ok() {
                    eprintln!("--- kept as {kept}");
                }
            }
            // A kernel device needs an orderly stop, or it would outlive the test.
            if self.via.is_some() && self.rbc(node, &["detach", "--force"]).code == 0 {
                child.map(|mut child| child.wait());
                continue;
            }
            let pid = pid.or_else(|| Some(status?["pid"].as_i64()? as i32));
            pid.and_then(Pid::from_raw).map(|pid| kill_process(pid, Signal::KILL));
            child.map(|mut child| child.wait());
        }
        if self.via.is_some() {
            super::mount::remove_loop_devices(&self.path("run"));
        }
    }
}
