//! The paravisor's report: the hardware's own, and claims whose hash that carries. The headers
//! around them are not signed.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD_INDIFFERENT as BASE64URL;
use ring::digest::{SHA256, digest};
use ring::signature::RsaPublicKeyComponents;
use serde::Deserialize;

use crate::snp::REPORT_BYTES;
use crate::{AttestError, Check, Report};

const MAGIC: &[u8] = b"HCLA";
const HARDWARE: usize = 32;
const KIND: usize = 1224;
const HASH: usize = 1228;
const CLAIMS_LENGTH: usize = 1232;
const CLAIMS: usize = 1236;

const SNP: u32 = 2;
const TDX: u32 = 4;
const HASH_SHA256: u32 = 1;
const TD_REPORT_BYTES: usize = 1024;
const TD_REPORT_DATA: usize = 128;

/// Well formed, and not yet verified.
#[derive(Clone)]
pub(crate) struct Hcl {
    bytes: Vec<u8>,
    is_snp: bool,
    /// What the hardware must have signed.
    pub(super) vouched: [u8; 64],
    pub(super) user_data: [u8; 64],
    /// The key that signs the TPM's quotes.
    pub(super) key: RsaPublicKeyComponents<Vec<u8>>,
}

#[derive(Deserialize)]
struct Claims {
    keys: Vec<Key>,
    #[serde(rename = "user-data", with = "hex")]
    user_data: [u8; 64],
}

/// A JSON web key. Only one for RSA has the last two.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Key {
    kid: String,
    n: String,
    e: String,
}

impl Hcl {
    pub(super) fn parse(bytes: &[u8]) -> Result<Self, AttestError> {
        let malformed = |why: &str| Check::Format.fails(format!("the paravisor's report {why}"));
        if !bytes.starts_with(MAGIC) || bytes.len() < CLAIMS {
            return Err(malformed("lacks its header"));
        }
        let word =
            |at: usize| u32::from_le_bytes(*bytes[at..].first_chunk().expect("in the header"));
        if ![SNP, TDX].contains(&word(KIND)) {
            return Err(malformed("is from neither SEV-SNP nor TDX; use a confidential VM"));
        } else if word(HASH) != HASH_SHA256 {
            return Err(malformed("uses another hash than SHA-256, which needs a newer rbc"));
        }
        let text = bytes[CLAIMS..].get(..word(CLAIMS_LENGTH) as usize);
        let text = text.ok_or_else(|| malformed("ends before its claims do"))?;
        let Claims { keys, user_data } =
            serde_json::from_slice(text).map_err(|_| malformed("has malformed claims"))?;
        let key = keys.iter().find(|key| key.kid == "HCLAkPub").and_then(|Key { n, e, .. }| {
            Some(RsaPublicKeyComponents {
                n: BASE64URL.decode(n).ok()?,
                e: BASE64URL.decode(e).ok()?,
            })
        });
        let key = key.ok_or_else(|| malformed("has no key for the TPM's quotes"))?;
        let mut vouched = [0; 64];
        vouched[..32].copy_from_slice(digest(&SHA256, text).as_ref());
        Ok(Self { bytes: bytes.to_vec(), is_snp: word(KIND) == SNP, vouched, user_data, key })
    }

    pub(crate) fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// `None` on TDX.
    pub(crate) fn snp_report(&self) -> Result<Option<Report>, AttestError> {
        self.is_snp.then(|| Report::parse(&self.bytes[HARDWARE..][..REPORT_BYTES])).transpose()
    }

    /// It has only a MAC, so it counts for nothing until the host has turned it into a quote.
    pub(super) fn td_report(&self) -> &[u8] {
        &self.bytes[HARDWARE..][..TD_REPORT_BYTES]
    }

    /// It is read in pieces, between which another process can have it renewed.
    pub(super) fn is_whole(&self) -> Result<bool, AttestError> {
        Ok(match self.snp_report()? {
            Some(report) => report.report_data() == self.vouched,
            None => self.td_report()[TD_REPORT_DATA..].starts_with(&self.vouched),
        })
    }
}
