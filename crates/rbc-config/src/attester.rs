//! What a node's report states, and what it demands of the others'.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use rbc_attest::{Attester, Certificates, Policy};
use rbc_crypto::sha256;
use serde_json::{Value, json};

use crate::access::Access;
use crate::config::Config;
use crate::error::usage;
use crate::policy::{AttestationConfig, alone_in};
use crate::text::read_text;

/// From the endorsers' policy, or from a volume's configuration, which it returns too.
pub fn read_policy(file: &Path) -> anyhow::Result<(Policy, Option<Config>)> {
    let text = read_text("policy", file)?;
    if let Some(policy) = alone_in(file, &text)? {
        return Ok((policy, None));
    }
    let config = Config::parse(std::path::absolute(file).map_err(usage)?, &text)?;
    Ok((config.policy_table()?.policy(file)?, Some(config)))
}

impl Config {
    fn policy_table(&self) -> anyhow::Result<&AttestationConfig> {
        let lacks =
            || usage(format!("{} has no [attestation] table; add one", self.path.display()));
        self.attestation.as_ref().ok_or_else(lacks)
    }

    /// What a node states, and measures where it can.
    pub fn fingerprint(&self) -> anyhow::Result<[u8; 32]> {
        let table = self.policy_table()?;
        Ok(fingerprint(self, &Access::read(self)?, table, &table.policy(&self.path)?.test_roots))
    }
}

/// `None` if the configuration has no policy.
pub(crate) fn attester(config: &Config, ledger: &Access) -> anyhow::Result<Option<Arc<Attester>>> {
    let Some(table) = &config.attestation else { return Ok(None) };
    let policy = table.policy(&config.path)?;
    Ok(Some(Arc::new(Attester {
        configuration: fingerprint(config, ledger, table, &policy.test_roots),
        subject: config.pin().volume.0,
        source: table.source(&config.path),
        policy,
    })))
}

/// Covers each setting that a host could change to steal the key or to weaken a promise. Nodes of
/// different releases compare it, so it follows `docs/internals/format.md` for good.
fn fingerprint(
    config: &Config,
    ledger: &Access,
    table: &AttestationConfig,
    test_roots: &Certificates,
) -> [u8; 32] {
    let minimums = table.snp.minimum_tcb.iter().flatten().map(|(generation, tcb)| {
        (generation.to_string(), [tcb.fmc, tcb.bootloader, tcb.tee, tcb.snp, tcb.microcode])
    });
    let mut settings = json!([
        "rbc/1 configuration",
        config.name,
        config.pin().authority,
        config.ledger.to_string(),
        ledger.authority.as_deref().unwrap_or_default(),
        config.blocks_on_backup_loss(),
        Vec::from_iter(table.pins.measurements.iter().map(hex::encode)),
        Vec::from_iter(minimums),
        table.vmpl(),
        Vec::from_iter(table.pins.host_data.iter().map(hex::encode)),
        hex::encode(test_roots.to_der()),
    ]);
    settings.as_array_mut().expect("it is one").extend(further_rules(table));
    sha256(settings.to_string().as_bytes()).0
}

/// `None` for a policy that says no more than the launch measurements and the TCB of raw SEV-SNP.
fn further_rules(AttestationConfig { pins, snp, tdx, .. }: &AttestationConfig) -> Option<Value> {
    fn list<T: Into<Value>>(items: impl IntoIterator<Item = T>) -> Value {
        items.into_iter().collect()
    }
    let azure = pins.azure.iter().map(|image| {
        list(image.0.iter().map(|(number, value)| json!([number, hex::encode(value)])))
    });
    let floor = tdx
        .iter()
        .filter(|_| snp.minimum_tcb.is_some())
        .map(|floor| json!([floor.evaluation, list(floor.allow.iter().map(ToString::to_string))]));
    let protections = BTreeSet::from_iter(snp.protections.iter().map(ToString::to_string));
    let rules = [
        list(pins.paravisors.iter().map(hex::encode)),
        list(pins.paravisor_signers.iter().map(hex::encode)),
        list(azure),
        list(pins.tdx.iter().map(|image| list(image.named().map(|(_, it)| hex::encode(it))))),
        list(floor),
        list(snp.chips.iter().map(hex::encode)),
        list(snp.providers.iter().cloned()),
        list(protections),
        list(
            snp.mitigations.iter().map(|(generation, bits)| json!([generation.to_string(), bits])),
        ),
    ];
    rules.iter().any(|rule| *rule != json!([])).then(|| list(rules))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn text() -> String {
        let [id, authority, one, two] = [("01", 16), ("02", 32), ("aa", 48), ("bb", 48)]
            .map(|(byte, count)| byte.repeat(count));
        format!(
            "name = 'v'\nid = '{id}'\nauthority = '{authority}'\nledger = 'etcd://l:1'\nnodes.a = 'a:1'\n\
             [attestation]\nmeasurements = ['{one}', '{two}']\nmin_tcb.milan = {{ snp = 24 }}\n"
        )
    }

    fn fingerprint(text: &str) -> [u8; 32] {
        Config::parse("/v.toml".into(), text).unwrap().fingerprint().unwrap()
    }

    #[test]
    fn the_fingerprint_is_as_documented() {
        let [authority, one, two] =
            [("02", 32), ("aa", 48), ("bb", 48)].map(|(byte, count)| byte.repeat(count));
        let documented = format!(
            r#"["rbc/1 configuration","v","{authority}","etcd://l:1","",false,["{one}","{two}"],[["Milan",[0,0,0,24,0]]],0,[],""]"#
        );
        assert_eq!(fingerprint(&text()), sha256(documented.as_bytes()).0);
        let any = text().replace(".milan = { snp = 24 }", " = 'Any'");
        let documented = documented.replace(r#"["Milan",[0,0,0,24,0]]"#, "");
        assert_eq!(fingerprint(&any), sha256(documented.as_bytes()).0);
    }

    #[test]
    fn the_fingerprint_follows_what_guards_the_key_and_not_how_it_is_written() {
        let (text, nodes) = (text(), "nodes.a");
        for same in [
            format!("\u{feff}{}", text.replace('\n', "\r\n\r\n")),
            text.replace("aaaa", "BBBB").replace("bbbb", "aaaa").replace("milan", "Milan"),
            text.replace(nodes, "cache = '1G'\nkey_file = 'k'\nnodes.b"),
            format!("{text}vmpl = 0\ncerts = 'here'"),
        ] {
            assert_eq!(fingerprint(&same), fingerprint(&text), "{same}");
        }
        for other in [
            text.replace("'v'", "'w'"),
            text.replace("0202", "0303"),
            text.replace("l:1", "m:1"),
            text.replace("bbbb", "cccc"),
            text.replace("24", "23"),
            text.replace(nodes, "on_backup_loss = 'block'\nnodes.a"),
            format!("{text}vmpl = 1"),
            format!("{text}host_data = '{}'", "00".repeat(32)),
        ] {
            assert_ne!(fingerprint(&other), fingerprint(&text), "{other}");
        }
    }

    #[test]
    fn the_fingerprint_covers_all_of_etcds_authorities() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let text = format!("etcd_ca = {:?}\n{}", file.path(), text());
        let with = |authorities: &str| {
            std::fs::write(file.path(), authorities).unwrap();
            fingerprint(&text)
        };
        assert_eq!(with("one\nline\n"), with("\u{feff}one \r\n\r\nline"));
        assert_ne!(with("one"), with(&format!("one{}two", "\n".repeat((1 << 20) - 6))));
        std::fs::write(file.path(), "\n".repeat(2 << 20)).unwrap();
        let config = Config::parse("/v.toml".into(), &text).unwrap();
        assert!(Access::read(&config).err().unwrap().to_string().contains("over the limit"));
    }

    #[test]
    fn the_fingerprint_covers_a_buckets_endpoint_and_authority() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let text = format!("bucket_ca = {:?}\n{}", file.path(), text());
        let with = |endpoint: &str, authority: &str| {
            std::fs::write(file.path(), authority).unwrap();
            fingerprint(&text.replace("etcd://l:1", &format!("s3://b?endpoint=https://{endpoint}")))
        };
        assert_eq!(with("h", "one"), with("H:443/", "one\r\n"));
        assert!(with("h", "one") != with("i", "one") && with("h", "one") != with("h", "two"));
    }

    #[test]
    fn a_mistake_in_the_policy_is_named() {
        for (from, to, message) in [
            ("measurements", "measurement", "unknown field `measurement`"),
            ("measurements = [", "host_data = [", "is not 64 hex digits"),
            ("measurements = [", "measurements = []\n#", "allows no node"),
            ("measurements", "#", "it pins no image"),
            ("milan", "rome", "is not milan, genoa or turin"),
            ("snp", "ucode", "unknown field `ucode`"),
            ("min_tcb", "min_tcb.MILAN = { snp = 1 }\nmin_tcb", "given twice"),
            ("min_tcb", "#", "missing field `min_tcb`; it must name the oldest firmware"),
            ("{ snp = 24 }", "{}", "must name the oldest firmware"),
            (".milan = { snp = 24 }", " = {}", "must name the oldest firmware"),
            (".milan = { snp = 24 }", " = 'all'", "must name the oldest firmware"),
            ("min_tcb", "vmpl = 4\nmin_tcb", "from 0 to 3"),
        ] {
            let error = Config::parse("/v.toml".into(), &text().replace(from, to)).err().unwrap();
            assert!(error.to_string().contains(message), "{error}");
        }
    }

    /// With every key that another platform or machine needs, as `policy_table` writes them.
    fn mixed() -> String {
        let [short, long, chip] = [32, 48, 64].map(|count| move |byte: &str| byte.repeat(count));
        let pcrs =
            [2, 4, 9, 11, 12, 13].map(|it| format!("pcr{it} = \"{}\"", short(&format!("{it:02}"))));
        let tdx = ["mrtd", "rtmr0", "rtmr1", "rtmr2"].into_iter().zip(["d0", "d1", "d2", "d3"]);
        let tdx = Vec::from_iter(tdx.map(|(name, byte)| format!("{name} = \"{}\"", long(byte))));
        format!(
            r#"{}[attestation]
paravisors = ["{}"]
paravisor_signers = ["{}"]
min_tcb.turin = {{ fmc = 1, bootloader = 2, tee = 3, snp = 4, microcode = 5 }}
min_tcb.tdx = {{ evaluation = 19, allow = ["OutOfDate"] }}
chips = ["{}"]
vlek_providers = ["cloud"]
protections = ["alias_check", "no_smt"]
mitigations.turin = [0, 3]

[[attestation.azure]]
{}

[[attestation.tdx]]
{}"#,
            text().split("[attestation]").next().unwrap(),
            long("a1"),
            long("a2"),
            chip("c1"),
            pcrs.join("\n"),
            tdx.join("\n")
        )
    }

    #[test]
    fn a_policy_is_written_as_it_is_read() {
        let config = Config::parse("/v.toml".into(), &mixed()).unwrap();
        let table = crate::policy_table(&config.attestation.unwrap().policy(&config.path).unwrap());
        assert_eq!(table, mixed()[mixed().find("[attestation]").unwrap()..]);
    }

    #[test]
    fn the_fingerprint_of_a_mixed_policy_is_as_documented() {
        let [authority, four, nine, eleven, twelve, thirteen] =
            ["02", "04", "09", "11", "12", "13"].map(|byte| byte.repeat(32));
        let [a1, a2, d0, d1, d2, d3] = ["a1", "a2", "d0", "d1", "d2", "d3"].map(|it| it.repeat(48));
        let chip = "c1".repeat(64);
        let documented = format!(
            r#"["rbc/1 configuration","v","{authority}","etcd://l:1","",false,[],[["Turin",[1,2,3,4,5]]],0,[],"",
            [["{a1}"],["{a2}"],[[[2,"{authority}"],[4,"{four}"],[9,"{nine}"],[11,"{eleven}"],[12,"{twelve}"],[13,"{thirteen}"]]],
            [["{d0}","{d1}","{d2}","{d3}"]],[[19,["OutOfDate"]]],["{chip}"],["cloud"],["alias_check","no_smt"],[["Turin",9]]]]"#
        );
        let documented = String::from_iter(documented.lines().map(str::trim));
        assert_eq!(fingerprint(&mixed()), sha256(documented.as_bytes()).0);
        for same in [
            mixed().replace("pcr4", "PCR4").replace("OutOfDate", "outofdate").replace("d1", "D1"),
            mixed().replace("[[attestation.tdx]]", "[attestation.tdx]").replace("[0, 3]", "[3, 0]"),
            mixed().replace("chips", "metadata_url = 'HTTP://127.0.0.1:9/'\nchips"),
        ] {
            assert_eq!(fingerprint(&same), fingerprint(&mixed()), "{same}");
        }
    }

    #[test]
    fn a_policy_that_cannot_tell_a_stranger_is_refused_by_name() {
        let (zeros, all) = (|count| "00".repeat(count), mixed());
        let without = |table: &str| {
            let parts = all.split("\n\n").filter(|part| !part.starts_with(table));
            Vec::from_iter(parts).join("\n\n")
        };
        let mut cases = vec![
            (without("[[attestation.azure]]"), "a paravisor runs any guest".to_owned()),
            (all.replace("paravisor", "#"), "needs `paravisors`".into()),
            (all.replace(&"04".repeat(32), &zeros(32)), "pcr4 is zero".into()),
            (all.replace("d2", "00").replace("d3", "00"), "no kernel was measured".into()),
            (all.replace(&"a2".repeat(48), &zeros(48)), "unsigned VM".into()),
            (all.replace(&"c1".repeat(64), &zeros(64)), "masking the id".into()),
            (all.replace("min_tcb.tdx", "#"), "needs min_tcb.tdx".into()),
            (all.replace("evaluation = 19,", ""), "missing field `evaluation`".into()),
            (all.replace("OutOfDate", "Revoked"), "is none of".into()),
            (all.replace("no_smt", "smt"), "is none of alias_check".into()),
            (all.replace("[0, 3]", "[64]"), "from 0 to 63".into()),
            (all.replace("chips", "vmpl = 1\nchips"), "apply only to `measurements`".into()),
            (all.replace("chips", "metadata_url = 'x/y'\nchips"), "must be http://".into()),
            (format!("{all}\ncerts = 'here'"), "go above this line".into()),
            (format!("{all}\nrtmr3 = '{}'", zeros(48)), "rtmr3 is for the configuration".into()),
        ];
        for name in
            ["pcr2", "pcr4", "pcr9", "pcr11", "pcr12", "pcr13", "mrtd", "rtmr0", "rtmr1", "rtmr2"]
        {
            cases.push((all.replace(name, "#"), format!("{name} is missing, so it cannot tell")));
        }
        for (name, why) in [("pcr8", "is for the configuration"), ("pcr23", "proves nothing")] {
            let added = format!("{name} = '{}'\npcr4", zeros(32));
            cases.push((all.replace("pcr4", &added), format!("{name} {why}")));
        }
        for (text, message) in cases {
            let error = Config::parse("/v.toml".into(), &text).err().expect(&message);
            assert!(error.to_string().contains(&message), "{error}");
        }
    }
}
