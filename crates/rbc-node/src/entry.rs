//! The record's format in the ledger.
//!
//! An entry is the format version, the record as JSON, and an HMAC over the label, the entry's
//! index and those bytes. So the ledger can neither make up a record nor move one.

use rbc_crypto::{Codec, Keys};
use rbc_recovery::{FEATURES, RECORD_VERSION, Record};
use rbc_types::VolumeId;
use serde::Deserialize;

use crate::RegisterError;

/// What can be read of any record, whatever else it has.
#[derive(Deserialize)]
struct Head {
    volume: VolumeId,
    #[serde(default)]
    features: Vec<String>,
    #[serde(default)]
    fate: serde_json::Value,
}

/// Whether it says that its volume is destroyed. Only that volume's key could tell if it is true,
/// but whoever can forge an entry can also remove one.
pub(crate) fn is_tombstone(entry: &[u8]) -> bool {
    let json = entry.get(8..entry.len().saturating_sub(32)).unwrap_or_default();
    serde_json::from_slice(json).is_ok_and(|head: Head| head.fate == "destroyed")
}

fn signed_part(label: &str, index: u64, body: &[u8]) -> Vec<u8> {
    [&(label.len() as u64).to_le_bytes(), label.as_bytes(), &index.to_le_bytes(), body].concat()
}

pub(crate) fn encode(keys: &Keys, label: &str, index: u64, record: &Record) -> Vec<u8> {
    let mut entry = record.version.to_le_bytes().to_vec();
    serde_json::to_writer(&mut entry, record).expect("a record has only string keys");
    keys.ledger.sign(&signed_part(label, index, &entry)).put(&mut entry);
    entry
}

pub(crate) fn decode(
    keys: &Keys,
    label: &str,
    index: u64,
    entry: &[u8],
) -> Result<Record, RegisterError> {
    let (body, tag) = entry.split_last_chunk::<32>().ok_or(RegisterError::Damaged)?;
    let mut json = body;
    let version = u64::take(&mut json).ok_or(RegisterError::Damaged)?;
    let head = serde_json::from_slice::<Head>(json);
    if index >= 1 << 62 || !keys.ledger.verify(&signed_part(label, index, body), tag) {
        // This decides only whether a founding may take its place.
        let is_another = head.is_ok_and(|head| head.volume != keys.volume);
        return Err(if is_another { RegisterError::Forged } else { RegisterError::Damaged });
    }
    if version > RECORD_VERSION {
        return Err(RegisterError::Newer(version));
    }
    let mut features = head.into_iter().flat_map(|head| head.features);
    if let Some(unknown) = features.find(|name| !FEATURES.contains(&name.as_str())) {
        return Err(RegisterError::UnknownFeature(unknown));
    }
    let record = serde_json::from_slice(json).ok().filter(|_| version > 0);
    let record = Record { version, ..record.ok_or(RegisterError::Damaged)? };
    record.validate()?;
    Ok(record)
}

#[cfg(test)]
mod tests {
    use rbc_crypto::VolumeKey;
    use rbc_recovery::Commit;

    use super::*;

    fn sample() -> (Keys, Record) {
        let volume = VolumeId([1; 16]);
        (
            VolumeKey::new([7; 32].into()).derive(volume),
            Record::new(volume, Some(9), 0, Commit::Disk, vec!["a".into()]),
        )
    }

    #[test]
    fn an_entry_counts_only_under_its_own_label_and_index() {
        let (keys, record) = sample();
        let entry = encode(&keys, "v", 5, &record);
        assert_eq!(decode(&keys, "v", 5, &entry), Ok(record));
        assert_eq!(decode(&keys, "v", 6, &entry), Err(RegisterError::Damaged));
        assert_eq!(decode(&keys, "w", 5, &entry), Err(RegisterError::Damaged));
        for at in 0..entry.len() {
            let mut changed = entry.clone();
            changed[at] ^= 1;
            let refusal = decode(&keys, "v", 5, &changed).unwrap_err();
            assert!(matches!(refusal, RegisterError::Damaged | RegisterError::Forged));
        }
    }

    #[test]
    fn a_newer_format_is_named() {
        let (keys, _) = sample();
        let mut entry = 3u64.to_le_bytes().to_vec();
        keys.ledger.sign(&signed_part("v", 1, &entry)).put(&mut entry);
        assert_eq!(decode(&keys, "v", 1, &entry), Err(RegisterError::Newer(3)));
    }

    #[test]
    fn an_unknown_feature_is_named() {
        let (keys, record) = sample();
        let entry = encode(&keys, "v", 1, &Record { features: ["moved".into()].into(), ..record });
        assert_eq!(
            decode(&keys, "v", 1, &entry),
            Err(RegisterError::UnknownFeature("moved".into()))
        );
    }

    #[test]
    fn version_1_takes_no_field_that_its_readers_would_drop() {
        let (keys, record) = sample();
        let old = Record { version: 1, ..record };
        assert_eq!(decode(&keys, "v", 1, &encode(&keys, "v", 1, &old)).as_ref(), Ok(&old));
        assert!(Record { policies: [Default::default()].into(), ..old }.validate().is_err());
    }
}
