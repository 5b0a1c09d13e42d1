//! Intel TDX. `dcap-qvl` follows the signatures, and rbc judges what they vouch for.

mod collateral;
mod quote;
pub(crate) mod source;
mod verify;

pub(crate) use collateral::Collateral;
pub(crate) use quote::Quote;
pub use quote::TdxImage;
pub(crate) use verify::{Machine, check_pins, verify};
pub use verify::{TdxFloor, TdxStatus};
