//! Running an endorser.

use std::io;
use std::path::Path;

use anyhow::{Context, bail};
use rbc_attest::AttestError;
use rbc_nimble::{Evidence, Seat};
use tokio::net::TcpListener;

use crate::{guest, policy};

/// Runs until SIGTERM or SIGINT. `locked` is how locking this process's memory went.
pub async fn endorse(
    listen: &str,
    policy: Option<&Path>,
    locked: io::Result<()>,
) -> anyhow::Result<()> {
    guest::check(&locked, policy.is_some())?;
    // Only a warning: its own memory is locked, and it may not see what encrypts the swap.
    if let Err(problem) = guest::swap() {
        tracing::warn!("{problem}");
    }
    let attester = policy.map(policy::for_endorsers).transpose()?;
    let evidence = Evidence::new(move |key| {
        let Some(attester) = &attester else { return Ok(None) };
        let proved = match attester.prove(&key.0) {
            Err(AttestError::Unmeasured) => {
                attester.measure().and_then(|()| attester.prove(&key.0))
            }
            proved => proved,
        };
        let (evidence, warning) = proved.map_err(|error| format!("it cannot attest: {error}"))?;
        warning.inspect(|warning| tracing::warn!("{warning}"));
        Ok(Some(evidence))
    });
    rbc_daemon::raise_descriptor_limit();
    let signalled = rbc_daemon::stop_signal()?;
    let listener = TcpListener::bind(listen).await;
    let listener = listener.with_context(|| format!("cannot listen on {listen}"))?;
    let mut seat = Seat::default();
    // This logs the first key, and shows soon whether attestation works. Callers learn that it waits.
    let first = evidence.fetch(seat.offer());
    tokio::select! {
        Err(failure) = first => bail!("the endorser cannot start: {failure}"),
        () = rbc_nimble::serve(listener, seat, evidence) => {}
        () = signalled => {}
    }
    tracing::warn!(
        "this endorser has stopped for good; if it was in use, run `rbc ledger replace`"
    );
    Ok(())
}
