//! The command line.

pub(crate) mod kubernetes;
pub(crate) mod ledger;
pub(crate) mod shared;
pub(crate) mod snapshot;

use std::path::PathBuf;

use clap::parser::ValueSource;
use clap::{Args, CommandFactory, FromArgMatches, Parser, Subcommand};
use rbc_config::{
    Config, LedgerUrl, Machine, Target, parse_hex, parse_metadata_url, parse_name, parse_node,
    parse_note, parse_seconds, parse_sector_size, parse_volume_size, usage,
};
use rbc_daemon::{RestartStep, Via};
use rbc_recovery::Commit;
use rbc_types::SectorSize;

use self::kubernetes::KubernetesCommand;
use self::ledger::{AccessArgs, EndorserArgs, LedgerCommand};
use self::shared::{IgnoredNode, LogArgs, NodeArg, Trust, VolumeArg};
use self::snapshot::SnapshotCommand;

/// A block device for confidential VMs that the host cannot roll back.
#[derive(Parser)]
#[command(
    version,
    after_help = "Examples:
  rbc demo                   Watch a rollback attack fail
  rbc doctor                 Check this machine
  rbc init pg --ledger URL --node a=10.0.0.1:7400 --node b=10.0.0.2:7400
  rbc serve /dev/nvme1n1     On b
  rbc attach /dev/nvme1n1    On a; prints the device
  rbc status                 Is my data protected, and can I reboot?

Exit status: 0 done, 1 failed, 2 bad usage or configuration, \
    3 freshness cannot be proved, 4 another node is the primary."
)]
pub(crate) struct Cli {
    #[command(flatten)]
    pub(crate) common: Common,
    #[command(subcommand)]
    pub(crate) command: Command,
    /// A node that restarts gives this to the next program
    #[arg(long, hide = true)]
    pub(crate) restart_step: Option<RestartStep>,
}

impl Cli {
    pub(crate) fn read() -> Result<Self, clap::Error> {
        let matches = Self::command().try_get_matches()?;
        let mut cli = Self::from_arg_matches(&matches)?;
        let innermost = std::iter::successors(Some(&matches), |it| Some(it.subcommand()?.1)).last();
        cli.common.volume = innermost.and_then(|it| it.try_get_one("volume").ok()?.cloned());
        cli.common.is_config_given =
            matches.value_source("config") == Some(ValueSource::CommandLine);
        match &mut cli.command {
            // An option comes before a variable.
            Command::Init(args) if args.dir.is_some() && !cli.common.is_config_given => {
                cli.common.config = None;
            }
            Command::Serve { disk: DiskArgs { disk, .. }, .. }
            | Command::Attach(AttachArgs { disk: DiskArgs { disk, .. }, .. })
            | Command::Doctor { disk, .. } => {
                let name = disk.take_if(|word| Config::installed_as(word).is_some());
                cli.common.volume = name.map(|name| name.display().to_string());
            }
            _ => {}
        }
        Ok(cli)
    }
}

#[derive(Args)]
pub(crate) struct Common {
    /// The volume's configuration, or its name [default: the only .toml in /etc/rbc or, for an ordinary user, in ~/.config/rbc]
    #[arg(long, global = true, env = "RBC_CONFIG", value_name = "FILE")]
    pub(crate) config: Option<PathBuf>,
    /// Where running nodes keep their sockets [default: /run/rbc or, for an ordinary user, $XDG_RUNTIME_DIR/rbc]
    #[arg(long, global = true, env = "RBC_RUN_DIR", value_name = "DIR")]
    pub(crate) run_dir: Option<PathBuf>,
    /// A shell command that prints the volume key in hex or base64, to use instead of the key file
    #[arg(
        long,
        global = true,
        env = "RBC_KEY_COMMAND",
        hide_env_values = true,
        value_name = "COMMAND"
    )]
    pub(crate) key_command: Option<String>,
    /// The name that the command was given.
    #[arg(skip)]
    pub(crate) volume: Option<String>,
    /// Whether `config` is from an option, and not from a variable.
    #[arg(skip)]
    is_config_given: bool,
}

impl Common {
    pub(crate) fn config(&self) -> anyhow::Result<Config> {
        let find = |file| Config::find(file, self.key_command.clone());
        let Some(name) = &self.volume else { return find(self.config.as_deref()) };
        match self.config.as_deref().map(|file| find(Some(file))) {
            Some(Ok(config)) if config.name == *name => Ok(config),
            Some(other) if self.is_config_given => Err(usage(format!(
                "--config is for volume {:?}, not {name:?}; give one of the two",
                other?.name
            ))),
            _ => Config::find(Some(&Config::installed(name)?), self.key_command.clone()),
        }
    }

    pub(crate) fn machine(&self, NodeArg { node }: &NodeArg) -> anyhow::Result<Machine> {
        Machine::look(self.run_dir.as_deref(), node.as_deref())
    }

    pub(crate) fn target(&self, NodeArg { node }: NodeArg) -> anyhow::Result<Target> {
        Target::new(self.config()?, self.run_dir.as_deref(), node)
    }
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Create a volume: its configuration, its key and its record in the ledger
    #[command(
        after_help = "Example, with the URL that `rbc ledger init` has printed:\n  rbc init pg --ledger \"$url\" --trust-host-with key --node a=10.0.0.1:7400 --node b=10.0.0.2:7400"
    )]
    Init(InitArgs),
    /// Run this node in the foreground, as the primary or as a backup
    #[command(
        after_help = "Examples:\n  rbc serve /dev/nvme1n1\n  rbc serve disk.img --via nbd:/run/pg.sock"
    )]
    Serve {
        #[command(flatten)]
        disk: DiskArgs,
        #[command(flatten)]
        node: NodeArg,
    },
    /// Start this node in the background, wait until the device works, and print its path
    #[command(after_help = "Example:\n  mount \"$(rbc attach /dev/nvme1n1)\" /var/lib/postgresql")]
    Attach(AttachArgs),
    /// Stop this node in order
    #[command(after_help = "Example:\n  umount /var/lib/postgresql && rbc detach")]
    Detach {
        #[command(flatten)]
        _volume: VolumeArg,
        /// Stop even if the volume may then need a consent to reopen
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        node: NodeArg,
    },
    /// Replace this node's process with the installed program and the present configuration. Its device stays
    #[command(after_help = "Example:\n  apt-get install ./rbc.deb && rbc restart")]
    Restart {
        #[command(flatten)]
        _volume: VolumeArg,
        #[command(flatten)]
        node: NodeArg,
    },
    /// Stop a ublk device once the standard input ends. Its node starts this
    #[command(hide = true, after_help = "Example:\n  rbc keep-device 0")]
    KeepDevice { id: u32 },
    /// Stop the ublk devices of a node that has died. The service manager runs this
    #[command(hide = true, after_help = "Example:\n  rbc end-devices --config /etc/rbc/pg.toml")]
    EndDevices {
        #[command(flatten)]
        node: NodeArg,
    },
    /// Write systemd's units that mount the volume and run services wherever the primary is
    #[command(
        after_help = "Example, on every node:\n  rbc setup --mount /var/lib/postgresql --service postgresql@15-main"
    )]
    Setup(SetupArgs),
    /// Make another node the primary, and lose no write. Run it on any node
    #[command(after_help = "Example:\n  rbc switchover --to b")]
    Switchover {
        #[command(flatten)]
        _volume: VolumeArg,
        /// The node that is to be the primary
        #[arg(long, value_name = "NODE", value_parser = parse_name)]
        to: String,
        /// Stop waiting after this long, although the switchover goes on [default: until it ends]
        #[arg(long, value_name = "SECONDS", value_parser = parse_seconds)]
        wait: Option<std::time::Duration>,
        #[command(flatten)]
        node: NodeArg,
    },
    /// Show whether the volume is protected
    #[command(
        after_help = "Examples:\n  rbc status\n  rbc status pg --json\n  rbc status --can-reboot && reboot"
    )]
    Status {
        #[command(flatten)]
        _volume: VolumeArg,
        /// Print one JSON object
        #[arg(long)]
        json: bool,
        /// Only say whether all volumes and endorsers can do without this machine, and fail if not
        #[arg(long, conflicts_with = "volume")]
        can_reboot: bool,
        #[command(flatten)]
        node: NodeArg,
    },
    /// Show this machine's volumes
    #[command(after_help = "Example:\n  rbc list")]
    List {
        /// Print one JSON list
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        node: NodeArg,
    },
    /// Show what has happened to the volume, from its ledger
    #[command(after_help = "Example:\n  rbc history pg")]
    History {
        #[command(flatten)]
        _volume: VolumeArg,
        /// Print one JSON list
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        _node: IgnoredNode,
    },
    /// Verify and repair this node's disk now
    #[command(after_help = "Example:\n  rbc scrub --config /etc/rbc/pg.toml")]
    Scrub {
        #[command(flatten)]
        _volume: VolumeArg,
        #[command(flatten)]
        node: NodeArg,
    },
    /// Show what each disk holds after a crash of all members, a lost record or damage, or consent
    #[command(
        after_help = "Examples:\n  rbc recover\n  rbc recover --accept-rollback TOKEN --reason 'power cut'\n  rbc recover --all\n  rbc recover --size 100G --f 1 --commit ledger --nodes a,b    If the record is lost"
    )]
    Recover(RecoverArgs),
    /// Grow the volume, on the primary, after every node's disk has been enlarged
    #[command(after_help = "Example:\n  rbc grow --size 200G")]
    Grow {
        #[command(flatten)]
        _volume: VolumeArg,
        /// The new size [default: what the smallest disk holds]
        #[arg(long, value_parser = parse_volume_size)]
        size: Option<u64>,
        #[command(flatten)]
        node: NodeArg,
    },
    /// Back the volume up to a folder or an object store, and restore it from there
    #[command(subcommand)]
    Snapshot(SnapshotCommand),
    /// Fill a new volume from a raw image or a device, on its primary
    #[command(after_help = "Examples:\n  rbc import disk.img\n  rbc import /dev/sdb")]
    Import {
        image: PathBuf,
        /// Go on although the image seems not to be raw, or to need another sector size
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        node: NodeArg,
    },
    /// Add, move, remove or replace nodes, or change f, while the volume is in service
    #[command(
        after_help = "Examples:\n  rbc reconfigure --add c=10.0.0.3:7400\n  rbc reconfigure --remove b --add d=10.0.0.4:7400\n  rbc reconfigure --move b=10.0.0.5:7400\n  rbc reconfigure --f 2"
    )]
    Reconfigure(ReconfigureArgs),
    /// Retire a stopped volume for good, and free its name
    #[command(after_help = "Example:\n  rbc destroy pg")]
    Destroy {
        #[arg(value_name = "NAME", value_parser = parse_name)]
        volume: String,
        /// Do not ask for the name again
        #[arg(long)]
        yes: bool,
        /// Go on although a node does not answer, and so may still run
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        _node: IgnoredNode,
    },
    /// Allow this configuration's policy, revoke unused ones, and give the key to a waiting node
    #[command(
        after_help = "Example, on the machine that keeps the key:\n  rbc provision a --config pg.toml"
    )]
    Provision(ProvisionArgs),
    /// Print the volume's client certificate, for etcd to trust
    #[command(after_help = "Example:\n  rbc authority >> trusted-clients.pem")]
    Authority {
        #[command(flatten)]
        _volume: VolumeArg,
        #[command(flatten)]
        _node: IgnoredNode,
    },
    /// Get or verify attestation evidence, and write a policy from it
    #[command(subcommand)]
    Attest(AttestCommand),
    /// Run one of a Nimble ledger's endorsers. It keeps nothing on disk
    #[command(
        after_help = "Example:\n  rbc endorser --listen 10.0.0.1:7500 --policy /etc/rbc/endorser.policy"
    )]
    Endorser(EndorserArgs),
    /// Move a volume to another ledger, or look after a Nimble ledger, which the host cannot roll back
    #[command(subcommand)]
    Ledger(LedgerCommand),
    /// What the Helm chart runs beside nodes and endorsers
    #[command(subcommand, hide = true)]
    Kubernetes(KubernetesCommand),
    /// Check this machine, its disk, the key, the ledger and the other nodes
    #[command(after_help = "Examples:\n  rbc doctor\n  rbc doctor /dev/nvme1n1")]
    Doctor {
        /// The disk to check, or else a volume's name [default: this node's]
        disk: Option<PathBuf>,
        /// Print one JSON list
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        node: NodeArg,
    },
    /// Print completions for a shell
    #[command(after_help = "Example:\n  source <(rbc completions bash)")]
    Completions { shell: clap_complete::Shell },
    /// Write the manual pages into a folder
    #[command(after_help = "Example:\n  rbc man /usr/local/share/man/man1")]
    Man { dir: PathBuf },
    /// Play a rollback attack on a plain disk and on rbc, in a temporary folder
    #[command(after_help = "Examples:\n  rbc demo\n  rbc demo --via loop --keep")]
    Demo {
        /// auto, ublk, loop or nbd:SOCKET_PATH
        #[arg(long, default_value = "auto")]
        via: Via,
        /// Keep the folder
        #[arg(long)]
        keep: bool,
        #[command(flatten)]
        _node: IgnoredNode,
    },
}

#[derive(Args)]
pub(crate) struct InitArgs {
    #[arg(value_parser = parse_name)]
    pub(crate) name: String,
    /// s3://BUCKET/PREFIX[?region=...&endpoint=...], gs://..., az://...?account=..., etcd://HOST:PORT[,HOST:PORT...], file:PATH, or what `rbc ledger init` printed
    #[arg(long, value_name = "URL")]
    pub(crate) ledger: LedgerUrl,
    /// A node. The first is the first primary
    #[arg(long = "node", required = true, num_args = 1.., value_name = "NAME=HOST:PORT", value_parser = parse_node)]
    pub(crate) nodes: Vec<(String, String)>,
    /// Such as 100G; units are powers of 1024 [default: what the first primary's disk holds]
    #[arg(long, value_parser = parse_volume_size)]
    pub(crate) size: Option<u64>,
    /// 512 or 4096 bytes, for good. Choose 512 only for a disk or a program that needs it
    #[arg(long, value_name = "BYTES", default_value = "4096", value_parser = parse_sector_size)]
    pub(crate) sector_size: SectorSize,
    /// How many nodes may be faulty at once [default: one less than the nodes]
    #[arg(long, value_name = "N")]
    pub(crate) f: Option<usize>,
    /// What a flush waits for: memory, disk or ledger
    #[arg(long, default_value = "disk", value_parser = parse_commit)]
    pub(crate) commit: Commit,
    /// The disk of every node, for `systemctl start rbc@NAME`
    #[arg(long)]
    pub(crate) disk: Option<PathBuf>,
    /// Where to write NAME.toml and NAME.key [default: beside --config, or /etc/rbc or, for an ordinary user, ~/.config/rbc]
    #[arg(long)]
    pub(crate) dir: Option<PathBuf>,
    /// Go on although the host can reach these, and so roll the volume back or read it
    #[arg(long, value_name = "WHAT", value_delimiter = ',', ignore_case = true)]
    pub(crate) trust_host_with: Vec<Trust>,
    #[command(flatten)]
    pub(crate) access: AccessArgs,
}

#[derive(Args)]
pub(crate) struct DiskArgs {
    /// A block device or an existing file, or else a volume's name [default: this node's entry in `disks`]
    pub(crate) disk: Option<PathBuf>,
    /// auto, ublk, loop or nbd:SOCKET_PATH [default: auto]
    #[arg(long, env = "RBC_VIA")]
    pub(crate) via: Option<Via>,
    /// Claim a disk that holds something else, and destroy that
    #[arg(long)]
    pub(crate) overwrite: bool,
    /// A shell command to run whenever this node has a new device, which RBC_DEVICE names
    #[arg(long, env = "RBC_ON_PROMOTE", value_name = "COMMAND")]
    pub(crate) on_promote: Option<String>,
    /// One to run before a switchover or a stop takes the device away, and after it has failed
    #[arg(long, env = "RBC_ON_DEMOTE", value_name = "COMMAND")]
    pub(crate) on_demote: Option<String>,
    /// Kill either after this long
    #[arg(long, env = "RBC_HOOK_TIMEOUT", value_name = "SECONDS", value_parser = parse_seconds, default_value = "60")]
    pub(crate) hook_timeout: std::time::Duration,
    #[command(flatten)]
    pub(crate) log: LogArgs,
}

#[derive(Args)]
pub(crate) struct AttachArgs {
    #[command(flatten)]
    pub(crate) disk: DiskArgs,
    /// Make this node the primary, even if another is
    #[arg(long)]
    pub(crate) takeover: bool,
    /// Give up after this long [default: after 60 s without progress]
    #[arg(long, value_name = "SECONDS", value_parser = parse_seconds)]
    pub(crate) wait: Option<std::time::Duration>,
    #[command(flatten)]
    pub(crate) node: NodeArg,
}

#[derive(Args)]
pub(crate) struct SetupArgs {
    #[command(flatten)]
    _volume: VolumeArg,
    /// Where to mount the volume
    #[arg(long, value_name = "PATH")]
    pub(crate) mount: PathBuf,
    /// Further options of that mount, such as noatime
    #[arg(long)]
    pub(crate) options: Option<String>,
    /// A service that runs while it is mounted, and only then
    #[arg(long = "service", value_name = "UNIT")]
    pub(crate) services: Vec<String>,
    /// Write into the system in this folder, such as an image's
    #[arg(long, value_name = "DIR")]
    pub(crate) root: Option<PathBuf>,
    #[command(flatten)]
    _node: IgnoredNode,
}

#[derive(Args)]
pub(crate) struct RecoverArgs {
    #[command(flatten)]
    _volume: VolumeArg,
    /// Print one JSON object
    #[arg(long)]
    pub(crate) json: bool,
    /// Consent to what this token names, although data may be lost by it
    #[arg(long, value_name = "TOKEN")]
    pub(crate) accept_rollback: Option<String>,
    /// Why you consent, for `rbc history`. The ledger's store can read it
    #[arg(long, value_name = "TEXT", value_parser = parse_note)]
    pub(crate) reason: Option<String>,
    /// Take one consent for every volume that runs on this machine
    #[arg(long, conflicts_with_all = ["volume", "from", "size", "sector_size", "f", "commit", "nodes"])]
    pub(crate) all: bool,
    /// Reopen from this node's disk [default: the one with the latest state]
    #[arg(long, value_name = "NODE", value_parser = parse_name)]
    pub(crate) from: Option<String>,
    /// For a new record: the size [default: the last one known, or what the smallest disk holds]
    #[arg(long, value_parser = parse_volume_size)]
    pub(crate) size: Option<u64>,
    /// For a new record: 512 or 4096 [default: the last one known, or the configuration's]
    #[arg(long, value_name = "BYTES", value_parser = parse_sector_size)]
    pub(crate) sector_size: Option<SectorSize>,
    /// For a new record: f [default: the last one known, or one less than the nodes]
    #[arg(long, value_name = "N")]
    pub(crate) f: Option<usize>,
    /// For a new record: memory, disk or ledger [default: the last one known, or disk]
    #[arg(long, value_parser = parse_commit)]
    pub(crate) commit: Option<Commit>,
    /// For a new record: the nodes [default: the last ones known, or the configuration's]
    #[arg(long, value_name = "NAME[=HOST:PORT]", value_delimiter = ',', value_parser = parse_entry)]
    pub(crate) nodes: Vec<(String, Option<String>)>,
    #[command(flatten)]
    pub(crate) node: NodeArg,
}

fn parse_entry(text: &str) -> Result<(String, Option<String>), String> {
    match text.contains('=') {
        true => parse_node(text).map(|(name, address)| (name, Some(address))),
        false => parse_name(text.trim()).map(|name| (name, None)),
    }
}

#[derive(Args)]
#[command(group = clap::ArgGroup::new("change").required(true).multiple(true))]
pub(crate) struct ReconfigureArgs {
    #[command(flatten)]
    _volume: VolumeArg,
    /// A node to add
    #[arg(long, group = "change", value_name = "NAME=HOST:PORT", value_parser = parse_node)]
    pub(crate) add: Vec<(String, String)>,
    /// A node's new address. It keeps its disk
    #[arg(long = "move", group = "change", conflicts_with = "remove", value_name = "NAME=HOST:PORT", value_parser = parse_node)]
    pub(crate) moves: Vec<(String, String)>,
    /// A node to remove, once the nodes that stay are seen to have complete copies
    #[arg(long, group = "change", value_name = "NAME")]
    pub(crate) remove: Vec<String>,
    /// How many nodes may be faulty at once
    #[arg(long, group = "change", value_name = "N")]
    pub(crate) f: Option<usize>,
    /// Remove nodes at once, even if they may have the only good copy
    #[arg(long)]
    pub(crate) force: bool,
    #[command(flatten)]
    pub(crate) node: NodeArg,
}

#[derive(Args)]
pub(crate) struct ProvisionArgs {
    /// The node that is to get the key
    #[arg(value_name = "NODE", value_parser = parse_name)]
    pub(crate) recipient: String,
    /// Revoke every other policy, even one that a running node has. That node stops
    #[arg(long)]
    pub(crate) force: bool,
    /// Keep trying this long to reach it
    #[arg(long, value_name = "SECONDS", value_parser = parse_seconds, default_value = "10")]
    pub(crate) wait: std::time::Duration,
    #[command(flatten)]
    _node: IgnoredNode,
}

#[derive(Subcommand)]
pub(crate) enum AttestCommand {
    /// Save this machine's evidence, with the certificates or collateral at hand
    #[command(after_help = "Example:\n  rbc attest report --out evidence")]
    Report(ReportArgs),
    /// Check evidence against AMD's or Intel's root, and explain each check
    #[command(after_help = "Example:\n  rbc attest verify --evidence evidence --policy pg.toml")]
    Verify(VerifyArgs),
    /// Print an [attestation] table that admits the image in this evidence
    #[command(after_help = "Example:\n  rbc attest policy --evidence evidence >> pg.toml")]
    Policy(PolicyArgs),
    /// Commit this guest to its configuration until it reboots, on Azure or TDX
    #[command(
        after_help = "Example, early in an image's boot:\n  rbc attest measure --config pg.toml"
    )]
    Measure {
        /// Commit it to running an endorser instead
        #[arg(long)]
        endorser: bool,
        #[command(flatten)]
        _node: IgnoredNode,
    },
}

#[derive(Args)]
pub(crate) struct VerifyArgs {
    /// A folder from `rbc attest report`
    #[arg(long, value_name = "DIR", required_unless_present = "report")]
    pub(crate) evidence: Option<PathBuf>,
    /// Instead, a raw SEV-SNP report of 1184 bytes
    #[arg(long, value_name = "FILE", conflicts_with = "evidence", requires = "certs")]
    pub(crate) report: Option<PathBuf>,
    /// Judge it by this file's [attestation] table [default: any image, on any firmware that Intel does not fault]
    #[arg(long, value_name = "FILE")]
    pub(crate) policy: Option<PathBuf>,
    /// Instead, allow only raw SEV-SNP with this measurement
    #[arg(long, value_name = "HEX", value_parser = parse_hex::<48>, conflicts_with = "policy")]
    pub(crate) measurement: Vec<[u8; 48]>,
    /// Demand that it was made with this --challenge
    #[arg(long, value_name = "HEX", value_parser = parse_hex::<32>)]
    pub(crate) challenge: Option<[u8; 32]>,
    #[command(flatten)]
    pub(crate) judge: JudgeArgs,
}

#[derive(Args)]
pub(crate) struct PolicyArgs {
    /// A folder from `rbc attest report`
    #[arg(long, value_name = "DIR")]
    pub(crate) evidence: PathBuf,
    /// Admit this machine's firmware even if Intel knows of flaws in it
    #[arg(long)]
    pub(crate) allow_out_of_date: bool,
    #[command(flatten)]
    pub(crate) judge: JudgeArgs,
}

#[derive(Args)]
pub(crate) struct JudgeArgs {
    /// A folder with AMD's certificates (.pem, .der, .crt, .cer) or Intel's collateral (.json)
    #[arg(long, value_name = "DIR")]
    pub(crate) certs: Option<PathBuf>,
    /// Judge the dates at this time [default: now]
    #[arg(long, value_name = "UNIX_TIME")]
    pub(crate) at: Option<u64>,
    /// Also trust a test signer's root
    #[arg(long, value_name = "FILE")]
    pub(crate) test_root: Option<PathBuf>,
    #[command(flatten)]
    _node: IgnoredNode,
}

#[derive(Args)]
pub(crate) struct ReportArgs {
    /// The folder for the evidence
    #[arg(long, value_name = "DIR", default_value = ".")]
    pub(crate) out: PathBuf,
    /// A verifier's 32 bytes, for the second half of the report's data [default: zeros]
    #[arg(long, value_name = "HEX", value_parser = parse_hex::<32>)]
    pub(crate) challenge: Option<[u8; 32]>,
    /// On Azure, the instance metadata service [default: the policy's metadata_url, or none]
    #[arg(long, value_name = "URL", value_parser = parse_metadata_url)]
    pub(crate) metadata_url: Option<String>,
    /// A folder with AMD's certificates or Intel's collateral [default: the policy's certs]
    #[arg(long, value_name = "DIR")]
    pub(crate) certs: Option<PathBuf>,
    #[command(flatten)]
    _node: IgnoredNode,
}

fn parse_commit(text: &str) -> Result<Commit, String> {
    serde_json::from_value(text.to_lowercase().into())
        .map_err(|_| "expected memory, disk or ledger".into())
}
