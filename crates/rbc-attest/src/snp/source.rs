//! Reports from the processor, or from a test signer.

use std::io;
use std::path::Path;

use ring::signature::ECDSA_P384_SHA384_FIXED_SIGNING;
use sev::firmware::guest::Firmware;

use crate::error::no_report;
use crate::evidence::Hardware;
use crate::source::{CONFIGFS, from_configfs, read, signing_key};
use crate::{AttestError, Certificates, Report};

pub(crate) const DEVICE: &str = "/dev/sev-guest";

pub(crate) fn from_hardware(data: &[u8; 64], vmpl: u32) -> Result<Hardware, AttestError> {
    let (report, table) = if Path::new(CONFIGFS).exists() {
        from_configfs("sev_guest", data, Some(vmpl))?
    } else {
        // Not the extended report: see `Certificates::from_host_table`.
        let report = Firmware::open().and_then(|mut firmware| {
            firmware.get_report(None, Some(*data), Some(vmpl)).map_err(io::Error::other)
        });
        (report.map_err(|error| no_report(DEVICE, error))?, Vec::new())
    };
    Ok(Hardware::Snp(Report::parse(&report)?, Certificates::from_host_table(&table)))
}

/// Signs the folder's `report.bin` with its `vcek.key`.
pub(crate) fn from_test_signer(folder: &Path, data: &[u8; 64]) -> Result<Hardware, AttestError> {
    let key = signing_key(&folder.join("vcek.key"), &ECDSA_P384_SHA384_FIXED_SIGNING)?;
    let report = Report::parse(&read(&folder.join("report.bin"))?)?.signed(data, &key);
    let report = report.ok_or_else(|| no_report(folder, "cannot sign"))?;
    Ok(Hardware::Snp(report, Certificates::from_folder(folder)?))
}
