//! Where this machine's reports come from.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use ring::rand::SystemRandom;
use ring::signature::{ECDSA_P384_SHA384_FIXED_SIGNING, EcdsaKeyPair};
use sev::firmware::guest::Firmware;

use crate::certificates::MAX_FILE_BYTES;
use crate::{AttestError, Certificates, Report, read_small_file};

const CONFIGFS: &str = "/sys/kernel/config/tsm/report";
const DEVICE: &str = "/dev/sev-guest";

#[derive(Clone, Debug, Default)]
pub struct Source {
    /// A folder from `scripts/make-test-signer`, to use instead of the hardware.
    pub test_signer: Option<PathBuf>,
    /// A folder of certificates, for those that the host does not supply.
    pub certificates: Option<PathBuf>,
}

impl Source {
    /// A report for whoever has chosen `challenge`. If that could choose the first half of the
    /// report's data, the report could bind its author's TLS key.
    pub fn answer(
        &self,
        challenge: [u8; 32],
        vmpl: u32,
    ) -> Result<(Report, Certificates), AttestError> {
        let mut data = [0; 64];
        data[32..].copy_from_slice(&challenge);
        self.report(&data, vmpl)
    }

    /// A new report that carries `data`, and the certificates at hand. It blocks.
    pub fn report(
        &self,
        data: &[u8; 64],
        vmpl: u32,
    ) -> Result<(Report, Certificates), AttestError> {
        let (report, mut certificates) = match &self.test_signer {
            Some(folder) => (from_test_signer(folder, data)?, Certificates::from_folder(folder)?),
            None => from_hardware(data, vmpl)?,
        };
        if let Some(folder) = &self.certificates {
            certificates.add(Certificates::from_folder(folder)?);
        }
        Ok((report, certificates))
    }
}

fn from_hardware(data: &[u8; 64], vmpl: u32) -> Result<(Report, Certificates), AttestError> {
    let (place, fetched) = if Path::new(CONFIGFS).exists() {
        (CONFIGFS, from_configfs(data, vmpl))
    } else if Path::new(DEVICE).exists() {
        // Not the extended report: see `Certificates::from_host_table`.
        let report = Firmware::open().and_then(|mut firmware| {
            firmware.get_report(None, Some(*data), Some(vmpl)).map_err(io::Error::other)
        });
        (DEVICE, report.map(|report| (report, Vec::new())))
    } else {
        return Err(AttestError::Unavailable(format!(
            "this machine has neither {CONFIGFS} nor {DEVICE}; use an SEV-SNP guest, and load the sev-guest module"
        )));
    };
    let (report, table) = fetched.map_err(|error| failed(Path::new(place), error))?;
    Ok((Report::parse(&report)?, Certificates::from_host_table(&table)))
}

/// The report, and the host's table of certificates.
fn from_configfs(data: &[u8; 64], vmpl: u32) -> io::Result<(Vec<u8>, Vec<u8>)> {
    // Named after the data, so that no other request shares it.
    let request = Path::new(CONFIGFS).join(format!("rbc-{}", hex::encode(data)));
    fs::create_dir_all(&request)?;
    let fetch = || {
        let provider = fs::read_to_string(request.join("provider"))?;
        if provider.trim() != "sev_guest" {
            return Err(io::Error::other(format!("rbc supports SEV-SNP, not {}", provider.trim())));
        }
        fs::write(request.join("privlevel"), vmpl.to_string())?;
        fs::write(request.join("inblob"), data)?;
        Ok((fs::read(request.join("outblob"))?, fs::read(request.join("auxblob"))?))
    };
    let fetched = fetch();
    fs::remove_dir(&request).ok();
    fetched
}

/// Signs the folder's `report.bin` with its `vcek.key`.
fn from_test_signer(folder: &Path, data: &[u8; 64]) -> Result<Report, AttestError> {
    let [report, key] = ["report.bin", "vcek.key"].map(|name| folder.join(name));
    let read =
        |path: &Path| read_small_file(path, MAX_FILE_BYTES).map_err(|error| failed(path, error));
    let (algorithm, random) = (&ECDSA_P384_SHA384_FIXED_SIGNING, SystemRandom::new());
    let pair = EcdsaKeyPair::from_pkcs8(algorithm, &read(&key)?, &random);
    let pair = pair.map_err(|error| failed(&key, error))?;
    Report::parse(&read(&report)?)?.signed(data, &pair).ok_or_else(|| failed(&key, "cannot sign"))
}

fn failed(place: &Path, why: impl ToString) -> AttestError {
    let why = why.to_string();
    AttestError::Unavailable(format!("cannot get a report from {}: {why}", place.display()))
}
