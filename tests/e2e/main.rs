//! Tests of the real binary: real processes, TLS, file systems and etcd.
//!
//! A test whose needs this machine does not meet is reported as ignored. With `RBC_REQUIRE_ALL`
//! set, it fails instead. With `RBC_SOAK` set, the campaigns run at their full length.

mod attestation;
mod backups;
mod commands;
mod databases;
mod disk_faults;
mod file_systems;
mod harness;
mod keys;
mod ledgers;
mod low_memory;
mod membership;
mod nbd;
mod outages;
mod partitions;
mod refusals;
mod rollback;
mod sequences;
mod steps;
mod takeover;

fn main() -> std::process::ExitCode {
    let mut suite = harness::Suite::default();
    for add in [
        attestation::add,
        backups::add,
        commands::add,
        databases::add,
        disk_faults::add,
        file_systems::add,
        keys::add,
        ledgers::add,
        low_memory::add,
        membership::add,
        nbd::add,
        outages::add,
        partitions::add,
        refusals::add,
        rollback::add,
        sequences::add,
        steps::add,
        takeover::add,
    ] {
        add(&mut suite);
    }
    suite.run()
}
