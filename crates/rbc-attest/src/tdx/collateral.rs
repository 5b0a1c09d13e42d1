//! What Intel has signed about a kind of machine, from wherever it came.

use std::fs;
use std::path::Path;

use dcap_qvl::{QeIdentity, QuoteCollateralV3, TcbInfo};
use x509_cert::crl::CertificateList;
use x509_cert::der::{DateTime, Decode};

use super::Quote;
use crate::certificates::{MAX_FILE_BYTES, MAX_IN_FOLDER};
use crate::{AttestError, Certificates, read_small_file};

/// Well formed, and not yet verified.
#[derive(Clone)]
pub(crate) struct Collateral {
    pub(super) signed: Box<QuoteCollateralV3>,
    fmspc: String,
    /// Intel raises it each time that it judges firmware anew.
    evaluation: u32,
    /// When its last part was issued, and when its first expires, in seconds since 1970.
    pub(super) issued: u64,
    pub(super) expires: u64,
}

impl Collateral {
    /// The error reads on from the file's name.
    pub(crate) fn parse(text: &[u8]) -> Result<Self, String> {
        let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
        let signed = serde_json::from_slice(text).map_err(|error| error.to_string());
        signed.and_then(Self::new).map_err(|why| format!("is not Intel's collateral: {why}"))
    }

    fn new(mut signed: QuoteCollateralV3) -> Result<Self, String> {
        // It is one machine's, and would stand in for the chain of every other's quote.
        signed.pck_certificate_chain = None;
        let part = |name: &str| format!("its {name} is malformed");
        let tcb: TcbInfo = serde_json::from_str(&signed.tcb_info).map_err(|_| part("tcb_info"))?;
        let enclave: QeIdentity =
            serde_json::from_str(&signed.qe_identity).map_err(|_| part("qe_identity"))?;
        let date = |text: &str| text.parse::<DateTime>().map_err(|_| part("date"));
        let mut spans = vec![
            (date(&tcb.issue_date)?, Some(date(&tcb.next_update)?)),
            (date(&enclave.issue_date)?, Some(date(&enclave.next_update)?)),
        ];
        for list in [&signed.root_ca_crl, &signed.pck_crl] {
            let list = CertificateList::from_der(list).map_err(|_| part("CRL"))?.tbs_cert_list;
            spans.push((
                list.this_update.to_date_time(),
                list.next_update.map(|it| it.to_date_time()),
            ));
        }
        let seconds = |time: DateTime| time.unix_duration().as_secs();
        let mut issued = spans.iter().map(|(from, _)| seconds(*from)).max().unwrap_or(0);
        for chain in [&signed.tcb_info_issuer_chain, &signed.qe_identity_issuer_chain] {
            let chain = Certificates::from_pem(chain.as_bytes()).ok_or_else(|| part("chain"))?;
            issued = issued.max(chain.last_issued());
        }
        Ok(Self {
            signed: signed.into(),
            fmspc: tcb.fmspc,
            evaluation: tcb.tcb_evaluation_data_number.min(enclave.tcb_evaluation_data_number),
            issued,
            expires: spans.iter().filter_map(|(_, to)| to.map(seconds)).min().unwrap_or(0),
        })
    }

    pub(crate) fn to_json(&self) -> Vec<u8> {
        serde_json::to_vec(&self.signed).expect("it is only strings")
    }

    pub(super) fn is_for(&self, quote: &Quote) -> bool {
        self.fmspc.eq_ignore_ascii_case(&hex::encode(quote.fmspc))
    }

    /// Of the one that is `known` and the .json files in `folder`, the newest for `quote`.
    pub(crate) fn newest(
        mut known: Option<Self>,
        folder: &Path,
        quote: &Quote,
    ) -> Result<Option<Self>, AttestError> {
        let failed = |path: &Path, why: String| {
            AttestError::Unavailable(format!("{} {why}; replace or remove it", path.display()))
        };
        let unreadable = |why: String| {
            AttestError::Unavailable(format!(
                "cannot read collateral from {}: {why}",
                folder.display()
            ))
        };
        let rank = |it: &Self| (it.is_for(quote), it.evaluation, it.issued);
        let entries = fs::read_dir(folder).map_err(|error| unreadable(error.to_string()))?;
        for (count, entry) in entries.enumerate() {
            let path = entry.map_err(|error| unreadable(error.to_string()))?.path();
            if count == MAX_IN_FOLDER {
                return Err(unreadable(format!("it has over {MAX_IN_FOLDER} files")));
            } else if path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("json")) {
                let text = read_small_file(&path, MAX_FILE_BYTES);
                let text =
                    text.map_err(|error| failed(&path, format!("cannot be read ({error})")))?;
                let found = Self::parse(&text).map_err(|why| failed(&path, why))?;
                known = known.into_iter().chain([found]).max_by_key(rank);
            }
        }
        Ok(known.filter(|it| it.is_for(quote)))
    }
}
