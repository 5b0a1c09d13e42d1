//! A real Kubernetes control plane, and a stand-in for the kubelets that runs pods' own commands.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use super::network::address;
use super::{Network, command_in, eventually, source, succeed};

/// The host that the control plane runs on.
const CONTROL: &str = "ledger";

pub(crate) struct Kubernetes<'a> {
    network: &'a Network,
    servers: Vec<Child>,
    /// The running containers, by their pods' names.
    containers: BTreeMap<String, Child>,
    folder: tempfile::TempDir,
}

impl<'a> Kubernetes<'a> {
    /// `etcd` is the `HOST:PORT` of its store.
    pub(crate) fn start(network: &'a Network, etcd: &str) -> Self {
        let folder = tempfile::Builder::new().prefix("rbc-kube-").tempdir().unwrap();
        let mut this = Self { network, servers: Vec::new(), containers: BTreeMap::new(), folder };
        let ip = address(CONTROL);
        let config = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "test",
            "clusters": [{"name": "test", "cluster": {"server": format!("https://{ip}:6443"), "insecure-skip-tls-verify": true}}],
            "users": [{"name": "test", "user": {"token": "test"}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        });
        fs::write(this.path("kubeconfig"), config.to_string()).unwrap();
        fs::write(this.path("tokens"), "test,test,1,system:masters\n").unwrap();
        succeed(this.command("openssl").args(["genrsa", "-out", "accounts.key", "2048"]));
        this.launch(
            "kube-apiserver",
            &format!(
                "--etcd-servers=http://{etcd} --advertise-address={ip} --cert-dir=certs --token-auth-file=tokens \
                 --service-account-key-file=accounts.key --service-account-signing-key-file=accounts.key \
                 --service-account-issuer=https://test --service-cluster-ip-range=10.96.0.0/24 --allow-privileged \
                 --disable-admission-plugins=ServiceAccount,TaintNodesByCondition"
            ),
        );
        succeed(
            Command::new(source("scripts/image-root"))
                .arg(env!("CARGO_BIN_EXE_rbc"))
                .arg(this.path("image")),
        );
        eventually("the API server is ready", || {
            // Asking more often would take the cores that it needs to start.
            std::thread::sleep(std::time::Duration::from_millis(500));
            let ready = this.command("kubectl").args(["get", "--raw=/readyz"]).output().unwrap();
            ready.status.success().then_some(())
        });
        let client = "--kubeconfig=kubeconfig --leader-elect=false --secure-port=0";
        this.launch("kube-scheduler", client);
        this.launch(
            "kube-controller-manager",
            &format!("{client} --controllers=daemonset,persistentvolume-binder"),
        );
        this
    }

    fn launch(&mut self, program: &str, options: &str) {
        let log = File::create(self.path(&format!("{program}.log"))).unwrap();
        let server = self.command(program).args(options.split_whitespace()).stderr(log).spawn();
        self.servers.push(server.unwrap());
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// A program on the control plane's host, such as `helm` or `rbc`.
    pub(crate) fn command(&self, program: &str) -> Command {
        let mut command = command_in(Some(&self.network.namespace(CONTROL)), program);
        command.current_dir(self.folder.path()).env("HOME", self.folder.path());
        command.env("KUBECONFIG", self.path("kubeconfig"));
        command
    }

    #[track_caller]
    pub(crate) fn kubectl(&self, line: &str) -> String {
        succeed(self.command("kubectl").args(line.split_whitespace()))
    }

    #[track_caller]
    pub(crate) fn get(&self, what: &str) -> Value {
        serde_json::from_str(&self.kubectl(&format!("get {what} --output=json"))).unwrap()
    }

    #[track_caller]
    pub(crate) fn create(&self, objects: &[Value]) {
        let list = json!({"apiVersion": "v1", "kind": "List", "items": objects});
        fs::write(self.path("objects.json"), list.to_string()).unwrap();
        self.kubectl("create --validate=false --filename=objects.json");
    }

    /// Does once what the kubelets would do for the chart's pods, and returns those pods. Each that
    /// is to go is first shown to `before_stop`.
    pub(crate) fn tend(&mut self, mut before_stop: impl FnMut(&Self, &Value)) -> Vec<Value> {
        let pods = self.get("pods --selector=app.kubernetes.io/name=rbc")["items"].take();
        let pods: Vec<Value> = serde_json::from_value(pods).unwrap();
        for pod in pods.iter().filter(|pod| pod["spec"]["nodeName"].is_string()) {
            let name = text(&pod["metadata"]["name"]);
            if pod["metadata"]["deletionTimestamp"].is_string() {
                before_stop(self, pod);
                if let Some(mut container) = self.containers.remove(name) {
                    kill_process(Pid::from_child(&container), Signal::TERM).unwrap();
                    assert_eq!(container.wait().unwrap().code(), Some(0));
                }
                self.kubectl(&format!("delete pod {name} --force"));
            } else if !self.containers.contains_key(name) {
                let container = self.run(pod);
                self.containers.insert(name.to_owned(), container);
            } else if self.passes(pod, "readinessProbe") != is_ready(pod) {
                let ready = if is_ready(pod) { "False" } else { "True" };
                let status = json!({"status": {"phase": "Running", "conditions": [{"type": "Ready", "status": ready}]}});
                self.kubectl(&format!(
                    "patch pod {name} --subresource=status --type=merge --patch={status}"
                ));
            }
        }
        pods
    }

    /// A probe that only connects always passes.
    pub(crate) fn passes(&self, pod: &Value, probe: &str) -> bool {
        let container = &pod["spec"]["containers"][0];
        if let Some(words) = container[probe]["exec"]["command"].as_array() {
            return !self.exec(pod, &Vec::from_iter(words.iter().map(text))).is_empty();
        }
        let request = &container[probe]["httpGet"];
        if request.is_null() {
            return true;
        }
        let port = list(&container["ports"]).iter().find(|port| port["name"] == request["port"]);
        let (host, port) =
            (address(text(&pod["spec"]["nodeName"])), &port.unwrap()["containerPort"]);
        let url = format!("http://{host}:{port}{}", text(&request["path"]));
        let mut curl = self.command("curl");
        curl.args(["--noproxy", "*", "--fail", "--max-time", "5", &url])
            .output()
            .unwrap()
            .status
            .success()
    }

    /// As `kubectl exec` would.
    pub(crate) fn exec(&self, pod: &Value, words: &[&str]) -> String {
        let process = self.containers[text(&pod["metadata"]["name"])].id().to_string();
        let mut command = Command::new("/usr/bin/nsenter");
        command.args(["--target", &process, "--mount", "--net", "--root", "--wd"]).args(words);
        succeed(command.env_clear().envs(environment(pod)))
    }

    /// Starts the pod's container in the image's files, with its volumes and its node's network.
    fn run(&self, pod: &Value) -> Child {
        let (container, node) = (&pod["spec"]["containers"][0], text(&pod["spec"]["nodeName"]));
        let mut script =
            "set -e; mount --bind image image; mount -o remount,bind,ro image\n".to_owned();
        script += "mount -t proc proc image/proc; mount --bind /sys image/sys\n";
        for mount in list(&container["volumeMounts"]) {
            let volume =
                list(&pod["spec"]["volumes"]).iter().find(|it| it["name"] == mount["name"]);
            let folder = self.fill(node, text(&pod["metadata"]["name"]), volume.unwrap());
            script +=
                &format!("mount --bind {} image{}\n", folder.display(), text(&mount["mountPath"]));
        }
        let variables = environment(pod).into_iter().map(|(name, value)| format!("{name}={value}"));
        script += &format!(
            "exec env -i {} $(command -v chroot) image \"$@\"",
            Vec::from_iter(variables).join(" ")
        );
        let log = File::options().create(true).append(true).open(self.path(&format!("{node}.log")));
        let mut command = command_in(Some(&self.network.namespace(node)), "unshare");
        command.current_dir(self.folder.path()).args(["--mount", "sh", "-c", &script, "sh"]);
        command.args(list(&container["command"]).iter().map(text));
        command.stdin(Stdio::null()).stderr(log.unwrap()).spawn().unwrap()
    }

    /// The folder that stands for a pod's volume.
    fn fill(&self, node: &str, pod: &str, volume: &Value) -> PathBuf {
        let folder = match volume["hostPath"]["path"].as_str() {
            Some("/dev") => return "/dev".into(),
            Some(path) => self.path(&format!("{node}{path}")),
            None => self.path(&format!("{pod}/{}", text(&volume["name"]))),
        };
        fs::create_dir_all(&folder).unwrap();
        let write = |name: &str, bytes: &[u8]| {
            use std::os::unix::fs::OpenOptionsExt;
            let mode = volume["projected"]["defaultMode"].as_u64().unwrap() as u32;
            let file =
                File::options().write(true).create_new(true).mode(mode).open(folder.join(name));
            file.unwrap().write_all(bytes).unwrap();
        };
        for part in list(&volume["projected"]["sources"]) {
            if let Some(name) = part["configMap"]["name"].as_str() {
                let files = self.get(&format!("configmap {name}"));
                files["data"]
                    .as_object()
                    .unwrap()
                    .iter()
                    .for_each(|(name, it)| write(name, text(it).as_bytes()));
            }
            for item in list(&part["secret"]["items"]) {
                let template = format!(
                    r#"--output=go-template={{{{index .data "{}" | base64decode}}}}"#,
                    text(&item["key"])
                );
                let secret = succeed(self.command("kubectl").args([
                    "get",
                    "secret",
                    text(&part["secret"]["name"]),
                    &template,
                ]));
                write(text(&item["path"]), secret.as_bytes());
            }
        }
        folder
    }
}

impl Drop for Kubernetes<'_> {
    fn drop(&mut self) {
        // A kernel device needs an orderly stop, or it would outlive the test.
        for container in self.containers.values_mut() {
            for signal in [Signal::TERM, Signal::CONT] {
                kill_process(Pid::from_child(container), signal).ok();
            }
            container.wait().ok();
        }
        for server in &mut self.servers {
            server.kill().and_then(|()| server.wait()).ok();
        }
        let logs = fs::read_dir(self.folder.path()).unwrap().flatten().map(|entry| entry.path());
        for log in logs.filter(|path| {
            std::thread::panicking() && path.extension().is_some_and(|it| it == "log")
        }) {
            eprintln!("--- {}\n{}", log.display(), last_lines(&log));
        }
    }
}

pub(crate) fn is_ready(pod: &Value) -> bool {
    list(&pod["status"]["conditions"])
        .iter()
        .any(|it| it["type"] == "Ready" && it["status"] == "True")
}

fn environment(pod: &Value) -> Vec<(&str, &str)> {
    let variables = list(&pod["spec"]["containers"][0]["env"]).iter().map(|variable| {
        let field = variable["valueFrom"]["fieldRef"]["fieldPath"].as_str();
        let value = field
            .map_or(&variable["value"], |field| field.split('.').fold(pod, |it, key| &it[key]));
        (text(&variable["name"]), text(value))
    });
    variables.chain([("PATH", "/usr/bin")]).collect()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn last_lines(file: &Path) -> String {
    succeed(Command::new("tail").args(["--lines=30"]).arg(file))
}
