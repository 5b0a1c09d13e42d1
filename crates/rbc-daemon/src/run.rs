//! The life of the process: its lock, its sockets, signals, and wiping the key at the end.

use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, OwnedFd};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::net::{UnixListener, UnixStream};
use tokio::runtime::Builder;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;
use tokio::time::timeout;

use crate::bequest::{Bequest, Heritage, RestartStep};
use crate::disk::never_block_this_thread;
use crate::error::StartError;
use crate::instance::Instance;
use crate::instance::tenancy::Tenancy;
use crate::options::Options;
use crate::socket::{bind, listen};
use crate::successor::{IGNORED, Successor, watch_signals};
use crate::timed::Timings;
use crate::wipe::Custody;
use crate::{control, http, systemd};

const HEIRS_GRACE: Duration = Duration::from_secs(5);

/// Runs a node until SIGTERM, SIGINT, `rbc detach`, `rbc restart` or its dismissal, and then wipes
/// its key. After a restart it returns what this process must become.
pub fn run(options: Options, bequest: Option<Bequest>) -> Result<Option<Successor>, StartError> {
    raise_descriptor_limit();
    let main = Builder::new_current_thread().thread_name("rbc-blocking").enable_all().build()?;
    // It answers peers and operators, who need that most when the disk hangs.
    never_block_this_thread();
    let custody = Arc::new(Custody::default());
    options.key.iter().for_each(|key| custody.watch(&key.keys));
    // On the heap, so that what it leaves behind is wiped.
    let outcome = main.block_on(Box::pin(live(options, bequest, custody.clone())));
    custody.wipe(main);
    outcome
}

/// The soft limit is low only for programs that use `select`.
pub fn raise_descriptor_limit() {
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).ok();
}

/// Catches SIGTERM and SIGINT from this call on. The future ends with the first.
///
/// The signals of a terminal that closes, and of tools that rotate logs, no longer end the process.
pub fn stop_signal() -> io::Result<impl Future<Output = ()>> {
    for name in IGNORED {
        let mut ignored = signal(SignalKind::from_raw(name as i32))?;
        tokio::spawn(async move {
            while ignored.recv().await.is_some() {
                tracing::info!("{name} changes nothing; to stop this process, send SIGTERM");
            }
        });
    }
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

async fn live(
    mut options: Options,
    bequest: Option<Bequest>,
    custody: Arc<Custody>,
) -> Result<Option<Successor>, StartError> {
    let (signalled, is_to_stop) = (stop_signal()?, watch_signals()?);
    let unusable = |error| StartError::RunDir(options.run_dir.path().to_owned(), error);
    let run_dir = options.run_dir.create().map_err(unusable)?;
    let socket = run_dir.control_socket();
    let (lock, listener, heritage) = match bequest {
        Some(bequest) => inherit(&mut options, bequest)?,
        None => {
            let lock = run_dir.lock().await.map_err(unusable)?;
            let lock = lock.ok_or_else(|| StartError::Running(options.settings.name.clone()))?;
            (lock.into(), listen(&socket).map_err(unusable)?, None)
        }
    };
    // The lock must outlive the disk and the port, so it goes with the process.
    let (lock, listener) = (ManuallyDrop::new(lock), Arc::new(listener));
    let monitoring = match &options.metrics {
        Some(address) => Some((bind(address).await?, Timings::new().map_err(io::Error::other)?)),
        None => None,
    };

    let timings = monitoring.as_ref().map(|(_, timings)| timings.clone());
    let instance = Instance::new(Options { run_dir, ..options }, custody, timings)?;
    let (restart, mut restarts) = mpsc::channel(1);
    let controlled = tokio::spawn(control::serve(listener.clone(), instance.clone(), restart));
    tokio::spawn(systemd::report(instance.clone()));
    if let Some((listener, timings)) = monitoring {
        tokio::spawn(http::serve(listener, instance.clone(), timings));
    }

    let stop = || {
        systemd::report_stopping();
        instance.stop()
    };
    let mut life = pin!(instance.start(Box::new(Tenancy(Arc::downgrade(&instance))), heritage));
    // A device that is kept gets a moment to come back, so that the stop can write back its cache.
    let mut signalled = pin!(async {
        signalled.await;
        timeout(HEIRS_GRACE, instance.succeeded()).await.ok();
    });
    let outcome = loop {
        let mut caller = tokio::select! {
            biased;
            dismissal = &mut life => break match dismissal {
                Ok(reason) => stop().await.and(Err(StartError::Dismissed(reason))),
                Err(error) => {
                    instance.abandon_device(format!("the node cannot start: {error}")).await;
                    Err(error)
                }
            },
            () = &mut signalled => break stop().await,
            () = instance.detached() => break stop().await,
            Some(caller) = restarts.recv() => caller,
        };
        let own = [lock.as_fd(), listener.as_fd(), caller.as_fd()];
        let bequeathed = match own.into_iter().map(|it| it.try_clone_to_owned()).collect() {
            Ok(own) => instance.bequeath(own).await,
            Err(error) => Err(error.to_string()),
        };
        match bequeathed {
            Ok(bequest) => {
                // Further commands wait for the next process.
                controlled.abort();
                if let Ok(mut second) = restarts.try_recv() {
                    control::send(&mut second, Err(control::RESTARTING.into())).await.ok();
                }
                is_to_stop.fetch_or(instance.is_stopping(), Ordering::SeqCst);
                let command = bequest.leave_to(instance.program(), RestartStep::Succeed)?;
                return Ok(Some(Successor { command, is_to_stop }));
            }
            Err(why) => {
                let refusal = format!("the node was not restarted, and runs on as before: {why}");
                tracing::warn!(event = "restart_refused", "{refusal}");
                control::send(&mut caller, Err(refusal)).await.ok();
            }
        }
    };
    instance.end_with(&outcome);
    // Lets the last replies out: to `rbc detach`, and to a primary that should know at once.
    tokio::time::sleep(Duration::from_millis(20)).await;
    std::fs::remove_file(socket).ok();
    outcome.map(|()| None)
}

/// Returns the lock, the control socket, and the rest.
fn inherit(
    options: &mut Options,
    Bequest { terms, mut descriptors, .. }: Bequest,
) -> Result<(OwnedFd, UnixListener, Option<Heritage>), StartError> {
    // The configuration may have changed again since it was checked.
    terms.fixed.check(options).map_err(StartError::Restart)?;
    options.settings.keeps_device = terms.device.is_some();
    let own = Vec::from_iter(descriptors.drain(..descriptors.len().min(3)));
    let lacking = |_| StartError::Restart("the last process has left too few descriptors".into());
    let [lock, listener, caller]: [OwnedFd; 3] = own.try_into().map_err(lacking)?;
    let heritage = Heritage { terms, caller: UnixStream::from_std(caller.into())?, descriptors };
    Ok((lock, UnixListener::from_std(listener.into())?, Some(heritage)))
}
