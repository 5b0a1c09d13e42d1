//! Keeps keys inside this process.
//!
//! The libraries for ciphers and TLS make copies of keys that rbc cannot reach. So each measure
//! covers all of the process's memory.

use std::io;

use anyhow::Context;
use mimalloc::MiMalloc;
use rustix::mm::{MlockAllFlags, mlockall};
use rustix::process::{DumpableBehavior, Resource, getrlimit, set_dumpable_behavior};
use rustix::thread::{CapabilitySet, capabilities};
use zeroizing_alloc::ZeroAlloc;

/// Wipes what is freed. Beneath it is mimalloc, because glibc's allocator hands large buffers back
/// to the kernel, and pays a page fault for each reuse.
#[global_allocator]
static ALLOCATOR: ZeroAlloc<MiMalloc> = ZeroAlloc(MiMalloc);

/// This also keeps the user's other processes from tracing this one.
pub(crate) fn forbid_dumps() -> anyhow::Result<()> {
    set_dumpable_behavior(DumpableBehavior::NotDumpable).context("cannot turn off core dumps")
}

/// Keeps each page in RAM from its first use. That includes the code, which the kernel would
/// otherwise evict just when it needs this process to write back memory.
pub(crate) fn lock() -> io::Result<()> {
    let flags = MlockAllFlags::CURRENT | MlockAllFlags::ONFAULT;
    let is_privileged = capabilities(None)?.effective.contains(CapabilitySet::IPC_LOCK);
    if is_privileged || getrlimit(Resource::Memlock).current.is_none() {
        return Ok(mlockall(flags | MlockAllFlags::FUTURE)?);
    }
    // Under a limit, locking what is yet to come would make allocations fail.
    mlockall(flags).ok();
    Err(io::Error::other("RLIMIT_MEMLOCK is set"))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    #[test]
    fn freed_memory_is_wiped() {
        let memory = std::fs::File::open("/proc/self/mem").unwrap();
        let secret = std::hint::black_box(vec![0x5A_u8; 200]);
        // Past the bytes in which the allocator links its free blocks.
        let address = secret.as_ptr() as u64 + 64;
        let look = || {
            let mut bytes = [0; 32];
            memory.read_exact_at(&mut bytes, address).unwrap();
            bytes
        };
        assert_eq!(look(), [0x5A; 32]);
        drop(secret);
        assert_eq!(look(), [0; 32]);
    }
}
