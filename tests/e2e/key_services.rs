//! Keys that another program guards.

use std::fs;
use std::process::Command;

use crate::harness::{Cluster, Model, Need, Spec, Suite, Swtpm, succeed};

pub(crate) fn add(suite: &mut Suite) {
    crate::tests!(suite, &[]; a_key_command_may_print_base64);
    crate::tests!(suite, &[Need::Program("swtpm"), Need::Program("tpm2"), Need::Program("systemd-creds")];
        a_key_that_is_sealed_to_a_tpm_opens_only_there_and_after_the_same_boot,
    );
}

fn single() -> Cluster {
    let cluster = Cluster::create(Spec { nodes: &["a"], ..Spec::default() });
    fs::rename(cluster.key_file(), cluster.path("kept")).unwrap();
    cluster
}

fn a_key_command_may_print_base64() {
    let cluster = single();
    let raw = "tr -d '\\n' <kept | tr a-f A-F | basenc --base16 -d | base64";
    for command in ["base64 kept", "base64 -w0 kept", raw] {
        cluster.rbc("a", &["authority", "--key-command", command]).ok();
    }
    let wrong = "head -c 32 /dev/zero | base64";
    cluster.rbc("a", &["authority", "--key-command", wrong]).fails(2, "is the wrong key");
    let key = succeed(Command::new("sh").args(["-c", raw]).current_dir(cluster.path("")));
    // By itself, one key in five reads as an assignment, which succeeds.
    let mistaken = cluster.rbc("a", &["authority", "--key-command", &format!("exec {key}")]);
    mistaken.fails(1, "the key command failed");
    assert!(!mistaken.stderr.contains(&key[..20]), "{mistaken:?}");
    let wrapped = succeed(Command::new("base64").arg(cluster.path("kept")));
    let told = cluster.rbc("a", &["authority", "--key-command=base64 kept >&2; false"]);
    assert!(told.stderr.contains("hidden") && !told.stderr.contains(&wrapped[..20]), "{told:?}");
}

fn a_key_that_is_sealed_to_a_tpm_opens_only_there_and_after_the_same_boot() {
    let (mut cluster, mut model) = (single(), Model::new());
    let [own, other] = ["own", "other"].map(|name| Swtpm::start(cluster.path(name)));
    let (kept, sealed) = (cluster.path("kept"), cluster.path("pg.key"));
    let mut seal = Command::new("systemd-creds");
    seal.args([
        "encrypt",
        "--with-key=tpm2",
        "--tpm2-pcrs=2+4+9+11+12+13",
        "--tpm2-device",
        &own.name(),
    ]);
    succeed(seal.args([&kept, &sealed]));
    let key = fs::read_to_string(&kept).unwrap();
    assert!(!fs::read_to_string(&sealed).unwrap().contains(key.trim()));
    fs::remove_file(kept).unwrap();

    let unseal = |tpm: &Swtpm| {
        format!(
            "--key-command=systemd-creds decrypt --tpm2-device={} {}",
            tpm.name(),
            sealed.display()
        )
    };
    cluster.attach("a", &[&unseal(&other)]).fails(1, "the key command failed");
    cluster.attach("a", &[&unseal(&own)]).ok();
    model.fill(&mut cluster.client("a"));
    cluster.detach("a");
    cluster.attach("a", &[&unseal(&own)]).ok();
    model.check(&mut cluster.client("a"));
    cluster.detach("a");
    own.tool(&format!("pcrextend 11:sha256={}", "11".repeat(32)));
    cluster.attach("a", &[&unseal(&own)]).fails(1, "the key command failed");
}
