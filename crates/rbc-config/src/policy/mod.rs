//! The configuration's `[attestation]` table. `docs/reference/attestation.md` describes each key.

mod keys;
mod values;
mod written;

use std::path::{Path, PathBuf};

use rbc_attest::{Attester, Certificates, Policy, Source};
use rbc_endorser::{Hash, PublicKey};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::error::usage;
use crate::text::{beside, from_toml, read_text};

pub(crate) use keys::AttestationConfig;
pub use values::parse_metadata_url;
pub use written::{floor_lines, policy_table};

/// A file with nothing but the table, for endorsers.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct PolicyFile {
    attestation: AttestationConfig,
}

/// Paths in these are relative to the `file` that has the table.
impl AttestationConfig {
    pub(crate) fn source(&self, file: &Path) -> Source {
        let resolve = |path: &Option<PathBuf>| path.as_deref().map(|path| beside(file, path));
        Source {
            test_signer: resolve(&self.test_signer),
            certificates: resolve(&self.certs),
            metadata_url: self.metadata_url.clone(),
        }
    }

    pub(crate) fn policy(&self, file: &Path) -> anyhow::Result<Policy> {
        let root =
            self.test_root.as_deref().map(|path| Certificates::from_file(&beside(file, path)));
        Ok(Policy {
            pins: Some(self.pins.clone()),
            snp: self.snp.clone(),
            tdx: self.tdx.clone(),
            test_roots: root.transpose().map_err(usage)?.unwrap_or_default(),
        })
    }

    pub(crate) fn vmpl(&self) -> u32 {
        self.pins.vmpl.unwrap_or(0)
    }
}

/// What an endorser states and measures. It has no setting that could weaken it.
pub const ENDORSER_CONFIGURATION: [u8; 32] = [0; 32];

const ENDORSER_SUBJECT: [u8; 16] = *b"rbc/1 endorser\0\0";
const WARRANT_VERSION: u8 = 1;

pub(crate) fn for_endorsers(file: &Path) -> anyhow::Result<Attester> {
    let PolicyFile { attestation } = parse(file, &read_text("policy", file)?)?;
    Ok(Attester {
        policy: attestation.policy(file)?,
        source: attestation.source(file),
        subject: ENDORSER_SUBJECT,
        configuration: ENDORSER_CONFIGURATION,
    })
}

/// A policy as a warrant has it: a version, the table, a zero byte and any test roots.
pub(crate) fn to_warrant(policy: &Policy) -> Vec<u8> {
    [&[WARRANT_VERSION], policy_table(policy).as_bytes(), &[0], &policy.test_roots.to_der()]
        .concat()
}

/// Checks an endorser's `evidence` against such a policy, and names its chip.
pub(crate) fn judge(warrant: &[u8], key: PublicKey, evidence: &[u8]) -> Result<Hash, String> {
    let parts = warrant.strip_prefix(&[WARRANT_VERSION]).and_then(|rest| {
        let (table, roots) = rest.split_at(rest.iter().position(|byte| *byte == 0)?);
        let PolicyFile { attestation } = from_toml(str::from_utf8(table).ok()?).ok()?;
        Some((attestation, Certificates::from_der(&roots[1..]).unwrap_or_default()))
    });
    let (AttestationConfig { pins, snp, tdx, .. }, test_roots) =
        parts.ok_or("the ledger's policy needs a newer rbc")?;
    let attester = Attester {
        policy: Policy { pins: Some(pins), snp, tdx, test_roots },
        source: Source::default(),
        subject: ENDORSER_SUBJECT,
        configuration: ENDORSER_CONFIGURATION,
    };
    match attester.check_machine(evidence, &key.0).map_err(|error| error.to_string())? {
        (stated, _) if stated != ENDORSER_CONFIGURATION => {
            Err("its guest has booted to run a volume".into())
        }
        (_, None) => Err("its host hides which chip it runs on".into()),
        (_, Some(chip)) => Ok(rbc_endorser::hash("chip", &chip)),
    }
}

/// `None` if the `text` of this `file` has more than the table.
pub(crate) fn alone_in(file: &Path, text: &str) -> anyhow::Result<Option<Policy>> {
    let is_alone = parse::<toml::Table>(file, text)?.keys().all(|key| key == "attestation");
    is_alone.then(|| parse::<PolicyFile>(file, text)?.attestation.policy(file)).transpose()
}

fn parse<T: DeserializeOwned>(file: &Path, text: &str) -> anyhow::Result<T> {
    from_toml(text)
        .map_err(|error| usage(format!("the policy {} is invalid: {error}", file.display())))
}
