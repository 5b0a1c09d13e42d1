//! Why a node does not start, or has ended badly.

use std::path::PathBuf;

use rbc_node::RegisterError;
use rbc_transport::TlsError;

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("cannot use the disk {0}: {1}")]
    Disk(PathBuf, String),
    #[error("cannot use the run directory {0}: {1}; choose another with --run-dir")]
    RunDir(PathBuf, std::io::Error),
    #[error(
        "node {0:?} of a volume with this name is already running; see `rbc status`. Another volume of the same name needs its own --run-dir"
    )]
    Running(String),
    #[error("the volume has no node {0:?}, only {1:?}; choose one with --node")]
    UnknownNode(String, Vec<String>),
    #[error(
        "cannot listen on {0}: {1}; free the port, or change that address in the configuration"
    )]
    Listen(String, std::io::Error),
    #[error(
        "without the key and its record, a node cannot look up its address in the ledger; add {0:?} to `nodes`, or set `listen`"
    )]
    NoAddress(String),
    #[error("{0}")]
    FrontEnd(String),
    #[error("{0}")]
    LedgerSettings(String),
    #[error(transparent)]
    Ledger(#[from] RegisterError),
    #[error(transparent)]
    Tls(#[from] TlsError),
    #[error("cannot start: {0}")]
    System(#[from] std::io::Error),
    #[error("{0}")]
    Restart(String),
    #[error("this node has stopped: {0}")]
    Dismissed(String),
    #[error("the node could not stop in order, so its next start is as after a crash: {0}")]
    Stop(String),
    #[error(
        "the node has stopped in order, but what applications had not synced may be lost, as in a power cut. The kernel did not write it back: {0}. Check the file system when you next mount it"
    )]
    WriteBack(String),
}
