//! The few commands that rbc sends to a TPM.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use tpm2_protocol::basic::TpmHandle;
use tpm2_protocol::constant::{MAX_NV_BUFFER_SIZE, TPM_MAX_COMMAND_SIZE};
use tpm2_protocol::data::{
    TpmAlgId, TpmRc, TpmRcBase, TpmSt, TpmaNv, TpmlDigestValues, TpmlPcrSelection, TpmsAuthCommand,
    TpmsNvPublic, TpmsPcrSelection, TpmsSchemeHash, TpmtHa, TpmtSigScheme, TpmuHa, TpmuSigScheme,
    TpmuSignature,
};
use tpm2_protocol::frame::{
    TpmFrame, TpmNvDefineSpaceCommand, TpmNvDefineSpaceResponse, TpmNvReadCommand,
    TpmNvReadPublicCommand, TpmNvReadPublicResponse, TpmNvReadResponse, TpmNvWriteCommand,
    TpmNvWriteResponse, TpmPcrExtendCommand, TpmPcrExtendResponse, TpmPcrReadCommand,
    TpmPcrReadResponse, TpmQuoteCommand, TpmQuoteResponse, TpmResponse, TpmUnmarshalBody,
    tpm_marshal_command,
};
use tpm2_protocol::{TpmError, TpmMarshal, TpmWriter};

/// The SHA-256 values of PCRs 0 to 23.
pub(super) type Bank = [[u8; 32]; 24];
pub(super) const ALL_PCRS: [u8; 3] = [0xFF; 3];

const OWNER: u32 = 0x4000_0001;
const PASSWORD_SESSION: u32 = 0x4000_0009;
/// For a stand-in's answer. The kernel has limits of its own for a device.
const PATIENCE: Duration = Duration::from_secs(30);

pub(super) struct Tpm(File);

#[derive(Debug, thiserror::Error)]
pub(super) enum Failure {
    #[error("{0}")]
    Io(#[from] io::Error),
    #[error("the TPM answers {0}")]
    Refused(TpmRc),
    #[error("the TPM's answer is malformed: {0}")]
    Malformed(#[from] TpmError),
    #[error("{0}")]
    Unfit(&'static str),
}

/// SHA-256 PCRs, by a bit for each.
pub(super) fn selection(bits: [u8; 3]) -> TpmlPcrSelection {
    let (mut list, pcr_select) =
        (TpmlPcrSelection::new(), bits[..].try_into().expect("it takes four"));
    list.try_push(TpmsPcrSelection { hash: TpmAlgId::Sha256, pcr_select }).expect("it takes eight");
    list
}

impl Tpm {
    pub(super) fn open(path: &Path) -> Result<Self, Failure> {
        if !path.metadata()?.file_type().is_socket() {
            return Ok(Self(File::options().read(true).write(true).open(path)?));
        }
        let socket = UnixStream::connect(path)?;
        socket.set_read_timeout(Some(PATIENCE))?;
        Ok(Self(OwnedFd::from(socket).into()))
    }

    /// `None` if there is no such index.
    pub(super) fn size_of(&mut self, index: u32) -> Result<Option<u16>, Failure> {
        let command = TpmNvReadPublicCommand { handles: [index.into()] };
        match self.call::<TpmNvReadPublicResponse>(&command, TpmSt::NoSessions) {
            Ok(answer) => Ok(Some(answer.nv_public.data_size.value())),
            Err(Failure::Refused(code)) if code.base() == TpmRcBase::Handle => Ok(None),
            Err(error) => Err(error),
        }
    }

    pub(super) fn read(&mut self, index: u32, size: u16) -> Result<Vec<u8>, Failure> {
        let mut bytes = Vec::new();
        for offset in (0..size).step_by(MAX_NV_BUFFER_SIZE) {
            let command = TpmNvReadCommand {
                handles: [OWNER.into(), index.into()],
                size: (size - offset).min(MAX_NV_BUFFER_SIZE as u16).into(),
                offset: offset.into(),
            };
            bytes.extend(&*self.call::<TpmNvReadResponse>(&command, TpmSt::Sessions)?.data);
        }
        Ok(bytes)
    }

    /// Defines the index if need be.
    pub(super) fn write(&mut self, index: u32, data: &[u8; 64]) -> Result<(), Failure> {
        if self.size_of(index)?.is_none() {
            let public = TpmsNvPublic {
                nv_index: index.into(),
                name_alg: TpmAlgId::Sha256,
                attributes: TpmaNv::OWNERWRITE | TpmaNv::OWNERREAD,
                auth_policy: Default::default(),
                data_size: (data.len() as u16).into(),
            };
            let (handles, auth) = ([OWNER.into()], Default::default());
            let command = TpmNvDefineSpaceCommand { handles, auth, public_info: public.into() };
            self.call::<TpmNvDefineSpaceResponse>(&command, TpmSt::Sessions)?;
        }
        let (handles, data) = ([OWNER.into(), index.into()], data[..].try_into()?);
        let command = TpmNvWriteCommand { handles, data, offset: 0.into() };
        self.call::<TpmNvWriteResponse>(&command, TpmSt::Sessions).map(drop)
    }

    pub(super) fn pcrs(&mut self) -> Result<Bank, Failure> {
        let mut values = Vec::new();
        // A TPM gives eight at a time.
        for bits in [[0xFF, 0, 0], [0, 0xFF, 0], [0, 0, 0xFF]] {
            let command = TpmPcrReadCommand { handles: [], pcr_selection_in: selection(bits) };
            let answer = self.call::<TpmPcrReadResponse>(&command, TpmSt::NoSessions)?;
            values
                .extend(answer.pcr_values.iter().filter_map(|it| <[u8; 32]>::try_from(&**it).ok()));
        }
        values.try_into().map_err(|_| Failure::Unfit("the TPM lacks 24 PCRs for SHA-256"))
    }

    pub(super) fn extend(&mut self, pcr: u8, digest: &[u8; 32]) -> Result<(), Failure> {
        let (mut digests, digest) =
            (TpmlDigestValues::new(), TpmuHa::Digest(digest[..].try_into()?));
        digests.try_push(TpmtHa { hash_alg: TpmAlgId::Sha256, digest })?;
        let command = TpmPcrExtendCommand { handles: [u32::from(pcr).into()], digests };
        self.call::<TpmPcrExtendResponse>(&command, TpmSt::Sessions).map(drop)
    }

    /// A quote of all PCRs, and the signature of the RSA `key` on it.
    pub(super) fn quote(&mut self, key: u32, nonce: &[u8]) -> Result<(Vec<u8>, Vec<u8>), Failure> {
        let details = TpmuSigScheme::Hash(TpmsSchemeHash { hash_alg: TpmAlgId::Sha256 });
        let command = TpmQuoteCommand {
            handles: [key.into()],
            qualifying_data: nonce.try_into()?,
            in_scheme: TpmtSigScheme { scheme: TpmAlgId::Rsassa, details },
            pcr_select: selection(ALL_PCRS),
        };
        let answer = self.call::<TpmQuoteResponse>(&command, TpmSt::Sessions)?;
        let TpmuSignature::Rsassa(signature) = answer.signature.signature else {
            return Err(Failure::Unfit("the TPM has signed with another scheme than RSASSA"));
        };
        Ok((marshalled(|writer| answer.quoted.inner.marshal(writer))?, signature.sig.to_vec()))
    }

    /// With `TpmSt::Sessions`, it gives the empty password.
    fn call<R: TpmUnmarshalBody>(
        &mut self,
        command: &impl TpmFrame,
        tag: TpmSt,
    ) -> Result<R, Failure> {
        let password = [TpmsAuthCommand {
            session_handle: TpmHandle::new(PASSWORD_SESSION),
            ..Default::default()
        }];
        let sessions = if tag == TpmSt::Sessions { &password[..] } else { &[] };
        self.0.write_all(&marshalled(|writer| {
            tpm_marshal_command(command, tag, sessions, writer)
        })?)?;
        let mut answer = [0; TPM_MAX_COMMAND_SIZE];
        let count = read_once(&mut self.0, &mut answer)?;
        let answer = TpmResponse::cast(&answer[..count])?;
        match answer.rc()? {
            code if code.value() == 0 => Ok(answer.unmarshal()?),
            code => Err(Failure::Refused(code)),
        }
    }
}

/// A socket with a timeout gives EINTR even without a handler, as when the kernel takes an io_uring down.
fn read_once(from: &mut impl Read, into: &mut [u8]) -> io::Result<usize> {
    loop {
        match from.read(into) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            read => return read,
        }
    }
}

fn marshalled(
    write: impl FnOnce(&mut TpmWriter) -> Result<(), TpmError>,
) -> Result<Vec<u8>, TpmError> {
    let mut bytes = [0; TPM_MAX_COMMAND_SIZE];
    let mut writer = TpmWriter::new(&mut bytes);
    write(&mut writer).map(|()| writer.as_bytes().to_vec())
}

#[cfg(test)]
mod tests {
    use std::io::ErrorKind;

    use super::*;

    /// Gives these outcomes, from the last one on.
    struct Script(Vec<io::Result<usize>>);

    impl Read for Script {
        fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
            self.0.pop().unwrap()
        }
    }

    #[test]
    fn an_interrupted_read_is_repeated_and_one_that_times_out_is_not() {
        let (late, interrupted) = (ErrorKind::WouldBlock.into(), ErrorKind::Interrupted.into());
        let mut tpm = Script(vec![Err(late), Ok(10), Err(interrupted)]);
        assert_eq!(read_once(&mut tpm, &mut []).unwrap(), 10);
        assert!(read_once(&mut tpm, &mut []).is_err());
    }
}
