//! The configuration's `[attestation]` table. `docs/attestation.md` describes each key.

mod keys;
mod values;
mod written;

use std::path::{Path, PathBuf};

use rbc_attest::{Attester, Certificates, Policy, Source};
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

pub(crate) fn for_endorsers(file: &Path) -> anyhow::Result<Attester> {
    let PolicyFile { attestation } = parse(file, &read_text("policy", file)?)?;
    Ok(Attester {
        policy: attestation.policy(file)?,
        source: attestation.source(file),
        subject: *b"rbc/1 endorser\0\0",
        configuration: ENDORSER_CONFIGURATION,
    })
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
