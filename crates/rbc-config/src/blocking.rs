//! A runtime for a command that does one thing and ends.

/// Runs `work` on this thread.
pub fn block_on<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .thread_name("rbc-blocking")
        .enable_all()
        .build()?;
    let outcome = runtime.block_on(work);
    // A thread may be stuck on a disk or a device that no longer answers.
    runtime.shutdown_background();
    outcome
}
