//! The configuration's `[attestation]` table. `docs/attestation.md` describes each key.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use rbc_attest::{Attester, Certificates, Generation, Policy, Source, Tcb};
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};

use crate::error::usage;
use crate::text::{beside, from_toml, read_text};
use crate::units::parse_hex;

const MIN_TCB_REMEDY: &str = "must name the oldest firmware to allow, as `rbc attest verify` prints it for a machine, or be \"any\", which lets firmware with known flaws have the key";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct AttestationConfig {
    #[serde(deserialize_with = "hex_set")]
    pub(crate) measurements: BTreeSet<[u8; 48]>,
    pub(crate) min_tcb: Minimums,
    #[serde(default, deserialize_with = "vmpl")]
    pub(crate) vmpl: u32,
    #[serde(default, deserialize_with = "hex_set")]
    pub(crate) host_data: BTreeSet<[u8; 32]>,
    certs: Option<PathBuf>,
    pub(crate) test_root: Option<PathBuf>,
    test_signer: Option<PathBuf>,
}

/// Empty for `"any"`.
pub(crate) struct Minimums(pub(crate) BTreeMap<Generation, Tcb>);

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
        Source { test_signer: resolve(&self.test_signer), certificates: resolve(&self.certs) }
    }

    pub(crate) fn policy(&self, file: &Path) -> anyhow::Result<Policy> {
        let root =
            self.test_root.as_deref().map(|path| Certificates::from_file(&beside(file, path)));
        Ok(Policy {
            measurements: Some(self.measurements.clone()),
            minimum_tcb: Some(self.min_tcb.0.clone()).filter(|given| !given.is_empty()),
            vmpl: Some(self.vmpl),
            host_data: Some(self.host_data.clone()).filter(|given| !given.is_empty()),
            test_roots: root.transpose().map_err(usage)?.unwrap_or_default(),
        })
    }
}

/// An endorser has no setting that could weaken it, so its report states none.
pub(crate) fn for_endorsers(file: &Path) -> anyhow::Result<Attester> {
    let PolicyFile { attestation } = from_toml(&read_text("policy", file)?)
        .map_err(|error| usage(format!("the policy {} is invalid: {error}", file.display())))?;
    Ok(Attester {
        policy: attestation.policy(file)?,
        source: attestation.source(file),
        subject: *b"rbc/1 endorser\0\0",
        configuration: [0; 32],
    })
}

/// One value, or a list of at least one.
fn hex_set<'de, const N: usize, D: Deserializer<'de>>(
    input: D,
) -> Result<BTreeSet<[u8; N]>, D::Error> {
    let values = match toml::Value::deserialize(input)? {
        toml::Value::Array(values) if values.is_empty() => {
            return Err(D::Error::custom(
                "an empty list allows no node; `rbc attest report` shows this machine's value",
            ));
        }
        toml::Value::Array(values) => values,
        one => vec![one],
    };
    let parse =
        |value: &toml::Value| parse_hex(value.as_str().ok_or("expected hex digits in quotes")?);
    values.iter().map(parse).collect::<Result<_, String>>().map_err(D::Error::custom)
}

impl<'de> Deserialize<'de> for Minimums {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let expected = || D::Error::custom(format!("min_tcb {MIN_TCB_REMEDY}"));
        // An option is what serde offers for a field that is missing.
        let value = Option::<toml::Value>::deserialize(input)?.ok_or_else(|| {
            D::Error::custom(format!("missing field `min_tcb`; it {MIN_TCB_REMEDY}"))
        })?;
        let floors = match value {
            toml::Value::String(word) if word.trim().eq_ignore_ascii_case("any") => {
                toml::Table::new()
            }
            toml::Value::Table(floors) if !floors.is_empty() => floors,
            _ => return Err(expected()),
        };
        let mut minimums = BTreeMap::new();
        for (name, floor) in floors {
            if floor.as_table().is_none_or(toml::Table::is_empty) {
                return Err(expected());
            }
            let tcb = Tcb::deserialize(floor).map_err(|error| D::Error::custom(error.message()))?;
            if minimums.insert(name.parse().map_err(D::Error::custom)?, tcb).is_some() {
                return Err(D::Error::custom(format!("{name:?} is given twice")));
            }
        }
        Ok(Self(minimums))
    }
}

fn vmpl<'de, D: Deserializer<'de>>(input: D) -> Result<u32, D::Error> {
    let vmpl = u32::deserialize(input)?;
    if vmpl <= 3 { Ok(vmpl) } else { Err(D::Error::custom("it must be from 0 to 3")) }
}
