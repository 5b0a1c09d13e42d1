//! Evidence and the configuration's PCR, from the paravisor's TPM.

use std::path::Path;
use std::thread::sleep;
use std::time::Duration;

use ring::digest::{SHA256, digest};

use super::hcl::Hcl;
use super::tpm::{Failure, Tpm};
use super::vtpm::CONFIGURATION_PCR;
use super::{Vtpm, metadata};
use crate::error::no_report;
use crate::evidence::Hardware;
use crate::verify::{another_configuration, extended, is_blank};
use crate::{AttestError, Check, Evidence, Platform};

/// Every process in the guest shares these two.
const REPORT_INDEX: u32 = 0x0140_0001;
const USER_DATA_INDEX: u32 = 0x0140_0002;
const ATTESTATION_KEY: u32 = 0x8100_0003;

/// The paravisor renews its report at most every 2 s, and silently gives the old one meanwhile.
const RETRY: Duration = Duration::from_millis(250);
const TRIES: usize = 40;

pub(crate) fn collect(
    path: &Path,
    service: Option<&str>,
    data: &[u8; 64],
) -> Result<Evidence, AttestError> {
    let failed = |error| no_report(path, error);
    let mut tpm = Tpm::open(path).map_err(failed)?;
    let size = tpm.size_of(REPORT_INDEX).map_err(failed)?.ok_or_else(|| {
        no_report(path, "this TPM is no Azure paravisor's; use a confidential VM, and on SEV-SNP elsewhere load the sev-guest module")
    })?;
    let hcl = retry(path, "the paravisor has not renewed its report", || {
        tpm.write(USER_DATA_INDEX, data).map_err(failed)?;
        let bytes = tpm.read(REPORT_INDEX, size).map_err(failed)?;
        let hcl = Hcl::parse(&bytes)?;
        Ok((hcl.user_data == *data && hcl.is_whole()?).then_some(hcl))
    })?;
    // The TPM's nonce holds at most 50 bytes.
    let nonce = digest(&SHA256, data);
    let vtpm = retry(path, "the PCRs keep changing", || {
        let pcrs = tpm.pcrs().map_err(failed)?;
        let (message, signature) = tpm.quote(ATTESTATION_KEY, nonce.as_ref()).map_err(failed)?;
        let vtpm = Vtpm::parse(hcl.as_bytes(), &message, &signature, pcrs.as_flattened())?;
        Ok(Some(vtpm).filter(Vtpm::has_quoted_its_pcrs))
    })?;
    let hardware = match (hcl.snp_report()?, service) {
        (Some(report), _) => Hardware::Snp(
            report,
            service.map(metadata::certificates).transpose()?.unwrap_or_default(),
        ),
        (None, Some(service)) => Hardware::Tdx(metadata::quote(service, hcl.td_report())?, None),
        (None, None) => {
            return Err(AttestError::Unavailable(
                "on Azure TDX, the quote comes from the instance metadata service; set metadata_url to that".into(),
            ));
        }
    };
    Ok(Evidence { hardware, vtpm: Some(vtpm) })
}

pub(crate) fn platform(path: &Path) -> Option<Platform> {
    let mut tpm = Tpm::open(path).ok()?;
    let size = tpm.size_of(REPORT_INDEX).ok()??;
    let hcl = Hcl::parse(&tpm.read(REPORT_INDEX, size).ok()?).ok()?;
    Some(hcl.snp_report().ok()?.map_or(Platform::AzureTdx, |_| Platform::AzureSnp))
}

pub(crate) fn measure(path: &Path, configuration: &[u8; 32]) -> Result<(), AttestError> {
    let extend = || {
        let (mut tpm, at) = (Tpm::open(path)?, usize::from(CONFIGURATION_PCR));
        if is_blank(&tpm.pcrs()?[at]) {
            tpm.extend(CONFIGURATION_PCR, configuration)?;
        }
        Ok(tpm.pcrs()?[at])
    };
    let value = extend().map_err(|error: Failure| {
        let path = path.display();
        AttestError::Unavailable(format!("cannot measure the configuration into {path}: {error}"))
    })?;
    let holds_it = value[..] == extended(&SHA256, configuration);
    Check::Configuration.require(holds_it, || another_configuration("PCR 8"))
}

fn retry<T>(
    path: &Path,
    why: &str,
    mut attempt: impl FnMut() -> Result<Option<T>, AttestError>,
) -> Result<T, AttestError> {
    for tried in 0..TRIES {
        match attempt()? {
            Some(done) => return Ok(done),
            // Another process may only have come between two reads.
            None if tried == 0 => {}
            None => sleep(RETRY),
        }
    }
    Err(no_report(path, format!("{why}; see what else uses the TPM")))
}
