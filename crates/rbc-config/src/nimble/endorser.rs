//! Running an endorser.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf, absolute};

use anyhow::{Context, bail};
use rbc_attest::{AttestError, Attester};
use rbc_daemon::RunDir;
use rbc_endorser::{Keeping, MachineProof, PublicKey, SecretKey};
use rbc_nimble::{Evidence, Seat};
use tokio::net::TcpListener;

use crate::error::usage;
use crate::machine::ENDORSER;
use crate::names::is_loopback;
use crate::{exposure, guest, key_file, places, policy};

pub struct EndorserOptions {
    pub listen: String,
    pub policy: Option<PathBuf>,
    /// It is made if it is missing.
    pub machine_key: Option<PathBuf>,
    /// Go on although the host can read that.
    pub trusts_host: bool,
    /// The public key of the only operator to serve.
    pub operator: Option<[u8; 32]>,
    pub run_root: Option<PathBuf>,
}

/// Runs until SIGTERM or SIGINT. `locked` is how locking this process's memory went.
pub async fn endorse(options: &EndorserOptions, locked: io::Result<()>) -> anyhow::Result<()> {
    let EndorserOptions { listen, policy, machine_key, .. } = options;
    let attester = policy.as_deref().map(policy::for_endorsers).transpose()?;
    guest::check(&locked, policy.is_some())?;
    // Only a warning: its own memory is locked, and it may not see what encrypts the swap.
    if let Err(problem) = guest::swap() {
        tracing::warn!("{problem}");
    }
    let (machine, keeping) = match machine_key {
        Some(file) => open_machine_key(file, options)?,
        None => (SecretKey::from_seed(key_file::generate()?.0.expose()), Keeping::Memory),
    };
    let evidence = Evidence::new(move |key| match &attester {
        Some(attester) => attest(attester, key).map(Some),
        None => Ok(Some(MachineProof::make(&machine, key, keeping))),
    });
    rbc_daemon::raise_descriptor_limit();
    let signalled = rbc_daemon::stop_signal()?;
    let listener = TcpListener::bind(listen).await;
    let listener = listener.with_context(|| format!("cannot listen on {listen}"))?;
    let presence = show_presence(options).await.inspect_err(|error| {
        tracing::warn!(
            "cannot use the run directory ({error}), so `rbc status --can-reboot` will not weigh this endorser; choose another with --run-dir"
        );
    });
    let seat = Seat::default().judging_with(Box::new(policy::judge));
    let mut seat = seat.reserved_for(options.operator.map(PublicKey));
    // This logs the first key, and shows soon whether attestation works. Callers learn that it waits.
    let first = evidence.fetch(seat.offer());
    tokio::select! {
        Err(failure) = first => bail!("the endorser cannot start: {failure}"),
        () = rbc_nimble::serve(listener, seat, evidence) => {}
        () = signalled => {}
    }
    presence.and_then(|(folder, _)| fs::remove_dir_all(folder.path())).ok();
    tracing::warn!(
        "this endorser has stopped, and has forgotten its votes; see `rbc ledger status`"
    );
    Ok(())
}

fn attest(attester: &Attester, key: PublicKey) -> Result<Vec<u8>, String> {
    let proved = match attester.prove(&key.0) {
        Err(AttestError::Unmeasured) => attester.measure().and_then(|()| attester.prove(&key.0)),
        proved => proved,
    };
    let (evidence, warning) = proved.map_err(|error| format!("it cannot attest: {error}"))?;
    warning.inspect(|warning| tracing::warn!("{warning}"));
    Ok(evidence)
}

fn open_machine_key(
    file: &Path,
    options: &EndorserOptions,
) -> anyhow::Result<(SecretKey, Keeping)> {
    key_file::check_file_name("--machine-key", file)?;
    let danger = exposure::of_secret(&absolute(file)?, "keep it on dm-crypt, or use attestation");
    if let Some(danger) = &danger {
        if !options.trusts_host && !is_loopback(&options.listen) {
            return Err(usage(format!(
                "with this machine key the host could run an endorser of its own: {danger}. To accept that, add --trust-host-with key"
            )));
        }
        tracing::warn!(event = "exposed", "the machine key is in the host's reach: {danger}");
    }
    key_file::create_unless_there(file)?;
    let key = key_file::read_secret(file).map_err(|problem| {
        usage(format!("the machine key {} {problem}; put the true one back, or remove it and run `rbc ledger replace`", file.display()))
    })?;
    tracing::info!("this machine's key is {}", hex::encode(key.public().0));
    Ok((key, if danger.is_some() { Keeping::Exposed } else { Keeping::Safe }))
}

/// It lasts until the file is closed.
async fn show_presence(options: &EndorserOptions) -> io::Result<(RunDir, Option<File>)> {
    let default = || places::run_root(Path::new(""), ENDORSER, &options.listen);
    let root = options.run_root.clone().unwrap_or_else(default);
    let folder = RunDir::new(&root, ENDORSER, &options.listen).create()?;
    let lock = folder.lock().await?;
    Ok((folder, lock))
}
