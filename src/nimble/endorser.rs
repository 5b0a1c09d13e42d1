//! `rbc endorser`.

use anyhow::{Context, anyhow};
use rbc_endorser::PublicKey;
use rbc_nimble::{Request, Seat};
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};

use super::EndorserArgs;
use crate::{block_on, guest, logging, policy};

pub(crate) fn endorse(args: &EndorserArgs, locked: std::io::Result<()>) -> anyhow::Result<()> {
    logging::start(&args.log);
    guest::check(&locked, args.policy.is_some())?;
    // Only a warning: its own memory is locked, and it may not see what encrypts the swap.
    if let Err(problem) = guest::swap() {
        tracing::warn!("{problem}");
    }
    let attester = args.policy.as_deref().map(policy::for_endorsers).transpose()?;
    let mut seat = Seat::new(move |key| {
        let evidence = attester.as_ref().map(|attester| attester.prove(&key.0)).transpose();
        evidence.map_err(|error| format!("it cannot attest: {error}"))
    });
    block_on(async {
        let (mut terminate, mut interrupt) =
            (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        let listener = TcpListener::bind(&args.listen).await;
        let listener = listener.with_context(|| format!("cannot listen on {}", args.listen))?;
        // This logs the first key, and shows at once whether attestation works.
        let first = seat.handle(PublicKey([0; 32]), Request::Bootstrap);
        first.map_err(|failure| anyhow!("the endorser cannot start: {failure}"))?;
        tokio::select! {
            () = rbc_nimble::serve(listener, seat) => {}
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        tracing::warn!(
            "this endorser has stopped for good; if it was in use, run `rbc ledger replace`"
        );
        Ok(())
    })
}
