//! The life of the process: its lock, its sockets, signals, and wiping the key at the end.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::runtime::Builder;
use tokio::signal::unix::{SignalKind, signal};

use crate::disk::never_block_this_thread;
use crate::error::StartError;
use crate::instance::Instance;
use crate::instance::tenancy::Tenancy;
use crate::options::Options;
use crate::socket::{bind, listen};
use crate::timed::Timings;
use crate::wipe::Custody;
use crate::{control, http, systemd};

/// Runs a node until SIGTERM, SIGINT, `rbc detach` or its dismissal, and then wipes its key.
pub fn run(options: Options) -> Result<(), StartError> {
    raise_descriptor_limit();
    let main = Builder::new_current_thread().thread_name("rbc-blocking").enable_all().build()?;
    // It answers peers and operators, who need that most when the disk hangs.
    never_block_this_thread();
    let custody = Arc::new(Custody::default());
    options.key.iter().for_each(|key| custody.watch(&key.keys));
    // On the heap, so that what it leaves behind is wiped.
    let outcome = main.block_on(Box::pin(live(options, custody.clone())));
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
    for (kind, name) in [
        (SignalKind::hangup(), "SIGHUP"),
        (SignalKind::user_defined1(), "SIGUSR1"),
        (SignalKind::user_defined2(), "SIGUSR2"),
    ] {
        let mut ignored = signal(kind)?;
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

async fn live(options: Options, custody: Arc<Custody>) -> Result<(), StartError> {
    let signalled = stop_signal()?;
    let unusable = |error| StartError::RunDir(options.run_dir.path().to_owned(), error);
    let run_dir = options.run_dir.create().map_err(unusable)?;
    let lock = run_dir.lock().await.map_err(unusable)?;
    let lock = lock.ok_or_else(|| StartError::Running(options.settings.name.clone()))?;
    // The lock must outlive the disk and the port, so it goes with the process.
    std::mem::forget(lock);
    let socket = run_dir.control_socket();
    let listener = listen(&socket).map_err(unusable)?;
    let monitoring = match &options.metrics {
        Some(address) => Some((bind(address).await?, Timings::new().map_err(io::Error::other)?)),
        None => None,
    };

    let timings = monitoring.as_ref().map(|(_, timings)| timings.clone());
    let instance = Instance::new(Options { run_dir, ..options }, custody, timings)?;
    tokio::spawn(control::serve(listener, instance.clone()));
    tokio::spawn(systemd::report(instance.clone()));
    if let Some((listener, timings)) = monitoring {
        tokio::spawn(http::serve(listener, instance.clone(), timings));
    }

    let stop = || {
        systemd::report_stopping();
        instance.stop()
    };
    let outcome = tokio::select! {
        dismissal = instance.start(Box::new(Tenancy(Arc::downgrade(&instance)))) => match dismissal {
            Ok(reason) => stop().await.and(Err(StartError::Dismissed(reason))),
            Err(error) => Err(error),
        },
        () = signalled => stop().await,
        () = instance.detached() => stop().await,
    };
    instance.end_with(&outcome);
    // Lets the last replies out: to `rbc detach`, and to a primary that should know at once.
    tokio::time::sleep(Duration::from_millis(20)).await;
    std::fs::remove_file(socket).ok();
    outcome
}
