//! Azure's paravisor, played in front of a real TPM, with its limits.

use std::io::{IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::thread::spawn;
use std::time::{Duration, Instant};

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use rbc_attest::Source;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};

use super::swtpm::{Link, Swtpm, read_frame};

const OWNER: u32 = 0x4000_0001;
const REPORT_INDEX: u32 = 0x0140_0001;
const USER_DATA_INDEX: u32 = 0x0140_0002;
const NV_WRITE: u32 = 0x137;
const NV_READ: u32 = 0x14E;
const QUOTE: u32 = 0x158;
const PCR_EXTEND: u32 = 0x182;
const RENEWAL: Duration = Duration::from_secs(2);
const MAX_NONCE_BYTES: usize = 50;
/// In swtpm's control protocol.
const SET_DATA_FD: [u8; 4] = [0, 0, 0, 16];

pub(crate) struct Paravisor {
    state: Arc<Mutex<State>>,
    swtpm: Swtpm,
}

struct State {
    tpm: Link,
    modulus: String,
    /// On SEV-SNP.
    signer: Option<PathBuf>,
    renewed: Option<Instant>,
}

impl Paravisor {
    /// It listens at `tpm` in `folder`. Without an SEV-SNP test `signer`, it runs on TDX.
    pub(crate) fn start(folder: &Path, signer: Option<PathBuf>) -> Self {
        let swtpm = Swtpm::start(folder.join("swtpm"));
        let key = swtpm.tool(
            "createprimary -G rsa2048:rsassa-sha256:null -c key \
             -a fixedtpm|fixedparent|sensitivedataorigin|userwithauth|noda|restricted|sign",
        );
        let modulus = key.lines().find_map(|line| line.strip_prefix("rsa: ")).unwrap();
        let modulus = URL_SAFE_NO_PAD.encode(hex::decode(modulus).unwrap());
        swtpm.tool("evictcontrol -c key 0x81000003");
        swtpm.tool(&format!("nvdefine {REPORT_INDEX} -s 2048 -a ownerread|ownerwrite"));
        let state =
            Arc::new(Mutex::new(State { tpm: swtpm.link(), modulus, signer, renewed: None }));
        let (listener, shared) = (UnixListener::bind(folder.join("tpm")).unwrap(), state.clone());
        spawn(move || listener.incoming().flatten().for_each(|guest| serve(guest, shared.clone())));
        Self { state, swtpm }
    }

    /// Reboots into an image that has this digest in the PCRs that firmware and a kernel extend.
    pub(crate) fn boot(&self, image: [u8; 32]) {
        let mut state = self.state.lock().unwrap();
        state.tpm.reset(&self.swtpm.control_socket());
        state.renewed = None;
        let digests = [&[0, 0, 0, 1, 0, 0x0B], &image[..]].concat();
        for pcr in [4, 9, 11] {
            state.tpm.call(PCR_EXTEND, &[pcr], &digests).unwrap();
        }
    }

    /// Passes for swtpm to one QEMU, which sends the socket for the guest's commands over this one.
    pub(crate) fn await_qemu(&self, path: &Path) {
        std::fs::remove_file(path).ok();
        let (listener, state) = (UnixListener::bind(path).unwrap(), self.state.clone());
        let control_socket = self.swtpm.control_socket();
        spawn(move || {
            let (mut qemu, _) = listener.accept().ok()?;
            let (mut swtpm, mut bytes) = (UnixStream::connect(control_socket).ok()?, [0; 4096]);
            loop {
                let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
                let mut passed = RecvAncillaryBuffer::new(&mut space);
                let into = &mut [IoSliceMut::new(&mut bytes)];
                let count = recvmsg(&qemu, into, &mut passed, RecvFlags::CMSG_CLOEXEC).ok()?.bytes;
                if let Some(RecvAncillaryMessage::ScmRights(mut sockets)) = passed.drain().next() {
                    assert_eq!(bytes[..count], SET_DATA_FD);
                    serve(sockets.next()?.into(), state.clone());
                    qemu.write_all(&[0; 4]).ok()?;
                } else if count == 0 {
                    return Some(());
                } else {
                    swtpm.write_all(&bytes[..count]).ok()?;
                    let count = swtpm.read(&mut bytes).ok()?;
                    qemu.write_all(&bytes[..count]).ok()?;
                }
            }
        });
    }
}

fn serve(mut guest: UnixStream, state: Arc<Mutex<State>>) {
    spawn(move || -> Option<()> {
        loop {
            let command = read_frame(&mut guest)?;
            let answer = state.lock().unwrap().answer(&command)?;
            guest.write_all(&answer).ok()?;
        }
    });
}

impl State {
    fn answer(&mut self, command: &[u8]) -> Option<Vec<u8>> {
        let word = |at: usize| u32::from_be_bytes(*command[at..].first_chunk().unwrap());
        if word(6) == NV_READ && word(14) == REPORT_INDEX && command.ends_with(&[0, 0]) {
            self.renew();
        } else if word(6) == QUOTE && word(18 + word(14) as usize) as usize >> 16 > MAX_NONCE_BYTES
        {
            return Some(vec![0x80, 1, 0, 0, 0, 10, 0, 0, 1, 0xD5]);
        }
        self.tpm.exchange(command)
    }

    fn renew(&mut self) {
        if self.renewed.is_some_and(|then| then.elapsed() < RENEWAL) {
            return;
        }
        self.renewed = Some(Instant::now());
        let data = self.tpm.call(NV_READ, &[OWNER, USER_DATA_INDEX], &[0, 64, 0, 0]);
        let claims = serde_json::json!({
            "keys": [{ "kid": "HCLAkPub", "kty": "RSA", "e": "AQAB", "n": self.modulus }],
            "user-data": hex::encode_upper(data.as_ref().map_or(&[0; 64][..], |sized| &sized[2..])),
        });
        let claims = claims.to_string().into_bytes();
        let vouched = [rbc_crypto::sha256(&claims).0, [0; 32]].concat().try_into().unwrap();
        let mut report = vec![0; 2048];
        let mut put = |at: usize, bytes: &[u8]| report[at..][..bytes.len()].copy_from_slice(bytes);
        put(0, b"HCLA\x02");
        match &self.signer {
            Some(signer) => put(32, &signed(signer, &vouched, "report.bin")),
            None => put(32 + 128, &vouched),
        }
        let kind = if self.signer.is_some() { 2 } else { 4 };
        put(1220, [1, kind, 1, claims.len() as u32].map(u32::to_le_bytes).as_flattened());
        put(1236, &claims);
        for (offset, piece) in [0u8, 4].into_iter().zip(report.chunks(1024)) {
            let rest = [&[4, 0], piece, &[offset, 0]].concat();
            self.tpm.call(NV_WRITE, &[OWNER, REPORT_INDEX], &rest).unwrap();
        }
    }
}

/// A `file` of a test signer's evidence.
pub(super) fn signed(signer: &Path, data: &[u8; 64], file: &str) -> Vec<u8> {
    let source = Source { test_signer: Some(signer.into()), ..Source::default() };
    source.collect(data, 0).unwrap().files().remove(file).unwrap()
}
