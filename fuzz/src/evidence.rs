//! What a peer or the host offers as evidence. The samples come from the test signers.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;
use std::time::UNIX_EPOCH;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use rbc_attest::{Certificates, Evidence, Policy, Source, Trail, verify};
use rbc_crypto::sha256;

use crate::edited;

struct Sample {
    encoded: Vec<u8>,
    facts: Vec<(String, String)>,
    policy: Policy,
}

static TDX: LazyLock<Sample> = LazyLock::new(|| {
    let (_parent, source) = signer("make-tdx-test-signer");
    let root = source.test_signer.as_ref().unwrap().join("root.pem");
    Sample::new(&source.collect(&[7; 64], 0).unwrap(), &root)
});

static AZURE: LazyLock<Sample> = LazyLock::new(|| {
    let (_parent, source) = signer("make-test-signer");
    let folder = source.test_signer.as_deref().unwrap();
    let openssl =
        |line: &str| run(Command::new("openssl").current_dir(folder).args(line.split(' ')));
    openssl("genrsa -out tpm.key 2048");
    let modulus = openssl("rsa -in tpm.key -noout -modulus");
    let modulus = URL_SAFE_NO_PAD.encode(hex::decode(modulus["Modulus=".len()..].trim()).unwrap());
    let key = serde_json::json!({ "kid": "HCLAkPub", "e": "AQAB", "n": modulus });
    let claims = serde_json::json!({ "keys": [key], "user-data": "07".repeat(64) }).to_string();
    let vouched = [sha256(claims.as_bytes()).0, [0; 32]].concat().try_into().unwrap();
    let report = source.collect(&vouched, 0).unwrap().files().remove("report.bin").unwrap();
    let header = [0, 1, 2, 1, claims.len() as u32].map(u32::to_le_bytes);
    let hcl = [b"HCLA", &[0; 28][..], &report, header.as_flattened(), claims.as_bytes()].concat();
    let pcrs = [9; 24 * 32];
    let (nonce, digest) = (hex::encode([8; 32]), hex::encode(sha256(&pcrs).0));
    let message = format!(
        "ff54434780180000 0020{nonce} {} 00000001000b03ffffff 0020{digest}",
        "00".repeat(25)
    );
    let message = hex::decode(message.replace(' ', "")).unwrap();
    for (name, bytes) in
        [("hcl-report.bin", &hcl[..]), ("pcrs.bin", &pcrs), ("tpm-quote.msg", &message)]
    {
        fs::write(folder.join(name), bytes).unwrap();
    }
    openssl("dgst -sha256 -sign tpm.key -out tpm-quote.sig tpm-quote.msg");
    Sample::new(&Evidence::from_folder(folder).unwrap(), &folder.join("ark.pem"))
});

/// A quote and its collateral.
pub fn tdx(input: &[u8]) -> bool {
    TDX.judge(input)
}

/// The paravisor's report, the SEV-SNP report in that, the certificates and the TPM's quote.
pub fn azure(input: &[u8]) -> bool {
    AZURE.judge(input)
}

/// Each answer that a TPM gives on the way to that evidence. The host can supply a TPM of its own.
pub fn tpm(input: &[u8]) -> bool {
    let (answers, folder) = (edited(&ANSWERS, input), tempfile::tempdir().unwrap());
    let listener = UnixListener::bind(folder.path().join("tpm")).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let ((mut guest, _), mut rest) = (listener.accept().unwrap(), &answers[..]);
            while guest.read(&mut [0; 4096]).is_ok_and(|count| count > 0)
                && let Some([.., high, low]) = rest.first_chunk::<6>()
            {
                let size = usize::from(u16::from_be_bytes([*high, *low])).clamp(6, rest.len());
                guest.write_all(rest.split_off(..size).unwrap()).ok();
            }
        });
        let source = Source { test_signer: Some(folder.path().into()), ..Source::default() };
        source.collect(&[7; 64], 0).is_ok()
    })
}

static ANSWERS: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let files = Evidence::decode(&AZURE.encoded).unwrap().files();
    let sized = |bytes: &[u8]| format!("{:04x}{}", bytes.len(), hex::encode(bytes));
    let frame = |tag, body: String| format!("{tag}{:08x}00000000{body}", 10 + body.len() / 2);
    let authorized = |body: String| frame(8002, format!("{:08x}{body}0000010000", body.len() / 2));
    let index = |size: usize| frame(8001, format!("000e01400001000b200200020000{size:04x}0000"));
    let report = &files["hcl-report.bin"];
    let mut answers = vec![index(report.len()), index(64), authorized(String::new())];
    answers.extend(report.chunks(1024).map(|piece| authorized(sized(piece))));
    answers.extend(files["pcrs.bin"].chunks(8 * 32).map(|values| {
        let values = String::from_iter(values.chunks(32).map(sized));
        frame(8001, format!("0000000100000001000b03ff000000000008{values}"))
    }));
    let (message, signature) = (sized(&files["tpm-quote.msg"]), sized(&files["tpm-quote.sig"]));
    answers.push(authorized(format!("{message}0014000b{signature}")));
    hex::decode(answers.concat()).unwrap()
});

impl Sample {
    fn new(evidence: &Evidence, root: &Path) -> Self {
        let policy =
            Policy { test_roots: Certificates::from_file(root).unwrap(), ..Policy::default() };
        Self { encoded: evidence.encode().unwrap(), facts: evidence.facts(), policy }
    }

    /// An edit that passes must have changed nothing that counts.
    fn judge(&self, input: &[u8]) -> bool {
        let Ok(evidence) = Evidence::decode(&edited(&self.encoded, input)) else { return false };
        let (facts, now) = (evidence.facts(), UNIX_EPOCH.elapsed().unwrap().as_secs());
        let passes = verify(&evidence, &self.policy, now, &mut Trail::default()).is_ok();
        assert!(!passes || facts == self.facts);
        passes
    }
}

fn signer(script: &str) -> (tempfile::TempDir, Source) {
    let parent = tempfile::tempdir().unwrap();
    let folder = parent.path().join("signer");
    run(Command::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("../scripts").join(script))
        .arg(&folder));
    (parent, Source { test_signer: Some(folder), ..Source::default() })
}

fn run(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}
