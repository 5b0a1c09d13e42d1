//! Tests of the real binary: real processes, TLS, file systems and etcd.
//!
//! A test whose needs this machine does not meet is reported as ignored. With `RBC_REQUIRE_ALL`
//! set, it fails instead. With `RBC_SOAK` set, the campaigns run at their full length. With
//! `RBC_TIMED` set, the `timed::` tests run, which demand a speed. With
//! `RBC_BINARY` set, volumes and endorsers run that binary in place of the one just built.

mod attestation;
mod backups;
mod buckets;
mod clouds;
mod commands;
mod consents;
mod csi;
mod damage;
mod databases;
mod defaults;
mod disk_faults;
mod doctor;
mod exposures;
mod file_systems;
mod fills;
mod foundings;
mod harness;
mod histories;
mod image;
mod key_services;
mod keys;
mod kubernetes;
mod lcm;
mod ledgers;
mod low_memory;
mod machines;
mod membership;
mod monitoring;
mod moves;
mod nbd;
mod neighbours;
mod nimble;
mod object_stores;
mod operators;
mod outages;
mod partitions;
mod patrol;
mod plaintext;
mod read_errors;
mod recordings;
mod refusals;
mod rejoins;
mod released;
mod replacement;
mod restarts;
mod revocation;
mod rollback;
mod sectors;
mod sequences;
mod sites;
mod slow_disks;
mod snapshots;
mod steps;
mod stops;
mod strangers;
mod successions;
mod system;
mod systemd;
mod takeover;
mod terminal;
mod truth;
mod upgrades;

fn main() -> std::process::ExitCode {
    if let Some(status) = harness::newcomer::play() {
        return status;
    }
    let mut suite = harness::Suite::default();
    for add in [
        attestation::add,
        backups::add,
        buckets::add,
        clouds::add,
        commands::add,
        consents::add,
        csi::add,
        damage::add,
        databases::add,
        defaults::add,
        disk_faults::add,
        doctor::add,
        exposures::add,
        file_systems::add,
        fills::add,
        foundings::add,
        harness::watchdog::add,
        histories::add,
        image::add,
        key_services::add,
        keys::add,
        kubernetes::add,
        lcm::add,
        ledgers::add,
        low_memory::add,
        membership::add,
        monitoring::add,
        moves::add,
        nbd::add,
        nimble::add,
        object_stores::add,
        outages::add,
        partitions::add,
        plaintext::add,
        patrol::add,
        read_errors::add,
        recordings::add,
        refusals::add,
        rejoins::add,
        released::add,
        replacement::add,
        restarts::add,
        revocation::add,
        rollback::add,
        sectors::add,
        sequences::add,
        sites::add,
        slow_disks::add,
        snapshots::add,
        steps::add,
        stops::add,
        strangers::add,
        systemd::add,
        successions::add,
        takeover::add,
        terminal::add,
        truth::add,
        upgrades::add,
        machines::add,
        system::add,
        operators::add,
        neighbours::add,
    ] {
        add(&mut suite);
    }
    suite.run()
}
