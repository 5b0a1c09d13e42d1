//! What the Helm chart renders. `tests/kubernetes` runs it.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use crate::harness::{Cluster, Need, Ran, Spec, Suite, source};

pub(crate) fn add(suite: &mut Suite) {
    crate::tests!(suite, &[Need::Program("helm"), Need::Program("openssl")];
        the_chart_passes_lint_and_refuses_bad_values,
    );
    crate::tests!(suite, &[Need::Root, Need::Program("helm"), Need::Program("openssl")];
        rendered_settings_and_policy_run_an_attested_node,
    );
}

/// Values for `cluster`'s volume, but for where its key comes from.
fn values(cluster: &Cluster, disk: impl Fn(&str) -> String) -> Value {
    let config: toml::Table = fs::read_to_string(cluster.config()).unwrap().parse().unwrap();
    let nodes = cluster.addresses.iter();
    let nodes = nodes.map(|(node, at)| (node.clone(), json!({"address": at, "disk": disk(node)})));
    json!({"volumes": {&cluster.volume: {
        "id": config["id"], "authority": config["authority"], "ledger": "etcd://ledger.invalid:1",
        "size": "32Mi", "nodes": serde_json::Map::from_iter(nodes),
    }}})
}

fn helm(line: &str, values: &Value) -> Ran {
    let mut command = Command::new("helm");
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, values.to_string()).unwrap();
    command.args(line.split_whitespace()).arg(source("deploy/helm/rbc"));
    Ran::of(command.arg("--values").arg(file.path()))
}

fn the_chart_passes_lint_and_refuses_bad_values() {
    let cluster = Cluster::create(Spec::default());
    let mut good = values(&cluster, |_| "/dev/x".into());
    helm("template", &good).fails(1, "keySecret");
    good["volumes"][&cluster.volume]["keySecret"] = "key".into();
    good["endorsers"] = json!({"nodes": ["a", "b", "c"], "attestation": {"measurements": ["00".repeat(48)], "certs": "/certs"}});
    helm("template", &good).fails(1, "min_tcb");
    good["endorsers"]["attestation"]["min_tcb"] = "any".into();
    let rendered = helm("template", &good).ok();
    assert!(rendered.contains(r#"min_tcb = \"any\""#), "{rendered}");
    let guards = helm("template --show-only=templates/guards.yaml", &good).ok();
    assert!(!guards.contains("emptyDir:"), "a drain would refuse: {guards}");
    assert!(rendered.contains("kind: CSIDriver") && !rendered.contains("--update"));
    assert!(rendered.contains("mountPath: /run/ublksrvd") && !rendered.contains("hostPID"));
    good["volumes"][&cluster.volume]["via"] = "ublk".into();
    assert!(helm("template", &good).ok().contains("hostPID: true"));
    let mut with_user = good.clone();
    for (key, value) in [("etcdCA", "PEM"), ("etcdUser", "pg"), ("etcdPasswordSecret", "login")] {
        with_user["volumes"][&cluster.volume][key] = value.into();
    }
    let rendered = helm("template", &with_user).ok();
    assert!(rendered.contains(r#"etcd_user = \"pg\""#) && rendered.contains("path: etcd-password"));
    let mut pinned = good.clone();
    pinned["volumes"][&cluster.volume]["primary"] = "a".into();
    let rendered = helm("template", &pinned).ok();
    assert!(!rendered.contains("CSIDriver") && !rendered.contains("--move"), "{rendered}");
    good["monitoring"] = json!({"enabled": true, "labels": {"release": "metrics"}});
    good["volumes"][&cluster.volume]["snapshots"] =
        json!({"repo": "s3://b/$(HOME)", "keepDaily": 7});
    let rendered = helm("template", &good).ok();
    for line in
        ["    - name: rbc\n", "alert: RbcDamagedBlocks", "RBC_KEEP_DAILY", "s3://b/$$(HOME)"]
    {
        assert!(rendered.contains(line), "{line:?} in {rendered}");
    }
    helm("lint --strict", &good).ok();
    helm("lint --strict", &json!({})).ok();
    for (key, value, message) in [
        ("primary", json!("z"), "not among its nodes"),
        ("ledger", json!("file:x"), "ledger"),
        ("settings", json!({"timeuot": 5}), "timeuot"),
        ("etcdClientSecret", json!("client"), "etcdCA"),
        ("etcdUser", json!("pg"), "etcdPasswordSecret"),
        ("snapshots", json!({"repo": "file:/tmp"}), "repo"),
        ("sise", json!("1Gi"), "sise"),
    ] {
        let mut bad = good.clone();
        bad["volumes"][&cluster.volume][key] = value;
        helm("template", &bad).fails(1, message);
    }
    good["volumes"]["twin"] = good["volumes"][&cluster.volume].clone();
    helm("template", &good).fails(1, "metricsPort");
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
    let rendered = helm("template", &values).ok();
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
