//! Evidence from Azure and TDX, with a change to a signed part.

use std::fs;
use std::ops::Range;
use std::path::Path;

use rbc_attest::{Certificates, Evidence, Policy, TdxFloor, Trail, verify};
use serde_json::Value;

use crate::recordings;

const COLLATERAL: [&str; 8] = [
    "tcb_info",
    "tcb_info_signature",
    "tcb_info_issuer_chain",
    "qe_identity",
    "qe_identity_signature",
    "qe_identity_issuer_chain",
    "root_ca_crl",
    "pck_crl",
];

pub(crate) fn a_change_to_any_signed_part_is_refused() {
    let sets = ["azure", "tdx"].map(|group| fs::read_dir(recordings().join(group)).unwrap());
    let sets = sets.into_iter().flatten().map(|entry| entry.unwrap().path());
    let passed =
        Vec::from_iter(sets.filter(|set| set.join("facts.json").exists()).map(change_each));
    assert_eq!((passed.len(), passed.iter().filter(|it| **it).count()), (17, 13));
}

/// Returns whether it passes unchanged.
fn change_each(set: impl AsRef<Path>) -> bool {
    let (set, copy) = (set.as_ref(), tempfile::tempdir().unwrap());
    let facts: Value = serde_json::from_slice(&fs::read(set.join("facts.json")).unwrap()).unwrap();
    let mut files = Evidence::from_folder(set).unwrap().files();
    files.remove("nonce.bin");
    // AMD's other two certificates are built in.
    if files.remove("certs.pem").is_some() {
        let vcek = Certificates::from_file(&set.join("vcek.pem")).unwrap();
        files.insert("vcek.der".into(), vcek.to_der());
    }
    files.iter().for_each(|(name, bytes)| fs::write(copy.path().join(name), bytes).unwrap());
    let policy = Policy { tdx: Some(TdxFloor::any()), ..Policy::default() };
    let passes = || {
        let at = facts["verify_at"].as_u64().unwrap();
        let evidence = Evidence::from_folder(copy.path());
        evidence.and_then(|it| verify(&it, &policy, at, &mut Trail::default())).is_ok()
    };
    for (name, bytes) in &files {
        for part in signed_parts(name, bytes) {
            let step = if std::env::var_os("RBC_SOAK").is_some() { 1 } else { part.len() / 12 + 1 };
            for at in part.clone().step_by(step).chain([part.end - 1]) {
                if bytes[at] == b'\n' && bytes[part.clone()].is_ascii() {
                    continue;
                }
                let mut changed = bytes.clone();
                changed[at] = match bytes[at] {
                    // So that text stays well formed.
                    b'0' => b'1',
                    byte if byte.is_ascii_alphanumeric() => b'0',
                    byte => byte ^ 1 << (at % 8),
                };
                fs::write(copy.path().join(name), changed).unwrap();
                assert!(!passes(), "{} passes with byte {at} of {name} changed", set.display());
            }
        }
        fs::write(copy.path().join(name), bytes).unwrap();
    }
    passes()
}

fn signed_parts(name: &str, bytes: &[u8]) -> Vec<Range<usize>> {
    let word = |at: usize| u32::from_le_bytes(*bytes[at..].first_chunk().unwrap()) as usize;
    let find = |from: usize, text: &str| {
        from + bytes[from..].windows(text.len()).position(|it| it == text.as_bytes()).unwrap()
    };
    // The digits of the first certificate from there on, up to its padding.
    let certificate = |from| find(find(from, "BEGIN CERT"), "MII")..find(from, "-----END CERT") - 6;
    match name {
        "quote.bin" | "td-quote.bin" => {
            let body = if bytes[0] == 4 { 632 } else { 54 + word(50) };
            let enclave = body + 4 + 128 + 6;
            let issuer = find(find(0, "END CERT"), "BEGIN CERT");
            let proof = [body + 4..body + 68, body + 68..body + 132];
            let vouching = [
                enclave..enclave + 384,
                enclave + 384..enclave + 448,
                enclave + 450..enclave + 482,
            ];
            [&[0..48, 48..body, certificate(0), certificate(issuer)][..], &proof, &vouching]
                .concat()
        }
        "collateral.json" => Vec::from(COLLATERAL.map(|key| {
            let start = find(0, &format!("\"{key}\":\"")) + key.len() + 4;
            let text = serde_json::from_slice::<Value>(bytes).unwrap()[key].to_string();
            if key.ends_with("chain") { certificate(start) } else { start..start + text.len() - 2 }
        })),
        "hcl-report.bin" => {
            let report =
                [32..32 + 0x2A0, 32 + 0x2A0..32 + 0x330].into_iter().filter(|_| word(1224) == 2);
            report.chain(std::iter::once(1236..1236 + word(1232))).collect()
        }
        "vcek.der" => {
            let signed = usize::from(u16::from_be_bytes([bytes[6], bytes[7]]));
            vec![4..8 + signed, bytes.len() - 512..bytes.len()]
        }
        _ => Vec::from_iter(std::iter::once(0..bytes.len())),
    }
}
