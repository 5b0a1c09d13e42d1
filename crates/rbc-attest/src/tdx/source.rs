//! Quotes and RTMR3, from the processor or from a test signer.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use ring::digest::SHA384;
use ring::rand::SystemRandom;
use ring::signature::ECDSA_P256_SHA256_FIXED_SIGNING;

use super::{Collateral, Quote};
use crate::error::no_report;
use crate::evidence::Hardware;
use crate::source::{from_configfs, read, signing_key};
use crate::verify::{another_configuration, extended, is_blank};
use crate::{AttestError, Check};

const RTMR3: &str = "/sys/devices/virtual/misc/tdx_guest/measurements/rtmr3:sha384";

/// A test signer's quote, of version 4. The offsets are into that.
pub(crate) const TEMPLATE: &str = "quote.bin";
const RTMR3_AT: u64 = 520;
const DATA_AT: usize = 568;
const SIGNED_BYTES: usize = 632;
const SIGNATURE_AT: usize = 636;

pub(crate) fn from_hardware(data: &[u8; 64]) -> Result<Hardware, AttestError> {
    Ok(Hardware::Tdx(Quote::parse(&from_configfs("tdx_guest", data, None)?.0)?, None))
}

/// Signs the folder's quote with its `attestation.key`.
pub(crate) fn from_test_signer(folder: &Path, data: &[u8; 64]) -> Result<Hardware, AttestError> {
    let key = signing_key(&folder.join("attestation.key"), &ECDSA_P256_SHA256_FIXED_SIGNING)?;
    // What parses as a quote is longer than any of the offsets.
    let mut bytes = Quote::parse(&read(&folder.join(TEMPLATE))?)?.as_bytes().to_vec();
    bytes[DATA_AT..][..data.len()].copy_from_slice(data);
    let signature = key.sign(&SystemRandom::new(), &bytes[..SIGNED_BYTES]);
    let signature = signature.map_err(|_| no_report(folder, "cannot sign"))?;
    bytes[SIGNATURE_AT..][..signature.as_ref().len()].copy_from_slice(signature.as_ref());
    let quote = Quote::parse(&bytes)?;
    let collateral = Collateral::newest(None, folder, &quote)?;
    Ok(Hardware::Tdx(quote, collateral))
}

/// A test `signer` keeps the register in its quote.
pub(crate) fn measure(signer: Option<&Path>, configuration: &[u8; 32]) -> Result<(), AttestError> {
    let expected = extended(&SHA384, configuration);
    let (path, at, input) = match signer {
        Some(folder) => (folder.join(TEMPLATE), RTMR3_AT, expected.clone()),
        None => (RTMR3.into(), 0, [&configuration[..], &[0; 16]].concat()),
    };
    let extend = || {
        let (register, mut value) = (File::options().read(true).write(true).open(&path)?, [0; 48]);
        register.read_exact_at(&mut value, at)?;
        if is_blank(&value) {
            register.write_all_at(&input, at)?;
            register.read_exact_at(&mut value, at)?;
        }
        Ok(value)
    };
    let value = extend().map_err(|error: std::io::Error| {
        AttestError::Unavailable(format!(
            "cannot measure the configuration into {}: {error}; that needs Linux 6.16 and the tdx_guest module",
            path.display()
        ))
    })?;
    Check::Configuration.require(value[..] == expected, || another_configuration("RTMR3"))
}
