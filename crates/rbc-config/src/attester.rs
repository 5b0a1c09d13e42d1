//! What a node's report states, and what it demands of the others'.

use std::sync::Arc;

use rbc_attest::{Attester, Certificates};
use rbc_crypto::sha256;

use crate::access::Access;
use crate::config::Config;
use crate::policy::AttestationConfig;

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
/// different releases compare it, so it follows `docs/format.md` for good.
fn fingerprint(
    config: &Config,
    ledger: &Access,
    table: &AttestationConfig,
    test_roots: &Certificates,
) -> [u8; 32] {
    let minimums = table.min_tcb.0.iter().map(|(generation, tcb)| {
        (generation.to_string(), [tcb.fmc, tcb.bootloader, tcb.tee, tcb.snp, tcb.microcode])
    });
    let settings = serde_json::json!([
        "rbc/1 configuration",
        config.name,
        config.pin().authority,
        config.ledger.to_string(),
        ledger.etcd_authority.as_deref().unwrap_or_default(),
        config.blocks_on_backup_loss(),
        Vec::from_iter(table.measurements.iter().map(hex::encode)),
        Vec::from_iter(minimums),
        table.vmpl,
        Vec::from_iter(table.host_data.iter().map(hex::encode)),
        hex::encode(test_roots.to_der()),
    ]);
    sha256(settings.to_string().as_bytes()).0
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
        let config = Config::parse("/v.toml".into(), text).unwrap();
        attester(&config, &Access::read(&config).unwrap()).unwrap().unwrap().configuration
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
    fn a_mistake_in_the_policy_is_named() {
        for (from, to, message) in [
            ("measurements", "measurement", "unknown field `measurement`"),
            ("measurements = [", "host_data = [", "is not 64 hex digits"),
            ("measurements = [", "measurements = []\n#", "allows no node"),
            ("measurements", "#", "missing field `measurements`"),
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
}
