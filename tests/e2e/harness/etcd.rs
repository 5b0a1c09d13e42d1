//! A real etcd cluster.

use std::fs::File;
use std::path::PathBuf;
use std::process::{Child, Command};

use super::{command_in, eventually, own_address, succeed};

pub(crate) struct Etcd {
    pub(crate) endpoints: Vec<String>,
    members: Vec<Option<Child>>,
    namespace: Option<String>,
    tls: bool,
    checks_clients: bool,
    folder: tempfile::TempDir,
}

impl Etcd {
    /// With `tls`, clients need the certificate in [`Etcd::file`]. `host` is a namespace and an
    /// address in it.
    pub(crate) fn start(size: usize, tls: bool, host: Option<(&str, &str)>) -> Self {
        let ip = host.map_or_else(|| own_address().to_string(), |host| host.1.to_owned());
        let mut etcd = Self {
            endpoints: (0..size).map(|nth| format!("{ip}:{}", 2400 + nth)).collect(),
            members: Vec::new(),
            namespace: host.map(|host| host.0.to_owned()),
            tls,
            checks_clients: tls,
            folder: tempfile::Builder::new().prefix("rbc-etcd-").tempdir().unwrap(),
        };
        if tls {
            etcd.make_certificates(&ip);
        }
        etcd.launch();
        etcd
    }

    /// Restarts every member, to accept the clients of one more authority.
    pub(crate) fn trust(&mut self, pem: &str) {
        (0..self.members.len()).for_each(|member| self.kill(member));
        let known = std::fs::read_to_string(self.file("ca.pem")).unwrap();
        std::fs::write(self.file("ca.pem"), known + pem).unwrap();
        self.launch();
    }

    /// Restarts every member, with TLS as before but without client certificates.
    pub(crate) fn let_anyone_in(&mut self) {
        (0..self.members.len()).for_each(|member| self.kill(member));
        self.checks_clients = false;
        self.launch();
    }

    /// Turns authentication on, with one user beside root who may use rbc's keys.
    pub(crate) fn demand_login(&self, user: &str, password: &str) {
        for line in [
            &format!("user add {user}:{password}"),
            "role add rbc",
            "role grant-permission rbc --prefix=true readwrite rbc/",
            &format!("user grant-role {user} rbc"),
            "user add root:root",
            "user grant-role root root",
            "auth enable",
        ] {
            succeed(self.control().args(line.split(' ')));
        }
    }

    /// Fills it until it raises NOSPACE, with values that are quick to get rid of.
    pub(crate) fn fill(&self) {
        std::fs::write(self.file("ballast"), vec![b'x'; 1 << 20]).unwrap();
        eventually("etcd is full", || {
            let ballast = File::open(self.file("ballast")).unwrap();
            let said =
                self.control().args(["put", "ballast"]).stdin(ballast).output().unwrap().stderr;
            String::from_utf8_lossy(&said).contains("space exceeded").then_some(())
        });
    }

    pub(crate) fn make_room(&self) {
        let deleted = succeed(self.control().args(["del", "ballast", "--write-out=json"]));
        let deleted: serde_json::Value = serde_json::from_str(&deleted).unwrap();
        succeed(self.control().args([
            "compact",
            "--physical",
            &deleted["header"]["revision"].to_string(),
        ]));
        succeed(self.control().arg("defrag"));
        succeed(self.control().args(["alarm", "disarm"]));
    }

    pub(crate) fn snapshot(&self, name: &str) {
        succeed(self.control().args(["snapshot", "save", name]));
    }

    /// Puts a snapshot back, as the host can. The cluster has one member.
    pub(crate) fn restore(&mut self, name: &str) {
        self.kill(0);
        std::fs::remove_dir_all(self.file("m0.etcd")).unwrap();
        let peer = format!("http://{}:2500", self.endpoints[0].split(':').next().unwrap());
        let mut restore = self.control();
        restore.args([
            "snapshot",
            "restore",
            name,
            "--name=m0",
            &format!("--initial-cluster=m0={peer}"),
        ]);
        succeed(restore.arg(format!("--initial-advertise-peer-urls={peer}")));
        self.launch();
    }

    /// Starts afresh, without any key. The cluster has one member.
    pub(crate) fn empty(&mut self) {
        self.kill(0);
        std::fs::remove_dir_all(self.file("m0.etcd")).unwrap();
        self.launch();
    }

    fn launch(&mut self) {
        let (size, tls) = (self.endpoints.len(), self.tls);
        let ip = self.endpoints[0].split(':').next().unwrap().to_owned();
        self.members.clear();
        let peer = |nth: usize| format!("http://{ip}:{}", 2500 + nth);
        let peers: Vec<_> = (0..size).map(|nth| format!("m{nth}={}", peer(nth))).collect();
        for nth in 0..size {
            let mut command = command_in(self.namespace.as_deref(), "etcd");
            let client = self.client_url(nth);
            command
                .current_dir(self.folder.path())
                .stderr(File::create(self.file(&format!("m{nth}.log"))).unwrap());
            command.args(["--name", &format!("m{nth}"), "--initial-cluster", &peers.join(",")]);
            command.args([
                "--listen-peer-urls",
                &peer(nth),
                "--initial-advertise-peer-urls",
                &peer(nth),
            ]);
            command.arg(format!("--quota-backend-bytes={}", 64 << 20));
            command.arg("--bcrypt-cost=4");
            command.args(["--listen-client-urls", &client, "--advertise-client-urls", &client]);
            command.args(["--cert-file=etcd.pem", "--key-file=etcd.key"].iter().filter(|_| tls));
            command.args(
                ["--trusted-ca-file=ca.pem", "--client-cert-auth"]
                    .iter()
                    .filter(|_| self.checks_clients),
            );
            self.members.push(Some(command.spawn().unwrap()));
        }
        eventually("etcd is up", || {
            self.control()
                .args(["endpoint", "health"])
                .output()
                .unwrap()
                .status
                .success()
                .then_some(())
        });
    }

    pub(crate) fn url(&self) -> String {
        format!("etcd://{}", self.endpoints.join(","))
    }

    /// `ca.pem`, `client.pem` or `client.key`.
    pub(crate) fn file(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// `etcdctl`, for the members that run.
    pub(crate) fn control(&self) -> Command {
        let running = (0..self.members.len()).filter(|nth| self.members[*nth].is_some());
        let urls: Vec<_> = running.map(|nth| self.client_url(nth)).collect();
        let mut command = command_in(self.namespace.as_deref(), "etcdctl");
        command.current_dir(self.folder.path()).env("ETCDCTL_API", "3").args([
            "--dial-timeout=1s",
            "--endpoints",
            &urls.join(","),
        ]);
        command.args(
            ["--cacert=ca.pem", "--cert=client.pem", "--key=client.key"]
                .iter()
                .filter(|_| self.tls),
        );
        command
    }

    pub(crate) fn kill_leader(&mut self) {
        let leader = eventually("etcd has a leader", || {
            let output =
                self.control().args(["endpoint", "status", "--write-out=json"]).output().unwrap();
            let members: Vec<serde_json::Value> = serde_json::from_slice(&output.stdout).ok()?;
            let leader = members.iter().find(|member| {
                member["Status"]["leader"] == member["Status"]["header"]["member_id"]
            })?;
            (0..self.members.len()).find(|nth| leader["Endpoint"] == self.client_url(*nth))
        });
        self.kill(leader);
    }

    pub(crate) fn kill(&mut self, member: usize) {
        if let Some(mut child) = self.members[member].take() {
            child.kill().unwrap();
            child.wait().unwrap();
        }
    }

    fn client_url(&self, member: usize) -> String {
        format!("{}://{}", if self.tls { "https" } else { "http" }, self.endpoints[member])
    }

    fn make_certificates(&self, ip: &str) {
        let leaf = format!(
            "-CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:{ip}"
        );
        for (name, options) in [("ca", ""), ("etcd", &leaf), ("client", &leaf)] {
            let line = format!(
                "req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN={name} -keyout {name}.key -out {name}.pem {options}"
            );
            succeed(
                Command::new("openssl")
                    .current_dir(self.folder.path())
                    .args(line.split_whitespace()),
            );
        }
    }
}

impl Drop for Etcd {
    fn drop(&mut self) {
        (0..self.members.len()).for_each(|member| self.kill(member));
    }
}
