//! The TPM's quote, and what links it to the hardware.

use std::collections::BTreeMap;

use ring::digest::{SHA256, digest};
use ring::signature::RSA_PKCS1_2048_8192_SHA256;
use tpm2_protocol::TpmUnmarshal;
use tpm2_protocol::data::{TpmsAttest, TpmsQuoteInfo, TpmuAttest};

use super::hcl::Hcl;
use super::tpm::{ALL_PCRS, Bank, selection};
use crate::evidence::Hardware;
use crate::verify::is_blank;
use crate::{AttestError, Check, Pins, Trail};

/// The firmware's added drivers; boot programs; the initrd; a unified kernel image's sections; its command line and credentials;
/// system extensions. Through any that is left out, a stranger can add code.
const IMAGE_PCRS: [u8; 6] = [2, 4, 9, 11, 12, 13];
pub(super) const CONFIGURATION_PCR: u8 = 8;

/// An image, by the SHA-256 values of some PCRs.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Pcrs(pub BTreeMap<u8, [u8; 32]>);

/// Well formed, and not yet verified.
#[derive(Clone)]
pub(crate) struct Vtpm {
    pub(crate) hcl: Hcl,
    pub(crate) message: Vec<u8>,
    pub(crate) signature: Vec<u8>,
    pub(crate) pcrs: Box<Bank>,
    nonce: Vec<u8>,
    quoted: Box<TpmsQuoteInfo>,
}

impl Vtpm {
    pub(crate) fn parse(
        hcl: &[u8],
        message: &[u8],
        signature: &[u8],
        pcrs: &[u8],
    ) -> Result<Self, AttestError> {
        let Ok((TpmsAttest { extra_data, attested: TpmuAttest::Quote(quoted), .. }, [])) =
            TpmsAttest::unmarshal(message)
        else {
            return Err(Check::Format.fails("the TPM's message is no quote"));
        };
        let pcrs = Some(pcrs.as_chunks()).filter(|(_, rest)| rest.is_empty());
        let pcrs = pcrs.and_then(|(values, _)| Bank::try_from(values).ok());
        Ok(Self {
            hcl: Hcl::parse(hcl)?,
            message: message.to_vec(),
            signature: signature.to_vec(),
            pcrs: pcrs.ok_or_else(|| Check::Format.fails("it does not have 24 PCRs"))?.into(),
            nonce: extra_data.to_vec(),
            quoted: quoted.into(),
        })
    }

    pub(crate) fn user_data(&self) -> [u8; 64] {
        self.hcl.user_data
    }

    pub(crate) fn nonce(&self) -> &[u8] {
        &self.nonce
    }

    pub(crate) fn configuration(&self) -> &[u8] {
        &self.pcrs[usize::from(CONFIGURATION_PCR)]
    }

    pub(crate) fn image(&self) -> Pcrs {
        Pcrs(IMAGE_PCRS.map(|number| (number, self.pcrs[usize::from(number)])).into())
    }

    pub(crate) fn facts(&self) -> Vec<(String, String)> {
        let mut shown = self.image().0;
        shown.insert(CONFIGURATION_PCR, self.pcrs[usize::from(CONFIGURATION_PCR)]);
        let pcrs = shown.iter().map(|(number, value)| (format!("pcr{number}"), hex::encode(value)));
        let data = [("user data", &self.hcl.user_data[..]), ("nonce", &self.nonce)];
        pcrs.chain(data.map(|(name, value)| (name.into(), hex::encode(value)))).collect()
    }

    pub(super) fn has_quoted_its_pcrs(&self) -> bool {
        // Without the selection, the same values could be those of other PCRs.
        self.quoted.pcr_select == selection(ALL_PCRS)
            && *self.quoted.pcr_digest == *digest(&SHA256, self.pcrs.as_flattened()).as_ref()
    }

    /// The `hardware` must have been verified.
    pub(crate) fn verify(&self, hardware: &Hardware, trail: &mut Trail) -> Result<(), AttestError> {
        if let Hardware::Snp(report, _) = hardware {
            trail.require(
                Check::Vmpl,
                report.vmpl() == 0,
                "the paravisor asked, at VMPL 0",
                || format!("it was asked for at VMPL {}, and not by the paravisor", report.vmpl()),
            )?;
        }
        let shown = "the hardware signed the paravisor's claims, which name the TPM's key";
        trail.require(Check::Claims, hardware.data() == self.hcl.vouched, shown, || {
            "the hardware did not sign the paravisor's claims".into()
        })?;
        let signed =
            self.hcl.key.verify(&RSA_PKCS1_2048_8192_SHA256, &self.message, &self.signature);
        trail.require(
            Check::TpmQuote,
            signed.is_ok(),
            "that key signed the TPM's quote",
            || "the paravisor's TPM did not sign it".into(),
        )?;
        trail.require(Check::Pcrs, self.has_quoted_its_pcrs(), "the quote is of these 24", || {
            "the TPM has quoted other PCRs or values than these".into()
        })
    }

    pub(crate) fn check_pins(
        &self,
        hardware: &Hardware,
        pins: &Pins,
        trail: &mut Trail,
    ) -> Result<(), AttestError> {
        let paravisor = hardware.launch_measurement();
        let is_listed = pins.paravisors.contains(&paravisor)
            || matches!(hardware, Hardware::Snp(it, _) if pins.paravisor_signers.contains(&it.id_key()));
        trail.require(Check::Paravisor, is_listed, "it or its signer is listed", || {
            format!("it has {}, which `paravisors` does not allow", hex::encode(paravisor))
        })?;
        let differences = |image: &Pcrs| {
            let own = image
                .0
                .iter()
                .map(|(number, pin)| (number, pin, self.pcrs.get(usize::from(*number))));
            let unlike = own.filter(|(_, pin, own)| Some(*pin) != *own);
            let shown = unlike.map(|(number, _, own)| {
                format!("pcr{number} {}", hex::encode(own.unwrap_or(&[0; 32])))
            });
            Vec::from_iter(shown)
        };
        let nearest = pins.azure.iter().map(differences).min_by_key(Vec::len);
        let nearest =
            nearest.ok_or_else(|| Check::Image.fails("the policy has no [[attestation.azure]]"))?;
        trail.require(Check::Image, nearest.is_empty(), "its PCRs are listed", || {
            format!(
                "it has {}, which the nearest [[attestation.azure]] does not allow",
                nearest.join(", ")
            )
        })
    }
}

impl Pcrs {
    /// Why they cannot tell one guest from another, or cannot be pinned.
    pub fn flaw(&self) -> Option<String> {
        let stranger = "so it cannot tell your image from a stranger's";
        if let Some(number) = IMAGE_PCRS.iter().find(|number| !self.0.contains_key(number)) {
            return Some(format!(
                "pcr{number} is missing, {stranger}; `make image` prints all six"
            ));
        } else if is_blank(&self.0[&4]) {
            return Some(format!("pcr4 is zero: no boot program was measured, {stranger}"));
        } else if self.0.contains_key(&CONFIGURATION_PCR) {
            return Some(
                "pcr8 is for the configuration, which rbc checks itself; remove it".into(),
            );
        }
        let late = self.0.keys().find(|number| **number > 15)?;
        Some(format!("pcr{late} proves nothing, because only 0 to 15 cannot be reset; remove it"))
    }
}
