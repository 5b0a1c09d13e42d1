//! Arguments that several commands take.

use clap::{Args, ValueEnum};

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

// `Cli::read` hands it to `Common`.
#[derive(Args, Clone)]
pub(crate) struct VolumeArg {
    /// The volume, in place of --config [default: the only one]
    #[arg(value_parser = rbc_config::parse_name)]
    volume: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(crate) enum Trust {
    Ledger,
    Key,
}

#[derive(Args)]
pub(crate) struct LogArgs {
    /// How to write the log
    #[arg(long, env = "RBC_LOG_FORMAT", ignore_case = true, default_value = "text")]
    pub(crate) log_format: LogFormat,
    /// error, warn, info or debug
    #[arg(long, env = "RBC_LOG_LEVEL", value_name = "LEVEL", default_value = "info")]
    pub(crate) log_level: tracing::Level,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(crate) enum LogFormat {
    Text,
    Json,
}
