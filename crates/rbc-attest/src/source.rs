//! Where this machine's evidence comes from.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use ring::rand::SystemRandom;
use ring::signature::{EcdsaKeyPair, EcdsaSigningAlgorithm};

use crate::certificates::MAX_FILE_BYTES;
use crate::error::no_report;
use crate::{AttestError, Evidence, Platform, azure, read_small_file, snp, tdx};

pub(crate) const CONFIGFS: &str = "/sys/kernel/config/tsm/report";
const TPM: &str = "/dev/tpmrm0";

#[derive(Clone, Debug, Default)]
pub struct Source {
    /// A folder from `scripts/make-test-signer`, to use instead of the hardware.
    pub test_signer: Option<PathBuf>,
    /// A folder of certificates and collateral, for what the host does not supply.
    pub certificates: Option<PathBuf>,
    /// Azure's instance metadata service, as `http://HOST[:PORT]`. Nothing is contacted without it.
    pub metadata_url: Option<String>,
}

/// Each without a path is the processor itself.
enum Guest<'a> {
    Snp(Option<&'a Path>),
    Tdx(Option<&'a Path>),
    /// With the TPM's device, or a stand-in's socket.
    Azure(PathBuf),
}

impl Source {
    /// The data of evidence for whoever has chosen `challenge`. If that could choose the first half, the
    /// evidence could bind its author's TLS key.
    pub fn answer_to(challenge: [u8; 32]) -> [u8; 64] {
        let mut data = [0; 64];
        data[32..].copy_from_slice(&challenge);
        data
    }

    /// New evidence that carries `data`, with what is at hand to vouch for it. It blocks.
    pub fn collect(&self, data: &[u8; 64], vmpl: u32) -> Result<Evidence, AttestError> {
        let raw = |hardware| Evidence { hardware, vtpm: None };
        let mut evidence = match self.guest()? {
            Guest::Snp(None) => raw(snp::source::from_hardware(data, vmpl)?),
            Guest::Snp(Some(folder)) => raw(snp::source::from_test_signer(folder, data)?),
            Guest::Tdx(None) => raw(tdx::source::from_hardware(data)?),
            Guest::Tdx(Some(folder)) => raw(tdx::source::from_test_signer(folder, data)?),
            Guest::Azure(tpm) => azure::source::collect(&tpm, self.metadata_url.as_deref(), data)?,
        };
        if let Some(folder) = &self.certificates {
            evidence.add_from(folder)?;
        }
        Ok(evidence)
    }

    /// Extends the register for the `configuration`, unless it has that already. It blocks, and fails if
    /// there is no such register, or if it has anything else.
    pub fn measure(&self, configuration: &[u8; 32]) -> Result<(), AttestError> {
        match self.guest()? {
            Guest::Snp(_) => Err(AttestError::Unavailable(
                "SEV-SNP without a paravisor has no register for the configuration; use host_data"
                    .into(),
            )),
            Guest::Tdx(signer) => tdx::source::measure(signer, configuration),
            Guest::Azure(tpm) => azure::source::measure(&tpm, configuration),
        }
    }

    /// What this machine seems to be. Nothing is verified.
    pub fn apparent_platform() -> Option<Platform> {
        match Self::default().guest().ok()? {
            Guest::Snp(_) => Path::new(snp::source::DEVICE).exists().then_some(Platform::Snp),
            Guest::Tdx(_) => Some(Platform::Tdx),
            Guest::Azure(tpm) => azure::source::platform(&tpm),
        }
    }

    /// Why evidence of this `platform` cannot cover an image here. The host can hide that, so it guards
    /// only against a mistake.
    pub fn flaw(&self, platform: Platform) -> Option<String> {
        let maker = fs::read_to_string("/sys/class/dmi/id/sys_vendor").ok();
        flaw_at(&maker.filter(|_| self.test_signer.is_none())?, platform)
    }

    fn guest(&self) -> Result<Guest<'_>, AttestError> {
        if let Some(folder) = self.test_signer.as_deref() {
            return Ok(if folder.join("tpm").exists() {
                Guest::Azure(folder.join("tpm"))
            } else if folder.join(tdx::source::TEMPLATE).exists() {
                Guest::Tdx(Some(folder))
            } else {
                Guest::Snp(Some(folder))
            });
        }
        // The host can make a driver fail, and offer a TPM of its own. It cannot clear this flag.
        let info = "/proc/cpuinfo";
        let flags = fs::read_to_string(info).map_err(|error| no_report(info, error))?;
        let exists = |path: &str| Path::new(path).exists();
        if flags.split_whitespace().any(|flag| flag == "tdx_guest") {
            Ok(Guest::Tdx(None))
        } else if exists(TPM) && !exists(snp::source::DEVICE) {
            Ok(Guest::Azure(TPM.into()))
        } else if exists(CONFIGFS) || exists(snp::source::DEVICE) {
            Ok(Guest::Snp(None))
        } else {
            Err(AttestError::Unavailable(format!(
                "this machine is no TDX guest, and has no {CONFIGFS}, {} or {TPM}; use a confidential VM, and on SEV-SNP load the sev-guest module",
                snp::source::DEVICE
            )))
        }
    }
}

fn flaw_at(maker: &str, platform: Platform) -> Option<String> {
    let cloud = match (maker.trim(), platform) {
        ("Amazon EC2", Platform::Snp) => "AWS",
        ("Google", Platform::Snp) => "GCP",
        _ => return None,
    };
    Some(snp::firmware_alone(cloud))
}

/// The report of `provider`. With SEV-SNP's `vmpl`, the host's table of certificates too.
pub(crate) fn from_configfs(
    provider: &str,
    data: &[u8; 64],
    vmpl: Option<u32>,
) -> Result<(Vec<u8>, Vec<u8>), AttestError> {
    // Named after the data, so that no other request shares it.
    let request = Path::new(CONFIGFS).join(format!("rbc-{}", hex::encode(data)));
    let fetch = || {
        fs::create_dir_all(&request)?;
        let found = fs::read_to_string(request.join("provider"))?;
        if found.trim() != provider {
            return Err(io::Error::other(format!("its provider is {}", found.trim())));
        }
        vmpl.map_or(Ok(()), |vmpl| fs::write(request.join("privlevel"), vmpl.to_string()))?;
        fs::write(request.join("inblob"), data)?;
        let report = fs::read(request.join("outblob"))?;
        Ok((report, vmpl.map_or(Ok(Vec::new()), |_| fs::read(request.join("auxblob")))?))
    };
    let fetched = fetch();
    fs::remove_dir(&request).ok();
    fetched.map_err(|error: io::Error| {
        no_report(CONFIGFS, format!("{error}; it needs Linux 6.7 and the {provider} module"))
    })
}

pub(crate) fn read(path: &Path) -> Result<Vec<u8>, AttestError> {
    read_small_file(path, MAX_FILE_BYTES).map_err(|error| no_report(path, error))
}

/// A test signer's.
pub(crate) fn signing_key(
    path: &Path,
    algorithm: &'static EcdsaSigningAlgorithm,
) -> Result<EcdsaKeyPair, AttestError> {
    let key = EcdsaKeyPair::from_pkcs8(algorithm, &read(path)?, &SystemRandom::new());
    key.map_err(|error| no_report(path, error))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn raw_snp_is_refused_on_the_clouds_where_it_measures_only_firmware() {
        assert!(flaw_at("Amazon EC2\n", Platform::Snp).unwrap().starts_with("on AWS"));
        assert!(flaw_at("Google\n", Platform::Snp).unwrap().starts_with("on GCP"));
        assert_eq!(flaw_at("Google\n", Platform::Tdx), None);
        assert_eq!(flaw_at("QEMU\n", Platform::Snp), None);
    }
}
