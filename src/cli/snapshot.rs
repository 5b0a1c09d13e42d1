//! The arguments of `rbc snapshot`.

use std::path::PathBuf;

use clap::{Args, Subcommand};
use rbc_config::{RepoUrl, Which, parse_note, parse_rate};

use super::shared::{IgnoredNode, NodeArg};

#[derive(Subcommand)]
pub(crate) enum SnapshotCommand {
    /// Store one instant of the volume while it is in service, on the primary, and print its ID
    #[command(
        after_help = "Examples:\n  rbc snapshot create --repo s3://backups/pg --note 'before the upgrade'\n  rbc snapshot create --repo file:/mnt/backups --rate 50M --keep-daily 7    Prunes afterwards"
    )]
    Create {
        #[command(flatten)]
        repo: RepoArgs,
        /// A line that `list` shows
        #[arg(long, value_name = "TEXT", value_parser = parse_note, allow_hyphen_values = true)]
        note: Option<String>,
        /// Store at most this many bytes per second, such as 50M [default: no limit]
        #[arg(long, env = "RBC_SNAPSHOT_RATE", value_name = "SIZE", value_parser = parse_limit)]
        rate: Option<u64>,
        /// Store every block anew, as after damage to the repository
        #[arg(long)]
        full: bool,
        /// On a backup, do nothing and succeed
        #[arg(long)]
        if_primary: bool,
        #[command(flatten)]
        keep: KeepArgs,
        #[command(flatten)]
        node: NodeArg,
    },
    /// Show the snapshots, oldest first, and fail if the repository hides the newest
    #[command(
        after_help = "Examples:\n  rbc snapshot list --repo s3://backups/pg\n  rbc snapshot list --repo s3://backups/pg --source-key pg.key    Without the ledger"
    )]
    List {
        #[command(flatten)]
        source: SourceArgs,
        /// Print one JSON list
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        _node: IgnoredNode,
    },
    /// Read and check everything that the snapshots need
    #[command(after_help = "Example:\n  rbc snapshot verify --repo s3://backups/pg latest")]
    Verify {
        /// An ID, or `latest` [default: all]
        id: Option<Which>,
        #[command(flatten)]
        source: SourceArgs,
        #[command(flatten)]
        _node: IgnoredNode,
    },
    /// Remove snapshots, and free the space that the others do not need. The newest always stays
    #[command(
        after_help = "Example:\n  rbc snapshot prune --repo s3://backups/pg --keep 24 --keep-daily 7 --keep-monthly 12"
    )]
    Prune {
        #[command(flatten)]
        repo: RepoArgs,
        #[command(flatten)]
        keep: KeepArgs,
        /// Remove this snapshot, whatever the other options keep
        #[arg(long, value_name = "ID")]
        remove: Vec<Which>,
        /// Only show what would be removed
        #[arg(long)]
        dry_run: bool,
        #[command(flatten)]
        _node: IgnoredNode,
    },
    /// Write a snapshot as a raw image, which is not encrypted
    #[command(
        after_help = "Example:\n  rbc snapshot export 3f9c2a71 --repo s3://backups/pg --source-key pg.key --to pg.img"
    )]
    Export {
        /// An ID, or `latest` with --source-config
        id: Which,
        #[command(flatten)]
        source: SourceArgs,
        /// A new file
        #[arg(long, value_name = "IMAGE")]
        to: PathBuf,
        #[command(flatten)]
        _node: IgnoredNode,
    },
    /// Fill a new volume from a snapshot, on its primary
    #[command(
        after_help = "Example:\n  rbc snapshot restore latest --repo s3://backups/pg --source-key pg.key --source-config pg.toml --config pg2.toml"
    )]
    Restore {
        /// An ID, or `latest` with --source-config
        id: Which,
        #[command(flatten)]
        source: SourceArgs,
        /// Leave the volume closed, so that a later restore can bring it forward by the difference
        #[arg(long)]
        more: bool,
        #[command(flatten)]
        node: NodeArg,
    },
}

#[derive(Args, Clone)]
pub(crate) struct RepoArgs {
    /// file:PATH, s3://BUCKET/PREFIX, gs://BUCKET/PREFIX or az://CONTAINER/PREFIX
    #[arg(long, env = "RBC_REPO", value_name = "URL")]
    pub(crate) repo: RepoUrl,
    /// Without credentials in the environment, ask the cloud's metadata service for this machine's
    #[arg(long, env = "RBC_INSTANCE_CREDENTIALS", value_parser = parse_switch)]
    pub(crate) instance_credentials: bool,
}

#[derive(Args)]
pub(crate) struct SourceArgs {
    #[command(flatten)]
    pub(crate) repo: RepoArgs,
    /// The key file of the volume that the snapshots were taken from, or - for standard input
    #[arg(long, value_name = "FILE")]
    pub(crate) source_key: Option<PathBuf>,
    /// That volume's configuration, whose ledger proves which snapshot is the latest
    #[arg(long, value_name = "FILE")]
    pub(crate) source_config: Option<PathBuf>,
}

#[derive(Args)]
pub(crate) struct KeepArgs {
    /// Keep the newest N snapshots, and remove those that no such option keeps
    #[arg(long, env = "RBC_KEEP", value_name = "N", value_parser = parse_count)]
    pub(crate) keep: Option<Count>,
    /// Keep the newest of each of the last N days that have one, in UTC
    #[arg(long, env = "RBC_KEEP_DAILY", value_name = "N", value_parser = parse_count)]
    pub(crate) keep_daily: Option<Count>,
    /// The same for weeks, which begin on Monday
    #[arg(long, env = "RBC_KEEP_WEEKLY", value_name = "N", value_parser = parse_count)]
    pub(crate) keep_weekly: Option<Count>,
    /// The same for months
    #[arg(long, env = "RBC_KEEP_MONTHLY", value_name = "N", value_parser = parse_count)]
    pub(crate) keep_monthly: Option<Count>,
}

/// A variable that is empty counts as not set.
type Count = Option<usize>;

fn parse_count(text: &str) -> Result<Count, std::num::ParseIntError> {
    Some(text.trim()).filter(|text| !text.is_empty()).map(str::parse).transpose()
}

fn parse_limit(text: &str) -> Result<u64, String> {
    if text.trim().is_empty() { Ok(0) } else { parse_rate(text) }
}

fn parse_switch(text: &str) -> Result<bool, &'static str> {
    match text.trim().to_ascii_lowercase().as_str() {
        "yes" | "true" | "on" | "1" => Ok(true),
        "no" | "false" | "off" | "0" | "" => Ok(false),
        _ => Err("write yes or no"),
    }
}
