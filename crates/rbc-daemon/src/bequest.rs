//! What a process leaves to the next one in a restart, and how that gets there.
//!
//! It is one message on a socket that nothing else has: the key, then JSON, with descriptors. The
//! socket is the next program's standard input.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use rbc_crypto::VolumeKey;
use rbc_types::{Ballot, WriteIndex};
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
};
use serde::{Deserialize, Serialize};
use tokio::net::UnixStream;

use crate::options::Options;
use crate::program;

/// The next program may be of a later release.
const FORMAT: u8 = 1;
const MAX_BYTES: usize = 64 << 10;
/// The kernel's limit for one message. NBD's 64 connections take two each.
const MAX_DESCRIPTORS: usize = 253;

/// What a program is run for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RestartStep {
    /// To say whether it could take this process's place. It gets no descriptor.
    Check,
    Succeed,
}

pub struct Bequest {
    pub key: VolumeKey,
    pub(crate) terms: Terms,
    /// The run directory's lock, the control socket, the caller's connection, and then the device's.
    pub(crate) descriptors: Vec<OwnedFd>,
}

/// What an instance gets of a [`Bequest`].
pub(crate) struct Heritage {
    pub(crate) terms: Terms,
    /// `rbc restart`, which waits for its answer.
    pub(crate) caller: UnixStream,
    /// The device's.
    pub(crate) descriptors: Vec<OwnedFd>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Terms {
    pub(crate) fixed: Fixed,
    /// Where the last process listens.
    pub(crate) addresses: Vec<String>,
    /// The highest that it has seen in the ledger.
    pub(crate) ballot: Ballot,
    pub(crate) via: String,
    pub(crate) hook_errors: [Option<String>; 2],
    pub(crate) device: Option<KeptDevice>,
}

/// What a restart cannot change, each with its name.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Fixed(Vec<(String, String)>);

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct KeptDevice {
    /// Its last write, which has been flushed.
    pub(crate) ballot: Ballot,
    pub(crate) index: WriteIndex,
    pub(crate) path: PathBuf,
    pub(crate) front_end: KeptFrontEnd,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum KeptFrontEnd {
    /// With the keeper's pipe.
    Ublk { id: u32, fixed_size: Option<u64>, keeper: i32 },
    /// With FUSE's connection.
    Loop,
    /// With the listener, and two descriptors for each connection. Those have structured replies
    /// and block status, or not.
    Nbd { connections: Vec<(bool, bool)> },
}

impl Fixed {
    /// It looks at the disk, so a node calls it as it starts.
    pub(crate) fn of(options: &Options) -> Self {
        let Options { volume, link, pin, attester, settings, disk, .. } = options;
        let policy = attester.as_ref().map(|it| rbc_types::Digest(it.configuration).to_string());
        let file = disk.metadata().ok().map(|it| match it.is_file() {
            true => [it.dev(), it.ino()],
            false => [it.rdev(), 0],
        });
        let parts = [
            ("the volume", format!("{volume} {}", pin.volume)),
            ("the attested part of the configuration", policy.unwrap_or_default()),
            ("the node's name", settings.name.clone()),
            ("the disk", format!("{} {file:?}", disk.display())),
            ("`link`", link.clone()),
        ];
        Self(parts.map(|(name, value)| (name.to_owned(), value)).into())
    }

    /// Fails unless `options` have the same.
    pub(crate) fn check(&self, options: &Options) -> Result<(), String> {
        let now = Self::of(options);
        self.0.iter().find(|part| !now.0.contains(part)).map_or(Ok(()), |(name, _)| {
            Err(format!("{name} has changed; undo that, or stop the node and start it again"))
        })
    }
}

impl RestartStep {
    fn name(self) -> &'static str {
        match self {
            Self::Check => "check",
            Self::Succeed => "succeed",
        }
    }
}

impl std::str::FromStr for RestartStep {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let step = [Self::Check, Self::Succeed].into_iter().find(|step| step.name() == text);
        step.ok_or("only `rbc restart` gives this option")
    }
}

impl Bequest {
    /// The command that runs `program` with this bequest. Nobody else can read it.
    pub(crate) fn leave_to(self, program: &Path, step: RestartStep) -> io::Result<Command> {
        let (family, kind) = (AddressFamily::UNIX, SocketType::SEQPACKET);
        let (ours, theirs) = rustix::net::socketpair(family, kind, SocketFlags::CLOEXEC, None)?;
        let terms = serde_json::to_vec(&self.terms)?;
        let descriptors = Vec::from_iter(self.descriptors.iter().map(AsFd::as_fd));
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
        let mut rights = SendAncillaryBuffer::new(&mut space);
        if !rights.push(SendAncillaryMessage::ScmRights(&descriptors)) {
            return Err(io::Error::other("there are too many descriptors"));
        }
        let parts = [&[FORMAT][..], self.key.expose(), &terms].map(IoSlice::new);
        rustix::net::sendmsg(&ours, &parts, &mut rights, SendFlags::DONTWAIT)?;
        let mut command = program::again(program, step.name());
        command.stdin(theirs);
        Ok(command)
    }

    /// Takes it from the standard input.
    pub fn receive() -> io::Result<Self> {
        let (mut format, mut key, mut terms) = ([0], VolumeKey::blank(), vec![0; MAX_BYTES]);
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
        let mut rights = RecvAncillaryBuffer::new(&mut space);
        let mut parts = [&mut format[..], key.expose_mut(), &mut terms].map(IoSliceMut::new);
        let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
        let message = rustix::net::recvmsg(io::stdin(), &mut parts, &mut rights, flags)?;
        let descriptors = rights.drain().filter_map(|message| match message {
            RecvAncillaryMessage::ScmRights(descriptors) => Some(descriptors),
            _ => None,
        });
        let descriptors = descriptors.flatten().collect();
        if format != [FORMAT] {
            return Err(io::Error::other("the running rbc is newer than the installed one"));
        } else if message.flags.intersects(ReturnFlags::TRUNC | ReturnFlags::CTRUNC) {
            return Err(io::Error::other("it was cut short"));
        }
        terms.truncate(message.bytes.saturating_sub(format.len() + key.expose().len()));
        Ok(Self { key, terms: serde_json::from_slice(&terms)?, descriptors })
    }
}
