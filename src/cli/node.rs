//! `--node`, which every command takes.

use clap::Args;

#[derive(Args, Clone)]
pub(crate) struct NodeArg {
    /// Which node this is [default: the host name]
    #[arg(long, env = "RBC_NODE", value_name = "NAME")]
    pub(crate) node: Option<String>,
}

// So that one script can give `--node` to every command.
#[derive(Args)]
pub(crate) struct IgnoredNode {
    #[arg(long, hide = true)]
    node: Option<String>,
}
