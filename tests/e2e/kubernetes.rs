//! The Helm chart.

use std::fs;
use std::process::Command;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::harness::kubernetes::{Kubernetes, is_ready};
use crate::harness::network::{MACHINES, address};
use crate::harness::{
    Cluster, Etcd, LoopDisk, Mount, Need, Network, Ran, Spec, Suite, eventually, sh, source,
};

pub(crate) fn add(suite: &mut Suite) {
    crate::tests!(suite, &[Need::Program("helm"), Need::Program("openssl")];
        the_chart_passes_lint_and_refuses_bad_values,
    );
    crate::tests!(suite, &[Need::Root, Need::Program("helm"), Need::Program("openssl")];
        rendered_settings_and_policy_run_an_attested_node,
    );
    let programs = ["helm", "kubectl", "kube-apiserver", "etcd", "ip", "curl"].map(Need::Program);
    crate::tests!(suite, &[&programs[..], &[Need::Loop, Need::Quiet]].concat();
        a_claim_binds_and_an_update_waits_for_each_copy,
    );
}

/// Values for `cluster`'s volume, but for where its key comes from.
fn values(cluster: &Cluster, disk: impl Fn(&str) -> String) -> Value {
    let config: toml::Table = fs::read_to_string(cluster.config()).unwrap().parse().unwrap();
    let nodes = cluster.addresses.iter();
    let nodes = nodes.map(|(node, at)| (node.clone(), json!({"address": at, "disk": disk(node)})));
    json!({"volumes": {&cluster.volume: {
        "id": config["id"], "authority": config["authority"], "ledger": "etcd://ledger.invalid:1",
        "size": "32Mi", "primary": "a", "nodes": serde_json::Map::from_iter(nodes),
    }}})
}

fn helm(mut command: Command, line: &str, values: &Value) -> Ran {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, values.to_string()).unwrap();
    command.args(line.split_whitespace()).arg(source("deploy/helm/rbc"));
    Ran::of(command.arg("--values").arg(file.path()))
}

fn the_chart_passes_lint_and_refuses_bad_values() {
    let cluster = Cluster::create(Spec::default());
    let mut good = values(&cluster, |_| "/dev/x".into());
    let run = |line, values: &Value| helm(Command::new("helm"), line, values);
    run("template", &good).fails(1, "keySecret");
    good["volumes"][&cluster.volume]["keySecret"] = "key".into();
    good["endorsers"] = json!({"nodes": ["a", "b", "c"], "attestation": {"measurements": ["00".repeat(48)], "certs": "/certs"}});
    run("template", &good).fails(1, "min_tcb");
    good["endorsers"]["attestation"]["min_tcb"] = "any".into();
    let rendered = run("template", &good).ok();
    assert!(
        rendered.contains(r#"min_tcb = \"any\""#) && !rendered.contains("type: RollingUpdate"),
        "{rendered}"
    );
    assert!(rendered.contains("mountPath: /run/ublksrvd") && !rendered.contains("hostPID"));
    good["volumes"][&cluster.volume]["via"] = "ublk".into();
    assert!(run("template", &good).ok().contains("hostPID: true"));
    let mut with_user = good.clone();
    for (key, value) in [("etcdCA", "PEM"), ("etcdUser", "pg"), ("etcdPasswordSecret", "login")] {
        with_user["volumes"][&cluster.volume][key] = value.into();
    }
    let rendered = run("template", &with_user).ok();
    assert!(rendered.contains(r#"etcd_user = \"pg\""#) && rendered.contains("path: etcd-password"));
    run("lint --strict", &good).ok();
    run("lint --strict", &json!({})).ok();
    for (key, value, message) in [
        ("primary", json!("z"), "not among its nodes"),
        ("ledger", json!("file:x"), "ledger"),
        ("settings", json!({"timeuot": 5}), "timeuot"),
        ("etcdClientSecret", json!("client"), "etcdCA"),
        ("etcdUser", json!("pg"), "etcdPasswordSecret"),
        ("sise", json!("1Gi"), "sise"),
    ] {
        let mut bad = good.clone();
        bad["volumes"][&cluster.volume][key] = value;
        run("template", &bad).fails(1, message);
    }
    good["volumes"]["twin"] = good["volumes"][&cluster.volume].clone();
    run("template", &good).fails(1, "metricsPort");
}

fn rendered_settings_and_policy_run_an_attested_node() {
    let (mut cluster, measurement) =
        crate::attestation::attested(Spec { nodes: &["a"], ..Spec::default() });
    let mut values = values(&cluster, |_| "/dev/it's \"odd\" <é>".into());
    let volume = &mut values["volumes"][&cluster.volume];
    volume["settings"] =
        json!({"timeout": 2.5, "cache": 134_217_728, "buffer": "8M", "etcd_compact": false});
    let (short, long) = ("11".repeat(32), "22".repeat(48));
    volume["attestation"] = json!({
        "measurements": [measurement], "vmpl": 0,
        "min_tcb": {"milan": {"snp": 24}, "tdx": {"evaluation": 19, "allow": ["OutOfDate"]}},
        "paravisors": [long], "mitigations": {"turin": [0, 3]}, "metadata_url": "http://127.0.0.1:1",
        "azure": [{"pcr2": short, "pcr4": short, "pcr9": short, "pcr11": short, "pcr12": short, "pcr13": short}],
        "tdx": [{"mrtd": long, "rtmr0": long, "rtmr1": long, "rtmr2": long}],
        "test_root": "signer/ark.pem", "test_signer": "signer",
    });
    let rendered = helm(Command::new("helm"), "template", &values).ok();
    assert!(!rendered.contains("secret"), "{rendered}");
    let text = rendered.lines().find_map(|line| line.split_once(".toml: ")).unwrap().1;
    let text: String = serde_json::from_str(text).unwrap();
    let config: toml::Table = text.parse().unwrap();
    assert_eq!(config["disks"]["a"].as_str(), Some("/dev/it's \"odd\" <é>"));

    // Only what this machine lacks is changed.
    let text = text.replace("etcd://ledger.invalid:1", "file:ledger");
    let own = crate::harness::own_address().to_string();
    fs::write(cluster.config(), text.replace("0.0.0.0", &own)).unwrap();
    cluster.serve_until("a", None);
    cluster.rbc("operator", &["provision", "a", "--wait", "60"]).ok();
    assert_eq!(cluster.protected("a")["attestation"], "test-root");
}

fn node(name: &str, pool: &str) -> Value {
    let room = json!({"cpu": "4", "memory": "8Gi", "pods": "10"});
    json!({
        "apiVersion": "v1", "kind": "Node",
        "metadata": {"name": name, "labels": {"kubernetes.io/hostname": name, "kubernetes.io/os": "linux", "pool": pool}},
        "spec": {"taints": [{"key": "confidential", "effect": "NoSchedule"}]},
        "status": {"capacity": room, "allocatable": room},
    })
}

fn of_the_volume(mut pods: Vec<Value>) -> Vec<Value> {
    pods.retain(|pod| pod["spec"]["containers"][0]["name"] == "rbc");
    pods
}

fn a_claim_binds_and_an_update_waits_for_each_copy() {
    let network = Network::new();
    let [a, b, control] = MACHINES.map(|host| (network.namespace(host), address(host)));
    let etcd = Etcd::start(1, false, Some((&control.0, &control.1)));
    let machines = [(&*a.0, &*a.1), (&*b.0, &*b.1)];
    let mut kube = Kubernetes::start(&network, &etcd.endpoints[0]);
    kube.create(&[node("a", "confidential"), node("b", "confidential"), node("c", "confidential")]);
    let tolerations = json!([{"key": "confidential", "operator": "Exists"}]);
    let mut values = json!({
        "nodeSelector": {"pool": "confidential"}, "tolerations": tolerations, "endorsers": {"nodes": ["a", "b"]},
    });
    helm(kube.command("helm"), "install test", &values).ok();
    let ledger = eventually("the endorsers take a ledger", || {
        kube.tend(|_, _| ());
        let mut init = kube.command(env!("CARGO_BIN_EXE_rbc"));
        init.args([
            "ledger",
            "init",
            "--store",
            &etcd.url(),
            "--key=operator",
            "--vouch",
            "--force",
        ]);
        let ran = Ran::of(init.args([&a, &b].map(|host| format!("--endorser={}:7500", host.1))));
        (ran.code == 0).then(|| ran.stdout.trim().to_owned())
    });

    let cluster =
        Cluster::create(Spec { ledger: Some(&ledger), machines: &machines, ..Spec::default() });
    let disks = ["a", "b"].map(|node| LoopDisk::over(&cluster.disk(node)));
    // Dropped before the disks that its pods use.
    let mut kube = kube;
    let key = cluster.config().with_extension("key");
    kube.kubectl(&format!("create secret generic key --from-file={}", key.display()));

    values["volumes"] =
        self::values(&cluster, |node| disks[usize::from(node == "b")].0.clone())["volumes"].take();
    let volume = &mut values["volumes"][&cluster.volume];
    (volume["ledger"], volume["keySecret"]) = (ledger.into(), "key".into());
    let notes = helm(kube.command("helm"), "upgrade test", &values).ok();
    assert!(notes.contains("Whoever can read Secrets"), "{notes}");
    let pods = eventually("both pods are ready", || {
        Some(of_the_volume(kube.tend(|_, _| ())))
            .filter(|pods| pods.len() == 2 && pods.iter().all(is_ready))
    });
    assert!(pods.iter().all(|pod| kube.passes(pod, "livenessProbe")));

    let class = format!("test-{}", cluster.volume);
    kube.create(&[
        json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "data"}, "spec": {
            "storageClassName": class, "accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "32Mi"}}}}),
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "database"}, "spec": {
            "tolerations": tolerations, "containers": [{"name": "main", "image": "none"}],
            "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]}}),
    ]);
    let placed = eventually("the claim's pod has a node", || {
        kube.get("pod database")["spec"]["nodeName"].as_str().map(str::to_owned)
    });
    let bound = kube.get(&format!("pv {class}-a"));
    assert_eq!((placed.as_str(), &bound["spec"]["claimRef"]["name"]), ("a", &json!("data")));
    let device = bound["spec"]["local"]["path"].as_str().unwrap();
    sh(&format!("mkfs.ext4 -q {device}"));
    let mount = Mount::new(device, cluster.path("mnt"));
    let rows = "committed\n".repeat(1 << 20);
    fs::write(mount.0.join("rows"), &rows).unwrap();
    drop(mount);

    // At this rate a new pod scrubs for seconds, during which the other must be left alone.
    values["volumes"][&cluster.volume]["settings"] = json!({"scrub_rate": "2M"});
    assert!(helm(kube.command("helm"), "upgrade test", &values).ok().contains("No running pod"));
    eventually("the controller has acted on the change", || {
        let sets = kube.get("daemonsets");
        kube.tend(|_, pod| panic!("{pod} is replaced by default"));
        let is_seen =
            |set: &Value| set["status"]["observedGeneration"] == set["metadata"]["generation"];
        sets["items"].as_array().unwrap().iter().all(is_seen).then_some(())
    });
    values["updateStrategy"] = "RollingUpdate".into();
    helm(kube.command("helm"), "upgrade test", &values).ok();
    let (mut stopped, mut longest_wait) = (Vec::<Instant>::new(), Duration::ZERO);
    eventually("both pods are replaced", || {
        let pods = kube.tend(|kube, pod| {
            let status: Value =
                serde_json::from_str(&kube.exec(pod, &["rbc", "status", "--json"])).unwrap();
            assert_eq!(status["safe_to_stop"], true, "{status}");
            longest_wait = stopped.last().map_or(longest_wait, Instant::elapsed);
            stopped.push(Instant::now());
        });
        let pods = of_the_volume(pods);
        let is_new = |pod: &Value| pod["metadata"]["labels"]["pod-template-generation"] == "3";
        (pods.len() == 2 && pods.iter().all(|pod| is_new(pod) && is_ready(pod))).then_some(())
    });
    assert!(stopped.len() == 2 && longest_wait > Duration::from_secs(2), "{stopped:?}");
    let mount = Mount::new(device, cluster.path("mnt"));
    assert!(fs::read_to_string(mount.0.join("rows")).unwrap() == rows);
}
