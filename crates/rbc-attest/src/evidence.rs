//! What a machine shows for itself, in a folder and in a certificate. Nothing here is verified.

use std::collections::BTreeMap;
use std::fmt;
use std::io::ErrorKind;
use std::path::Path;

use crate::azure::Vtpm;
use crate::certificates::MAX_FILE_BYTES;
use crate::snp::REPORT_BYTES;
use crate::tdx::{Collateral, Quote};
use crate::{AttestError, Certificates, Check, Report, read_small_file};

const REPORT: &str = "report.bin";
const QUOTE: &str = "quote.bin";
const TD_QUOTE: &str = "td-quote.bin";
const COLLATERAL: &str = "collateral.json";
const HCL_REPORT: &str = "hcl-report.bin";
const MESSAGE: &str = "tpm-quote.msg";
const SIGNATURE: &str = "tpm-quote.sig";
const PCRS: &str = "pcrs.bin";
const NONCE: &str = "nonce.bin";
const FILES: [&str; 9] =
    [REPORT, QUOTE, TD_QUOTE, COLLATERAL, HCL_REPORT, MESSAGE, SIGNATURE, PCRS, NONCE];

/// Raw SEV-SNP keeps the first version, which every release reads.
const SNP_VERSION: u8 = 1;
const FILES_VERSION: u8 = 2;
/// TLS takes 64 KiB of certificates. Evidence with Intel's collateral has about half of that.
const MAX_ENCODED_BYTES: usize = 60 << 10;

type Files = BTreeMap<String, Vec<u8>>;

#[derive(Clone)]
pub struct Evidence {
    pub(crate) hardware: Hardware,
    /// Under Azure's paravisor, the hardware vouches for this, and this for the guest.
    pub(crate) vtpm: Option<Vtpm>,
}

#[derive(Clone)]
pub(crate) enum Hardware {
    Snp(Report, Certificates),
    Tdx(Quote, Option<Collateral>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Platform {
    Snp,
    Tdx,
    AzureSnp,
    AzureTdx,
}

impl Evidence {
    /// The files that say which platform a folder is from.
    pub const RIVALS: [&str; 3] = [REPORT, QUOTE, HCL_REPORT];

    pub fn from_report(report: Report, certificates: Certificates) -> Self {
        Self { hardware: Hardware::Snp(report, certificates), vtpm: None }
    }

    /// Reads what [`Evidence::files`] has been saved as.
    pub fn from_folder(folder: &Path) -> Result<Self, AttestError> {
        let mut files = Files::new();
        for name in FILES {
            let path = folder.join(name);
            match read_small_file(&path, MAX_FILE_BYTES) {
                Ok(bytes) => drop(files.insert(name.into(), bytes)),
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                Err(error) => {
                    let path = path.display();
                    return Err(AttestError::Unavailable(format!("cannot read {path}: {error}")));
                }
            }
        }
        if !Self::RIVALS.iter().any(|name| files.contains_key(*name)) {
            return Err(AttestError::Unavailable(format!(
                "{} has no {REPORT}, {QUOTE} or {HCL_REPORT}; name a folder from `rbc attest report`",
                folder.display()
            )));
        }
        Self::from_files(&files, Certificates::from_folder(folder)?)
    }

    /// Takes the certificates in `folder` too, or its newest collateral for this kind of machine.
    pub fn add_from(&mut self, folder: &Path) -> Result<(), AttestError> {
        match &mut self.hardware {
            Hardware::Snp(_, certificates) => certificates.add(Certificates::from_folder(folder)?),
            Hardware::Tdx(quote, collateral) => {
                *collateral = Collateral::newest(collateral.take(), folder, quote)?;
            }
        }
        Ok(())
    }

    pub fn platform(&self) -> Platform {
        match (&self.hardware, &self.vtpm) {
            (Hardware::Snp(..), None) => Platform::Snp,
            (Hardware::Tdx(..), None) => Platform::Tdx,
            (Hardware::Snp(..), Some(_)) => Platform::AzureSnp,
            (Hardware::Tdx(..), Some(_)) => Platform::AzureTdx,
        }
    }

    /// The 64 bytes that the guest has asked to have signed.
    pub fn data(&self) -> [u8; 64] {
        self.vtpm.as_ref().map_or_else(|| self.hardware.data(), Vtpm::user_data)
    }

    /// What the operator has yet to fetch from the processor's maker.
    pub fn lacks(&self) -> Option<String> {
        match &self.hardware {
            Hardware::Snp(report, certificates) => certificates.is_empty().then(|| report.signer()),
            Hardware::Tdx(quote, collateral) => collateral.is_none().then(|| quote.collateral()),
        }
    }

    /// Its fields, for a person.
    pub fn facts(&self) -> Vec<(String, String)> {
        let hardware = match &self.hardware {
            Hardware::Snp(report, _) => report.facts(),
            Hardware::Tdx(quote, _) => quote.facts(),
        };
        let own = [("platform", self.platform().to_string())].into_iter().chain(hardware);
        let own = own.map(|(name, text)| (name.to_owned(), text));
        own.chain(self.vtpm.iter().flat_map(Vtpm::facts)).collect()
    }

    /// Each with its name.
    pub fn files(&self) -> BTreeMap<String, Vec<u8>> {
        let mut files = self.without_certificates();
        if let Hardware::Snp(_, certificates) = &self.hardware
            && !certificates.is_empty()
        {
            files.insert("certs.pem".into(), certificates.to_pem().into());
        }
        files
    }

    /// For a certificate's extension. `docs/internals/format.md` has the bytes.
    pub fn encode(&self) -> Result<Vec<u8>, AttestError> {
        let chain = match &self.hardware {
            Hardware::Snp(report, chain) if self.vtpm.is_none() => {
                return Ok([&[SNP_VERSION], report.as_bytes(), &chain.to_der()].concat());
            }
            Hardware::Snp(_, chain) => chain.to_der(),
            Hardware::Tdx(..) => Vec::new(),
        };
        let bytes = borsh::to_vec(&(FILES_VERSION, self.without_certificates(), chain));
        bytes.ok().filter(|bytes| bytes.len() <= MAX_ENCODED_BYTES).ok_or_else(|| {
            Check::Format.fails(format!(
                "with its collateral it is over the limit of {} KiB; use collateral as Intel sends it",
                MAX_ENCODED_BYTES >> 10
            ))
        })
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, AttestError> {
        let malformed = || Check::Format.fails("the peer's evidence is malformed");
        match bytes.split_first().filter(|_| bytes.len() <= MAX_ENCODED_BYTES) {
            Some((&SNP_VERSION, rest)) => {
                let (report, chain) = rest.split_at_checked(REPORT_BYTES).ok_or_else(malformed)?;
                let chain = Certificates::from_der(chain).ok_or_else(malformed)?;
                Ok(Self::from_report(Report::parse(report)?, chain))
            }
            Some((&FILES_VERSION, rest)) => {
                let (files, chain): (Files, Vec<u8>) =
                    borsh::from_slice(rest).map_err(|_| malformed())?;
                Self::from_files(&files, Certificates::from_der(&chain).unwrap_or_default())
            }
            Some((version, _)) => Err(Check::Format.fails(format!(
                "the peer's evidence has version {version}, which needs a newer rbc"
            ))),
            None => Err(malformed()),
        }
    }

    fn from_files(files: &Files, certificates: Certificates) -> Result<Self, AttestError> {
        let file = |name: &str| {
            let lacks = || Check::Format.fails(format!("the evidence lacks {name}"));
            files.get(name).map(Vec::as_slice).ok_or_else(lacks)
        };
        let tdx = |name| {
            let collateral = files.get(COLLATERAL).map(|text| Collateral::parse(text)).transpose();
            let collateral =
                collateral.map_err(|why| Check::Format.fails(format!("{COLLATERAL} {why}")));
            Ok::<_, AttestError>(Hardware::Tdx(Quote::parse(file(name)?)?, collateral?))
        };
        let Ok(hcl) = file(HCL_REPORT) else {
            if files.contains_key(QUOTE) {
                return Ok(Self { hardware: tdx(QUOTE)?, vtpm: None });
            }
            return Ok(Self::from_report(Report::parse(file(REPORT)?)?, certificates));
        };
        let vtpm = Vtpm::parse(hcl, file(MESSAGE)?, file(SIGNATURE)?, file(PCRS)?)?;
        Check::Format.require(files.get(NONCE).is_none_or(|it| it == vtpm.nonce()), || {
            format!("{NONCE} is not the nonce in {MESSAGE}")
        })?;
        let hardware = match vtpm.hcl.snp_report()? {
            Some(report) => Hardware::Snp(report, certificates),
            None => tdx(TD_QUOTE)?,
        };
        Ok(Self { hardware, vtpm: Some(vtpm) })
    }

    fn without_certificates(&self) -> Files {
        let mut files = Files::new();
        let mut add = |name: &str, bytes: &[u8]| drop(files.insert(name.into(), bytes.into()));
        match &self.hardware {
            Hardware::Snp(report, _) if self.vtpm.is_none() => add(REPORT, report.as_bytes()),
            Hardware::Snp(..) => {}
            Hardware::Tdx(quote, collateral) => {
                add(if self.vtpm.is_some() { TD_QUOTE } else { QUOTE }, quote.as_bytes());
                collateral.iter().for_each(|it| add(COLLATERAL, &it.to_json()));
            }
        }
        if let Some(vtpm) = &self.vtpm {
            add(HCL_REPORT, vtpm.hcl.as_bytes());
            add(MESSAGE, &vtpm.message);
            add(SIGNATURE, &vtpm.signature);
            add(PCRS, vtpm.pcrs.as_flattened());
            add(NONCE, vtpm.nonce());
        }
        files
    }
}

impl Hardware {
    pub(crate) fn data(&self) -> [u8; 64] {
        match self {
            Self::Snp(report, _) => report.report_data(),
            Self::Tdx(quote, _) => quote.body().report_data,
        }
    }
}

impl fmt::Display for Platform {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Snp => "SEV-SNP",
            Self::Tdx => "TDX",
            Self::AzureSnp => "Azure SEV-SNP",
            Self::AzureTdx => "Azure TDX",
        })
    }
}
