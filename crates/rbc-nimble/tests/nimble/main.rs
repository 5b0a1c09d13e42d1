//! The shipped client, coordinator and endorser, in one process.

mod attacks;
mod campaign;
mod heirs;
mod lab;
mod progress;
mod rejoins;
mod updates;

fn block_on<T>(work: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap().block_on(work)
}
