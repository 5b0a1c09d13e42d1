//! The options of `rbc endorser` and `rbc ledger`.

use std::path::PathBuf;

use clap::{Args, Subcommand};

use crate::cli::{EtcdArgs, IgnoredNode, LogArgs};
use crate::ledger::{LedgerUrl, StoreUrl};
use crate::names::parse_address;
use crate::units::parse_hex;

#[derive(Args)]
pub(crate) struct EndorserArgs {
    /// Where to listen
    #[arg(long, env = "RBC_ENDORSER_LISTEN", value_name = "HOST:PORT", value_parser = parse_address, default_value = "0.0.0.0:7500")]
    pub(super) listen: String,
    /// Prove itself with a report that passes this file's [attestation] table
    #[arg(long, env = "RBC_ENDORSER_POLICY", value_name = "FILE")]
    pub(super) policy: Option<PathBuf>,
    #[command(flatten)]
    pub(super) log: LogArgs,
    #[command(flatten)]
    _node: IgnoredNode,
}

#[derive(Subcommand)]
pub(crate) enum LedgerCommand {
    /// Create a ledger, and print its URL
    #[command(after_help = "Example:
  rbc ledger init --store etcd://10.0.0.9:2379 --key ledger.key --policy endorser.policy \\
      --endorser 10.0.0.1:7500 --endorser 10.0.0.2:7500 --endorser 10.0.0.3:7500")]
    Init {
        /// file:PATH or etcd://HOST:PORT[,HOST:PORT...]. The host may control it
        #[arg(long, value_name = "URL")]
        store: StoreUrl,
        #[command(flatten)]
        etcd: EtcdArgs,
        #[command(flatten)]
        recruits: RecruitArgs,
    },
    /// Show whether each endorser is alive, and without --json fail unless all are
    #[command(after_help = "Example:\n  rbc ledger status --config pg.toml")]
    Status {
        #[command(flatten)]
        ledger: WhichLedger,
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Replace all endorsers with new ones, or finish a replacement that was interrupted
    #[command(after_help = "Examples:
  rbc ledger replace --key ledger.key --policy endorser.policy    At the same addresses
  rbc ledger replace --resume")]
    Replace {
        #[command(flatten)]
        ledger: WhichLedger,
        #[command(flatten)]
        recruits: RecruitArgs,
        /// Only finish the replacement that is under way. This needs no key
        #[arg(long, conflicts_with_all = ["endorsers", "key", "policy", "vouch"])]
        resume: bool,
    },
    /// After a majority of endorsers is lost, start a new ledger from what the store has
    #[command(after_help = "Examples:
  rbc ledger refound
  rbc ledger refound --accept-rollback TOKEN --key ledger.key --policy endorser.policy")]
    Refound {
        #[command(flatten)]
        ledger: WhichLedger,
        #[command(flatten)]
        recruits: RecruitArgs,
        /// Take the state that this token names as the latest, although it may be old
        #[arg(long, value_name = "TOKEN")]
        accept_rollback: Option<String>,
    },
}

#[derive(Args)]
pub(crate) struct WhichLedger {
    /// What `rbc ledger init` printed [default: the volume's ledger]
    #[arg(long, value_name = "URL")]
    pub(super) ledger: Option<LedgerUrl>,
    #[command(flatten)]
    pub(super) etcd: EtcdArgs,
    #[command(flatten)]
    _node: IgnoredNode,
}

#[derive(Args)]
pub(crate) struct RecruitArgs {
    /// An endorser, with the key that its log shows [default with --policy, except for `init`: the present addresses]
    #[arg(long = "endorser", value_name = "[KEY@]HOST:PORT", value_parser = parse_endorser)]
    pub(super) endorsers: Vec<(Option<[u8; 32]>, String)>,
    /// The operator's key, which `init` creates unless it exists
    #[arg(long, value_name = "FILE")]
    pub(super) key: Option<PathBuf>,
    /// Accept the endorsers whose reports pass this file's [attestation] table
    #[arg(long, value_name = "FILE")]
    pub(super) policy: Option<PathBuf>,
    /// Accept whichever keys answer at the addresses that --endorser gives
    #[arg(long, conflicts_with = "policy")]
    pub(super) vouch: bool,
    /// Go on although the ledger would survive fewer losses than before, or none
    #[arg(long)]
    pub(super) force: bool,
}

fn parse_endorser(text: &str) -> Result<(Option<[u8; 32]>, String), String> {
    match text.split_once('@') {
        Some((key, address)) => Ok((Some(parse_hex(key)?), parse_address(address)?)),
        None => Ok((None, parse_address(text)?)),
    }
}
