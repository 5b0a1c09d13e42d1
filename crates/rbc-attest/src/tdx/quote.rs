//! A TDX quote, kept as the bytes that were signed.

use std::fmt;

use dcap_qvl::quote::TDReport10;

use crate::verify::is_blank;
use crate::{AttestError, Certificates, Check};

/// Well formed, and not yet verified.
#[derive(Clone)]
pub(crate) struct Quote {
    bytes: Vec<u8>,
    parsed: Box<dcap_qvl::quote::Quote>,
    /// The PCK's chain, from the leaf up.
    pub(super) chain: Certificates,
    /// The kind of machine, which collateral is for.
    pub(super) fmspc: [u8; 6],
}

/// The firmware, and the three registers that it measures the boot into. Only together are they an image.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct TdxImage {
    pub mrtd: [u8; 48],
    pub rtmrs: [[u8; 48]; 3],
}

impl Quote {
    pub(crate) fn parse(bytes: &[u8]) -> Result<Self, AttestError> {
        let malformed =
            |why| Check::Format.fails(format!("it is no TDX quote ({why}); give the raw quote"));
        let parsed = dcap_qvl::quote::Quote::parse(bytes).map_err(malformed)?;
        Check::Format
            .require(parsed.report.as_td10().is_some() && !parsed.header.is_sgx(), || {
                "it is the quote of an SGX enclave".into()
            })?;
        let chain = Certificates::from_pem(parsed.raw_cert_chain().map_err(malformed)?);
        let chain = chain.ok_or_else(|| Check::Format.fails("its certificates are malformed"))?;
        let fmspc = dcap_qvl::intel::quote_fmspc(&parsed).map_err(malformed)?;
        Ok(Self { bytes: bytes.to_vec(), parsed: parsed.into(), chain, fmspc })
    }

    pub(crate) fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub(crate) fn body(&self) -> &TDReport10 {
        self.parsed.report.as_td10().expect("it was parsed as a TDX quote")
    }

    pub(super) fn has_service_td(&self) -> bool {
        self.parsed.report.as_td15().is_some_and(|body| !is_blank(&body.mr_service_td))
    }

    pub(crate) fn image(&self) -> TdxImage {
        let body = self.body();
        TdxImage { mrtd: body.mr_td, rtmrs: [body.rt_mr0, body.rt_mr1, body.rt_mr2] }
    }

    /// The collateral that it needs, for a person.
    pub(crate) fn collateral(&self) -> String {
        format!("the collateral for FMSPC {}", hex::encode(self.fmspc))
    }

    pub(crate) fn facts(&self) -> Vec<(&'static str, String)> {
        let mut facts = Vec::from(self.image().named().map(|(name, it)| (name, hex::encode(it))));
        facts.extend([
            ("rtmr3", hex::encode(self.body().rt_mr3)),
            ("report data", hex::encode(self.body().report_data)),
            ("fmspc", hex::encode(self.fmspc)),
            ("format", format!("version {}", self.parsed.header.version)),
        ]);
        facts
    }
}

impl TdxImage {
    /// By their names in a policy.
    pub fn named(&self) -> [(&'static str, [u8; 48]); 4] {
        let [zero, one, two] = self.rtmrs;
        [("mrtd", self.mrtd), ("rtmr0", zero), ("rtmr1", one), ("rtmr2", two)]
    }

    /// Why it cannot tell one guest from another.
    pub fn flaw(&self) -> Option<String> {
        is_blank(self.rtmrs[1..].as_flattened()).then(|| {
            "rtmr1 and rtmr2 are zero, so no kernel was measured, and it cannot tell your image from a stranger's; on Azure, pin PCRs instead".into()
        })
    }
}

impl fmt::Display for TdxImage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(
            &self.named().map(|(name, it)| format!("{name} {}", hex::encode(it))).join(", "),
        )
    }
}
