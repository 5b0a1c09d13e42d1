//! Each target on seeded random edits, without libFuzzer. `make fuzz` is the real thing.

fn survives(target: fn(&[u8]) -> bool) {
    assert!(target(&[]), "the sample is not valid");
    let mut rng = fastrand::Rng::with_seed(1);
    let accepted = (0..3000).filter(|_| {
        let mut input = vec![0; 1 + 4 * rng.usize(1..4)];
        rng.fill(&mut input[1..]);
        input[0] = [0, 0, 2][rng.usize(..3)];
        target(&input)
    });
    assert!((1..3000).contains(&accepted.count()));
}

#[test]
fn superblock() {
    survives(rbc_fuzz::superblock);
}

#[test]
fn journal() {
    survives(rbc_fuzz::journal);
}

#[test]
fn batch() {
    survives(rbc_fuzz::batch);
}

#[test]
fn record() {
    survives(rbc_fuzz::record);
}

#[test]
fn nbd() {
    survives(rbc_fuzz::nbd);
}

#[test]
fn tdx() {
    survives(rbc_fuzz::tdx);
}

#[test]
fn azure() {
    survives(rbc_fuzz::azure);
}

#[test]
fn tpm() {
    survives(rbc_fuzz::tpm);
}

#[test]
fn repository() {
    survives(rbc_fuzz::repository);
}
