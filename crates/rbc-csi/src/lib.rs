//! rbc under Kubernetes. Neither part is on the data path or has a key: they talk to this
//! machine's nodes over their control sockets, to the API server, and the guard to endorsers.

mod api;
mod control;
mod driver;
mod guard;
pub mod proto;

pub use driver::{DriverOptions, drive};
pub use guard::{GuardOptions, guard};
