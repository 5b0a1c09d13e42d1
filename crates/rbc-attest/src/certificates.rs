//! Certificates that may vouch for a report, from wherever they came. None is trusted for being here.

use std::fs;
use std::path::Path;

use x509_cert::Certificate;
use x509_cert::der::{Decode, Encode, Reader, SliceReader};

use crate::{AttestError, read_small_file};

/// Files of certificates, by the ending of their names.
const ENDINGS: [&str; 4] = ["pem", "der", "crt", "cer"];
pub(crate) const MAX_FILE_BYTES: usize = 1 << 20;
pub(crate) const MAX_IN_FOLDER: usize = 4096;
/// Of those that a host or a peer supplies. A chain has three.
const MAX_SUPPLIED: usize = 8;
/// An entry of the host's table is a GUID, an offset and a length (GHCB specification, 4.1.8.1).
const TABLE_ENTRY_BYTES: usize = 24;

#[derive(Clone, Debug, Default)]
pub struct Certificates(pub(crate) Vec<Certificate>);

impl Certificates {
    /// Reads every .pem, .der, .crt or .cer file in `folder`.
    pub fn from_folder(folder: &Path) -> Result<Self, AttestError> {
        let mut found = Self::default();
        for entry in fs::read_dir(folder).map_err(|error| unreadable(folder, error))? {
            let path = entry.map_err(|error| unreadable(folder, error))?.path();
            let ending = path.extension().unwrap_or_default();
            if ENDINGS.iter().any(|known| ending.eq_ignore_ascii_case(known)) {
                found.add(Self::from_file(&path)?);
            }
            if found.0.len() > MAX_IN_FOLDER {
                return Err(unreadable(folder, format!("there are over {MAX_IN_FOLDER}")));
            }
        }
        Ok(found)
    }

    pub fn from_file(path: &Path) -> Result<Self, AttestError> {
        let bytes =
            read_small_file(path, MAX_FILE_BYTES).map_err(|error| unreadable(path, error))?;
        let parsed = Self::from_der(&bytes).or_else(|| Self::from_pem(&bytes));
        parsed.ok_or_else(|| unreadable(path, "it is neither PEM nor DER; replace or remove it"))
    }

    /// Takes what is usable from an extended report. The `sev` crate's reader follows the host's
    /// offsets unchecked, which would let the host read this process's memory.
    pub(crate) fn from_host_table(table: &[u8]) -> Self {
        let certificate = |entry: &[u8; TABLE_ENTRY_BYTES]| {
            let word = |at: usize| Some(u32::from_le_bytes(*entry[at..].first_chunk()?) as usize);
            Certificate::from_der(table.get(word(16)?..)?.get(..word(20)?)?).ok()
        };
        let entries = table.as_chunks().0.iter().take_while(|entry| entry[..16] != [0; 16]);
        Self(entries.take(MAX_SUPPLIED).filter_map(certificate).collect())
    }

    pub(crate) fn from_pem(text: &[u8]) -> Option<Self> {
        let blocks = pem::parse_many(text).ok().filter(|blocks| !blocks.is_empty())?;
        let blocks = blocks.iter().filter(|block| block.tag() == "CERTIFICATE");
        blocks
            .map(|block| Certificate::from_der(block.contents()).ok())
            .collect::<Option<_>>()
            .map(Self)
    }

    /// One or more, end to end.
    pub fn from_der(bytes: &[u8]) -> Option<Self> {
        let mut reader = SliceReader::new(bytes).ok()?;
        let mut certificates = vec![reader.decode().ok()?];
        while !reader.is_finished() && certificates.len() < MAX_SUPPLIED {
            certificates.push(reader.decode().ok()?);
        }
        reader.finish(Self(certificates)).ok()
    }

    /// End to end.
    pub fn to_der(&self) -> Vec<u8> {
        self.0.iter().flat_map(encode).collect()
    }

    pub fn to_pem(&self) -> String {
        let blocks =
            self.0.iter().map(|certificate| pem::Pem::new("CERTIFICATE", encode(certificate)));
        pem::encode_many(&blocks.collect::<Vec<_>>())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// When the last of them became valid, in seconds since 1970.
    pub(crate) fn last_issued(&self) -> u64 {
        let starts =
            self.0.iter().map(|it| it.tbs_certificate.validity.not_before.to_unix_duration());
        starts.max().unwrap_or_default().as_secs()
    }

    pub(crate) fn add(&mut self, other: Self) {
        self.0.extend(other.0);
    }
}

fn encode(certificate: &Certificate) -> Vec<u8> {
    // One that cannot be encoded again could not be verified either.
    certificate.to_der().unwrap_or_default()
}

fn unreadable(path: &Path, why: impl ToString) -> AttestError {
    let why = why.to_string();
    AttestError::Unavailable(format!("cannot read certificates from {}: {why}", path.display()))
}

pub(crate) fn public_key(certificate: &Certificate) -> &[u8] {
    certificate.tbs_certificate.subject_public_key_info.subject_public_key.raw_bytes()
}

/// The value of the extension with this object identifier.
pub(crate) fn extension<'a>(certificate: &'a Certificate, oid: &[u64]) -> Option<&'a [u8]> {
    let mut extensions = certificate.tbs_certificate.extensions.iter().flatten();
    let found = extensions.find(|each| each.extn_id.arcs().map(u64::from).eq(oid.iter().copied()));
    Some(found?.extn_value.as_bytes())
}

#[cfg(test)]
mod tests {
    use sev::certs::snp::builtin::milan;
    use sev::firmware::host::{CertTableEntry, CertType};

    use super::*;

    #[test]
    fn the_hosts_table_is_read_only_within_its_bounds() {
        let [ark, ask] = [milan::ark(), milan::ask()].map(|each| each.unwrap().to_der().unwrap());
        let entries = [
            (CertType::CRL, vec![1; 40]),
            (CertType::ARK, ark.clone()),
            (CertType::ASK, ask.clone()),
        ];
        let entries = entries.map(|(kind, bytes)| CertTableEntry::new(kind, bytes));
        let mut table = CertTableEntry::cert_table_to_vec_bytes(&entries).unwrap();
        assert_eq!(Certificates::from_host_table(&table).to_der(), [&ark[..], &ask].concat());
        assert_eq!(Certificates::from_host_table(&table[..table.len() - 1]).to_der(), ark);
        table[TABLE_ENTRY_BYTES + 16..][..8].fill(0xFF);
        assert_eq!(Certificates::from_host_table(&table).to_der(), ask);
        assert!(Certificates::from_host_table(&[0xFF; 100]).is_empty());
    }
}
