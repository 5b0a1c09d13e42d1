//! Records that open no volume.

use rbc_types::Digest;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase", deny_unknown_fields)]
pub enum Fate {
    /// The volume is moving to the ledger at `to`. The move is done once this names an `arrival`,
    /// and no other may ever open.
    Sealed { to: String, arrival: Option<Digest> },
    /// A copy of a sealed record, with a random name.
    Arriving(Digest),
    /// Another volume may take its name.
    Destroyed,
}
