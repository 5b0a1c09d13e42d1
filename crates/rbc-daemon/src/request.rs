//! What the control socket can be asked, and each reply's type. Other releases read this JSON too.

use std::path::PathBuf;

use rbc_node::{Outage, SnapshotOrder, Terms};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::status::DaemonStatus;

pub trait Request: Into<AnyRequest> {
    type Reply: Serialize + DeserializeOwned;
}

pub struct Status;

/// The reply comes once the node has stopped.
pub struct Detach;

#[derive(Serialize, Deserialize)]
pub struct Attach {
    pub takeover: bool,
    /// A device that does not exist yet will be of this kind.
    pub via: Option<String>,
}

/// A takeover lapses unless it is renewed, so that none outlives its `rbc attach`.
#[derive(Serialize, Deserialize)]
pub struct Takeover {
    pub wanted: bool,
}

/// The reply comes once that node is the primary.
#[derive(Serialize, Deserialize)]
pub struct Switchover {
    pub to: String,
}

/// How the primary's device is in use, if it answers and it is.
pub struct PrimaryUser;

/// The reply comes from the next process, once that has the device.
pub struct Restart;

/// The reply is the device. It counts as in use until it ends, or [`RunDir::end_reservation`](crate::RunDir).
#[derive(Serialize, Deserialize)]
pub struct Reserve {
    /// What those are told who are refused the device.
    pub holder: String,
}

/// Whether the authenticated tree says that no block holds data.
pub struct IsBlank;

pub struct Scrub;

/// The number of blocks that remain damaged.
#[derive(Serialize, Deserialize)]
pub struct Scrubbed(pub u64);

#[derive(Serialize, Deserialize)]
pub struct Recover {
    pub token: Option<String>,
    pub terms: Terms,
}

#[derive(Serialize, Deserialize)]
pub struct Grow {
    pub blocks: Option<u64>,
}

/// The new size in blocks, and whether the device shows it already.
#[derive(Serialize, Deserialize)]
pub struct Grown(pub u64, pub bool);

/// Frames follow the reply, as they do after a [`SnapshotOrder`].
pub struct Fill;

macro_rules! requests {
    ($($request:ident $(($fields:ident: $type:ty))? -> $reply:ty,)*) => {
        /// A request as it is on the socket.
        #[derive(Serialize, Deserialize)]
        #[serde(rename_all = "kebab-case")]
        pub enum AnyRequest {
            $($request $(($type))?,)*
        }

        $(impl Request for $request {
            type Reply = $reply;
        }

        impl From<$request> for AnyRequest {
            fn from($($fields @)? $request { .. }: $request) -> Self {
                Self::$request $(($fields))?
            }
        })*
    };
}

requests! {
    Status -> DaemonStatus,
    Detach -> (),
    Attach(fields: Attach) -> (),
    Takeover(fields: Takeover) -> (),
    Switchover(fields: Switchover) -> (),
    PrimaryUser -> Option<String>,
    Restart -> (),
    Reserve(fields: Reserve) -> PathBuf,
    IsBlank -> bool,
    Scrub -> Scrubbed,
    Recover(fields: Recover) -> Outage,
    Grow(fields: Grow) -> Grown,
    SnapshotOrder(fields: SnapshotOrder) -> (),
    Fill -> (),
}

#[cfg(test)]
mod tests {
    use super::*;

    fn json(value: impl Serialize) -> String {
        serde_json::to_string(&value).unwrap()
    }

    #[test]
    fn the_json_is_that_of_the_first_release() {
        for (request, text) in [
            (AnyRequest::from(Status), r#""status""#),
            (Detach.into(), r#""detach""#),
            (
                Attach { takeover: true, via: None }.into(),
                r#"{"attach":{"takeover":true,"via":null}}"#,
            ),
            (Takeover { wanted: false }.into(), r#"{"takeover":{"wanted":false}}"#),
            (Scrub.into(), r#""scrub""#),
            (Grow { blocks: Some(7) }.into(), r#"{"grow":{"blocks":7}}"#),
        ] {
            assert_eq!(json(request), text);
            assert_eq!(json(serde_json::from_str::<AnyRequest>(text).unwrap()), text);
        }
        assert_eq!([json(Scrubbed(3)), json(Grown(7, true))], ["3", "[7,true]"]);
    }
}
