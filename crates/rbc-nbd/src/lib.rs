//! Serves a block device over NBD on a Unix socket, which needs no privileges.

mod client;
mod command;
mod handshake;
mod server;
mod transmission;

pub use client::NbdClient;
pub use handshake::Terms;
pub use server::{Admit, KeptConnection, NbdServer, serve_connection};
