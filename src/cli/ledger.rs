//! The arguments that name a ledger, and those of `rbc ledger` and `rbc endorser`.

use std::path::PathBuf;

use clap::{Args, Subcommand};
use rbc_config::{BackendUrl, LedgerFiles, LedgerUrl, parse_address, parse_hex};

use super::shared::{IgnoredNode, LogArgs, Trust, VolumeArg};

#[derive(Args)]
pub(crate) struct AccessArgs {
    /// Trust only this authority for a bucket [default: Mozilla's list]
    #[arg(long, value_name = "PEM_FILE")]
    pub(crate) bucket_ca: Option<PathBuf>,
    /// Use TLS to etcd, and trust this authority
    #[arg(long, value_name = "PEM_FILE")]
    pub(crate) etcd_ca: Option<PathBuf>,
    /// The client certificate for etcd
    #[arg(long, value_name = "PEM_FILE", requires_all = ["etcd_ca", "etcd_key"])]
    pub(crate) etcd_cert: Option<PathBuf>,
    /// Its private key
    #[arg(long, value_name = "PEM_FILE", requires = "etcd_cert")]
    pub(crate) etcd_key: Option<PathBuf>,
    /// Log in to etcd as this user
    #[arg(long, value_name = "NAME", requires_all = ["etcd_ca", "etcd_password_file"])]
    pub(crate) etcd_user: Option<String>,
    /// A file with that user's password
    #[arg(long, value_name = "FILE", requires = "etcd_user")]
    pub(crate) etcd_password_file: Option<PathBuf>,
}

impl From<AccessArgs> for LedgerFiles {
    fn from(args: AccessArgs) -> Self {
        Self {
            bucket_ca: args.bucket_ca,
            ca: args.etcd_ca,
            cert: args.etcd_cert,
            key: args.etcd_key,
            user: args.etcd_user,
            password_file: args.etcd_password_file,
        }
    }
}

#[derive(Args)]
pub(crate) struct EndorserArgs {
    /// Where to listen
    #[arg(long, env = "RBC_ENDORSER_LISTEN", value_name = "HOST:PORT", value_parser = parse_address, default_value = "0.0.0.0:7500")]
    pub(crate) listen: String,
    /// Prove itself with a report that passes this file's [attestation] table
    #[arg(long, env = "RBC_ENDORSER_POLICY", value_name = "FILE")]
    pub(crate) policy: Option<PathBuf>,
    /// Prove itself with this machine's long-term key, which is made if it is missing
    #[arg(long, env = "RBC_ENDORSER_MACHINE_KEY", value_name = "FILE", conflicts_with = "policy")]
    pub(crate) machine_key: Option<PathBuf>,
    /// With `key`, go on although the host can read the machine key
    #[arg(
        long,
        env = "RBC_TRUST_HOST_WITH",
        value_name = "WHAT",
        value_delimiter = ',',
        ignore_case = true
    )]
    pub(crate) trust_host_with: Vec<Trust>,
    /// Serve only the operator with this public key, which `rbc ledger status` shows [default: the first who asks]
    #[arg(long, env = "RBC_ENDORSER_OPERATOR", value_name = "HEX", value_parser = parse_hex::<32>)]
    pub(crate) operator: Option<[u8; 32]>,
    #[command(flatten)]
    pub(crate) log: LogArgs,
    #[command(flatten)]
    _node: IgnoredNode,
}

#[derive(Subcommand)]
pub(crate) enum LedgerCommand {
    /// Create a Nimble ledger, and print its URL
    #[command(after_help = "Example:
  rbc ledger init --store etcd://10.0.0.9:2379 --key ledger.key --policy endorser.policy \\
      --endorser 10.0.0.1:7500 --endorser 10.0.0.2:7500 --endorser 10.0.0.3:7500")]
    Init {
        /// A bucket, etcd or a folder, written as for `rbc init --ledger`. The host may control it
        #[arg(long, value_name = "URL")]
        store: BackendUrl,
        #[command(flatten)]
        access: AccessArgs,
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
        /// Only finish the replacement that is under way, or bring back endorsers that may come back by themselves. This needs no key
        #[arg(long, conflicts_with_all = ["endorsers", "key", "policy", "vouch", "rejoin"])]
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
    /// Take a stopped volume to another ledger, and print the lines for its configurations
    #[command(
        after_help = "Example:\n  rbc ledger move pg --to 's3://ledgers/rbc?region=eu-west-1'"
    )]
    Move {
        #[command(flatten)]
        _volume: VolumeArg,
        /// The new ledger, as for `rbc init --ledger`. The configuration's TLS files hold only for the same server
        #[arg(long, value_name = "URL")]
        to: LedgerUrl,
        #[command(flatten)]
        access: AccessArgs,
        /// Go on although the host can reach the new ledger, or a node does not answer
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        _node: IgnoredNode,
    },
    /// Seal the bucket's credentials from the provider's variables, and print the line for the configuration
    #[command(
        after_help = "Example:\n  AWS_ACCESS_KEY_ID=... AWS_SECRET_ACCESS_KEY=... rbc ledger credentials pg"
    )]
    Credentials {
        #[command(flatten)]
        _volume: VolumeArg,
        #[command(flatten)]
        _node: IgnoredNode,
    },
}

#[derive(Args)]
pub(crate) struct WhichLedger {
    #[command(flatten)]
    _volume: VolumeArg,
    /// What `rbc ledger init` printed [default: the volume's ledger]
    #[arg(long, value_name = "URL")]
    pub(crate) ledger: Option<LedgerUrl>,
    #[command(flatten)]
    pub(crate) access: AccessArgs,
    #[command(flatten)]
    _node: IgnoredNode,
}

#[derive(Args)]
pub(crate) struct RecruitArgs {
    /// An endorser, with the key or the machine key that its log shows [default with --policy, except for `init`: the present addresses]
    #[arg(long = "endorser", value_name = "[KEY@]HOST:PORT", value_parser = parse_endorser)]
    pub(crate) endorsers: Vec<(Option<[u8; 32]>, String)>,
    /// The operator's key, which `init` creates unless it exists
    #[arg(long, value_name = "FILE")]
    pub(crate) key: Option<PathBuf>,
    /// Accept the endorsers whose reports pass this file's [attestation] table
    #[arg(long, value_name = "FILE")]
    pub(crate) policy: Option<PathBuf>,
    /// Accept whichever keys answer at the addresses that --endorser gives
    #[arg(long, conflicts_with = "policy")]
    pub(crate) vouch: bool,
    /// From now on, let endorsers that restart come back by themselves. With machine keys, and for `init`, that is the default
    #[arg(long)]
    pub(crate) rejoin: bool,
    /// Go on although the ledger would survive fewer losses than before, or none
    #[arg(long)]
    pub(crate) force: bool,
}

fn parse_endorser(text: &str) -> Result<(Option<[u8; 32]>, String), String> {
    match text.split_once('@') {
        Some((key, address)) => Ok((Some(parse_hex(key)?), parse_address(address)?)),
        None => Ok((None, parse_address(text)?)),
    }
}
