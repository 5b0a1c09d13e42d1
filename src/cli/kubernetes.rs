//! The arguments of what only the Helm chart runs.

use std::path::PathBuf;

use clap::{Args, Subcommand};
use rbc_config::parse_name;

use super::shared::LogArgs;

#[derive(Subcommand)]
pub(crate) enum KubernetesCommand {
    /// Mount this machine's volumes for the kubelet, and have their primaries follow the pods
    #[command(
        after_help = "Example:\n  rbc kubernetes csi --name rbc.csi.rbc --socket /csi/csi.sock --node a"
    )]
    Csi {
        /// The driver's name in the cluster
        #[arg(long, value_parser = parse_name)]
        name: String,
        /// One of a volume's nodes. Those of other machines are ignored
        #[arg(long = "volume", value_name = "VOLUME@NODE")]
        volumes: Vec<String>,
        /// Where to listen
        #[arg(long, value_name = "PATH")]
        socket: PathBuf,
        #[command(flatten)]
        pod: PodArgs,
    },
    /// Hold a drain or an update of this machine back until it can reboot
    #[command(
        after_help = "Example:\n  rbc kubernetes guard --namespace kube-system --release rbc --node a --ready-file ready"
    )]
    Guard {
        #[arg(long)]
        namespace: String,
        /// The name of Helm's release
        #[arg(long)]
        release: String,
        /// A volume whose primary it moves away first
        #[arg(long = "move", value_name = "VOLUME", value_parser = parse_name)]
        volumes: Vec<String>,
        /// Replace the release's outdated pods, one machine at a time
        #[arg(long)]
        update: bool,
        /// What it creates once it is ready
        #[arg(long, value_name = "FILE")]
        ready_file: PathBuf,
        #[command(flatten)]
        pod: PodArgs,
    },
}

#[derive(Args)]
pub(crate) struct PodArgs {
    /// This machine's name in Kubernetes
    #[arg(long, env = "RBC_NODE", value_name = "NAME")]
    pub(crate) node: String,
    #[command(flatten)]
    pub(crate) log: LogArgs,
}
