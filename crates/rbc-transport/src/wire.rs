//! Between rbc's types and their protobuf messages. Nothing from a peer is taken on trust.

use bytes::Bytes;
use rbc_node::{CatchUp, Condition, Consent, PeerError, Probed, Sighting, WireBatch};
use rbc_recovery::{
    Audit, Configuration, Member, NodeEntry, Reconfigure, Report, Rollback, Settle,
};
use rbc_replication::Ack;
use rbc_store::{PageId, PageRequest};
use rbc_types::{
    Ballot, Blocks, Digest, FinalMark, Identity, Offer, Position, Reach, Standing, WriteIndex,
    root_cause,
};
use tonic::{Code, Status};

use crate::proto;

/// A type that travels as `M`.
pub(crate) trait Wire<M>: Sized {
    fn encode(self) -> M;

    /// `None` if a field is missing or out of range.
    fn decode(message: M) -> Option<Self>;
}

pub(crate) fn decode<T: Wire<M>, M>(message: M) -> Result<T, PeerError> {
    T::decode(message).ok_or_else(|| PeerError::Refused("a message was malformed".into()))
}

macro_rules! unchanged {
    ($($name:ty),+) => {$(
        impl Wire<$name> for $name {
            fn encode(self) -> Self {
                self
            }

            fn decode(message: Self) -> Option<Self> {
                Some(message)
            }
        }
    )+};
}

macro_rules! numbers {
    ($($name:ident),+) => {$(
        impl Wire<u64> for $name {
            fn encode(self) -> u64 {
                self.0
            }

            fn decode(message: u64) -> Option<Self> {
                Some(Self(message))
            }
        }
    )+};
}

macro_rules! byte_strings {
    ($($name:ident),+) => {$(
        impl Wire<Bytes> for $name {
            fn encode(self) -> Bytes {
                Bytes::copy_from_slice(&self.0)
            }

            fn decode(message: Bytes) -> Option<Self> {
                Some(Self(message[..].try_into().ok()?))
            }
        }
    )+};
}

/// Structs whose fields have the same names as their messages'. Those after `;` are messages that
/// must be present.
macro_rules! messages {
    ($($name:ty => $message:ident { $($field:ident),* $(; $($required:ident),+)? })+) => {$(
        impl Wire<proto::$message> for $name {
            fn encode(self) -> proto::$message {
                proto::$message { $($field: self.$field.encode(),)* $($($required: Some(self.$required.encode()),)+)? }
            }

            fn decode(message: proto::$message) -> Option<Self> {
                Some(Self { $($field: Wire::decode(message.$field)?,)* $($($required: Wire::decode(message.$required?)?,)+)? })
            }
        }
    )+};
}

unchanged!(bool, u64, f64, String, Bytes);
numbers!(Ballot, WriteIndex);
byte_strings!(Digest, Identity);
messages! {
    Position => Position { ballot, index, hmac }
    Reach => Reach { whole; position }
    Standing => Standing { parent; head }
    Offer => Offer { held; standing }
    FinalMark => FinalMark { identity; standing }
    Member => Member { name, identity }
    NodeEntry => NodeEntry { name, address, known_addresses }
    Configuration => Configuration { backups, f; primary, anchor }
    Report => Report { live, marks, offer, is_flawed, consent, capacity; node }
    Rollback => Rollback { held; anchor, position }
    Condition => Condition { serving, proposing, scrubbed, damaged_blocks, read_error, fetches, progress, record_version, blocks_at_stake, version, disk_stall, exposed, device_error, ledger_error, silence, sightings, standby, spares_primary, front_end_error }
    Sighting => Sighting { node, ballot, index }
    Probed => Probed { ; report, condition }
    Settle => SettleRequest { ballot, to, floor, check_tree, size; position }
    Audit => AuditRequest { ballot, to, size, root; source }
    Consent => ConsentRequest { to, rollback }
    Reconfigure => ReconfigureRequest { ballot, to, active, size, root; source, parent }
    CatchUp => CatchUpRequest { to, size, root, bytes_per_second; active, source }
    WireBatch => Batch { signed, data }
    Ack => Ack { index, credit, journaled }
    Blocks => Run { start, end }
}

impl Wire<u64> for usize {
    fn encode(self) -> u64 {
        self as u64
    }

    fn decode(message: u64) -> Option<Self> {
        message.try_into().ok()
    }
}

impl<M, T: Wire<M>> Wire<Option<M>> for Option<T> {
    fn encode(self) -> Option<M> {
        self.map(T::encode)
    }

    fn decode(message: Option<M>) -> Option<Self> {
        message.map_or(Some(None), |message| T::decode(message).map(Some))
    }
}

impl<M, T: Wire<M>> Wire<Vec<M>> for Vec<T> {
    fn encode(self) -> Vec<M> {
        self.into_iter().map(T::encode).collect()
    }

    fn decode(messages: Vec<M>) -> Option<Self> {
        messages.into_iter().map(T::decode).collect()
    }
}

impl Wire<proto::Settled> for (Reach, Digest) {
    fn encode(self) -> proto::Settled {
        proto::Settled { reach: Some(self.0.encode()), root: self.1.encode() }
    }

    fn decode(message: proto::Settled) -> Option<Self> {
        Some((Reach::decode(message.reach?)?, Digest::decode(message.root)?))
    }
}

impl Wire<proto::PageRequest> for PageRequest {
    fn encode(self) -> proto::PageRequest {
        let Self { page, hash, checkpoint, or_newer } = self;
        let (level, index) = (page.level().into(), page.index());
        proto::PageRequest {
            level,
            index,
            hash: hash.encode(),
            checkpoint: checkpoint.encode(),
            or_newer,
        }
    }

    fn decode(message: proto::PageRequest) -> Option<Self> {
        Some(Self {
            page: PageId::new(message.level, message.index)?,
            hash: Digest::decode(message.hash)?,
            checkpoint: Wire::decode(message.checkpoint)?,
            or_newer: message.or_newer,
        })
    }
}

pub(crate) fn to_status(error: PeerError) -> Status {
    match error {
        PeerError::Superseded(ballot) => Status::aborted(ballot.0.to_string()),
        PeerError::Refused(reason) => Status::failed_precondition(reason),
        PeerError::Astray => Status::already_exists(error.to_string()),
        PeerError::Unreachable(reason) => Status::unavailable(reason),
    }
}

pub(crate) fn from_status(status: Status) -> PeerError {
    match (status.code(), status.message().parse()) {
        (Code::Aborted, Ok(ballot)) => PeerError::Superseded(Ballot(ballot)),
        (Code::FailedPrecondition, _) => PeerError::Refused(status.message().to_owned()),
        (Code::AlreadyExists, _) => PeerError::Astray,
        (Code::Unimplemented, _) => PeerError::Refused(
            "it runs another version of rbc, which lacks this call; upgrade the older node".into(),
        ),
        _ => PeerError::Unreachable(
            std::error::Error::source(&status)
                .map_or_else(|| status.message().to_owned(), root_cause),
        ),
    }
}
