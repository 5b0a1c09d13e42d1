//! Taking, listing, verifying and pruning snapshots.

use std::fs;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};

use rbc_types::BLOCK;

use crate::harness::repo::{Background, Repo, contents, files, noise};
use crate::harness::tamper::{home, scribble};
use crate::harness::{Cluster, Mount, Need, Ran, Spec, Suite, eventually, record, succeed};

const MIB: usize = 1 << 20;

pub(crate) fn add(suite: &mut Suite) {
    crate::tests!(suite, &[];
        later_ones_store_only_the_difference_across_a_crash_and_a_takeover,
        one_is_a_single_instant_although_writes_outrun_the_upload,
        a_repository_that_hides_the_newest_is_refused,
        a_kill_harms_only_its_own_and_prune_is_safe_beside_it,
        damage_in_the_repository_is_found_and_can_be_left_behind,
        a_prune_that_meets_damage_halfway_names_it,
        a_damaged_block_comes_from_the_backup_or_fails_it,
        copies_and_merges_of_repositories_lose_nothing,
        a_ledger_that_has_gone_back_costs_no_snapshot,
        they_outlive_the_record_and_need_no_node,
    );
    crate::tests!(suite, &[Need::Root]; a_full_store_loses_nothing);
}

/// A pair whose first 24 MiB are written.
fn written() -> (Cluster, Repo) {
    let cluster = Cluster::start(Spec::default());
    write(&cluster, "a", 1, 24);
    (cluster, Repo::new())
}

fn write(cluster: &Cluster, node: &str, seed: u64, mebibytes: usize) {
    cluster.client(node).write(0, &noise(seed, mebibytes * MIB), true).unwrap();
}

fn later_ones_store_only_the_difference_across_a_crash_and_a_takeover() {
    let (mut cluster, repo) = written();
    let secret = b"the PIN is 1234!".repeat(256);
    cluster.client("a").write(30 * MIB as u64, &secret, false).unwrap();
    Ran::of(&mut repo.command(&cluster, "b", "create")).fails(4, "node \"a\" is the primary");
    assert!(!repo.folder().exists());
    let note = "\"DROP\" TABLE ü";
    let first = Ran::of(repo.command(&cluster, "a", "create").args(["--note", note])).ok();
    let mut taken = vec![(first.trim_end().to_owned(), contents(&mut cluster.client("a")))];
    assert!((24 * MIB..25 * MIB).contains(&(repo.bytes() as usize)), "{}", repo.bytes());

    for (round, node) in [(1, "a"), (2, "b")] {
        if node == "a" {
            cluster.kill(&["a"]);
            cluster.serve("a");
        } else {
            cluster.attach("b", &["--takeover"]).ok();
        }
        let (mut client, before) = (cluster.client(node), repo.bytes());
        for nth in 0..50 {
            client.write((round + 97 * nth) * BLOCK as u64, &noise(nth, BLOCK), false).unwrap();
        }
        client.trim(round * 5 * MIB as u64, MIB as u32).unwrap();
        taken.push((repo.create(&cluster, node), contents(&mut client)));
        assert!(repo.bytes() - before < 65 * BLOCK as u64, "{}", repo.bytes() - before);
        cluster.protected(node);
    }
    for bytes in files(&repo.folder()).iter().map(|file| fs::read(file).unwrap()) {
        for plain in [&secret[..16], note.as_bytes(), &[0; 16]] {
            assert!(memchr::memmem::find(&bytes, plain).is_none(), "the store sees {plain:?}");
        }
    }
    assert_eq!(repo.list(&cluster)[0]["note"], note);
    assert_eq!(cluster.status("a")["snapshot"], taken[2].0);
    repo.run(&cluster, "prune --keep 1 --dry-run").ok();
    assert_eq!(repo.ids(&cluster), Vec::from_iter(taken.iter().map(|it| it.0.clone())));
    assert!(repo.export(&cluster, &taken[0].0[..8].to_uppercase()) == taken[0].1);
    repo.run(&cluster, "prune --keep 2").ok();
    assert_eq!(repo.ids(&cluster).len(), 2);
    taken[1..].iter().for_each(|(id, image)| assert!(repo.export(&cluster, id) == *image));
}

/// The writer sweeps the volume, so one instant has a pass up to some block, and the pass before from there.
fn one_is_a_single_instant_although_writes_outrun_the_upload() {
    let cluster =
        Cluster::start(Spec { mebibytes: 16, settings: "buffer = '4M'", ..Spec::default() });
    let (repo, is_over, mut client) = (Repo::new(), AtomicBool::new(false), cluster.client("a"));
    let mut sweep = |pass: u64| {
        let data = pass.to_le_bytes().repeat(MIB / 32);
        (0..64).for_each(|nth| client.write(nth * data.len() as u64, &data, false).unwrap());
    };
    sweep(1);
    let taken = std::thread::scope(|scope| {
        scope.spawn(|| (2..).take_while(|_| !is_over.load(Ordering::Relaxed)).for_each(sweep));
        let taken = [repo.run(&cluster, "create --rate 2M"), repo.run(&cluster, "create")];
        is_over.store(true, Ordering::Relaxed);
        taken
    });
    taken[0].fails(0, "they were slowed");
    for id in taken.map(Ran::ok) {
        let image = repo.export(&cluster, id.trim_end());
        let passes = image.chunks(BLOCK).map(|it| u64::from_le_bytes(*it.first_chunk().unwrap()));
        let mut passes = Vec::from_iter(passes);
        passes.dedup();
        assert!(matches!(passes[..], [_]) || matches!(passes[..], [new, old] if new == old + 1));
    }
    assert_eq!(cluster.protected("a")["ballot"], 1, "the backup has dropped out");
}

fn a_repository_that_hides_the_newest_is_refused() {
    let (cluster, repo) = written();
    let (key, old) = (cluster.key_file(), repo.create(&cluster, "a"));
    write(&cluster, "a", 2, 1);
    let new = repo.create(&cluster, "a");
    let latest =
        format!("export latest --to latest --source-config {}", cluster.config().display());
    repo.run_elsewhere(&key, "export latest --to latest").fails(2, "--source-config");
    assert!(repo.run_elsewhere(&key, &latest).ok().contains(&new));
    assert_eq!(repo.path("latest").metadata().unwrap().permissions().mode() & 0o777, 0o600);
    repo.run_elsewhere(&key, &latest).fails(2, "exists");
    fs::remove_file(repo.path("latest")).unwrap();
    // A key command is for the source only if that has no key file.
    let keyless = cluster.path("keyless.toml");
    let text = fs::read_to_string(cluster.config()).unwrap();
    fs::write(&keyless, text.replace("key_file =", "# key_file =")).unwrap();
    for (source, print) in
        [(keyless, format!("cat {}", key.display())), (cluster.config(), "false".into())]
    {
        let mut list = repo.command(&cluster, "a", "list");
        list.arg("--source-config").arg(source).args(["--key-command", &print]);
        assert!(Ran::of(&mut list).ok().contains(&new[..8]));
    }

    let manifests = files(&repo.folder().join("snapshots"));
    let named = |id: &str| manifests.iter().find(|it| it.to_str().unwrap().ends_with(id)).unwrap();
    fs::copy(named(&old), named(&new)).unwrap();
    repo.run_elsewhere(&key, &latest).fails(1, "is not what was written");
    fs::remove_file(named(&new)).unwrap();
    let before = repo.bytes();
    for words in ["list", "verify", "verify latest", "prune --keep 1"] {
        repo.run(&cluster, words).fails(3, &format!("lacks snapshot {new}"));
    }
    repo.run_elsewhere(&key, &latest).fails(3, "lacks snapshot");
    repo.run(&cluster, "create").fails(1, "use --full");
    assert!(repo.bytes() == before && !repo.path("latest").exists());
    let unproved = repo.run_elsewhere(&key, "list");
    unproved.fails(0, "may be hiding newer");
    assert!(unproved.stdout.contains(&old));

    let anew = repo.run(&cluster, "create --full").ok().trim_end().to_owned();
    assert_eq!(repo.ids(&cluster), [old.clone(), anew]);
    fs::write(repo.path("other.key"), "ab".repeat(32)).unwrap();
    for words in ["list".to_owned(), format!("export {old} --to image")] {
        repo.run_elsewhere(&repo.path("other.key"), &words).fails(2, "does not open with this key");
    }
}

fn a_kill_harms_only_its_own_and_prune_is_safe_beside_it() {
    let (mut cluster, repo) = written();
    let (first, image) = (repo.create(&cluster, "a"), contents(&mut cluster.client("a")));
    let alone = repo.bytes();
    let half_way = |cluster: &Cluster| {
        let before = files(&repo.folder());
        let create = Background::start(&mut repo.command(cluster, "a", "create --rate 4M"));
        let is_new = |file: &std::path::PathBuf| !before.contains(file);
        eventually("a pack is stored", || files(&repo.folder()).into_iter().find(is_new));
        create
    };
    write(&cluster, "a", 2, 20);
    drop(half_way(&cluster));
    eventually("the run is over", || record::json(&cluster)["snapshots"]["running"].as_null());
    repo.run(&cluster, "prune").ok();
    assert_eq!(repo.bytes(), alone);

    let create = half_way(&cluster);
    cluster.kill(&["a"]);
    create.finish().fails(1, "the node has ended");
    assert_eq!(repo.ids(&cluster), std::slice::from_ref(&first));
    assert!(repo.export(&cluster, &first) == image);
    cluster.serve("a");
    cluster.protected("a");

    let mut create = half_way(&cluster);
    while create.0.try_wait().unwrap().is_none() {
        let rival = Background::start(&mut repo.command(&cluster, "a", "prune"));
        repo.run(&cluster, "prune --keep 1").ok();
        rival.finish().ok();
    }
    let last = create.finish().ok();
    repo.run(&cluster, "prune --keep-weekly 0").fails(2, "only the newest");
    Ran::of(
        repo.command(&cluster, "a", "prune").envs([("RBC_KEEP", "1\r"), ("RBC_KEEP_DAILY", "")]),
    )
    .ok();
    assert!(repo.bytes() < alone * 11 / 10, "{} bytes, and {alone} are needed", repo.bytes());
    assert!(repo.export(&cluster, last.trim_end()) == contents(&mut cluster.client("a")));
}

fn damage_in_the_repository_is_found_and_can_be_left_behind() {
    let (cluster, repo) = written();
    let damaged = repo.create(&cluster, "a");
    repo.run(&cluster, "verify").ok();
    let packs = files(&repo.folder().join("packs"));
    let largest = packs.iter().max_by_key(|file| file.metadata().unwrap().len()).unwrap();
    fs::File::options().write(true).open(largest).unwrap().write_all_at(b"oops", 9999).unwrap();
    repo.run(&cluster, "verify").fails(1, "create --full");
    let export = repo.run_elsewhere(&cluster.key_file(), &format!("export {damaged} --to image"));
    export.fails(1, "is not what was written");
    assert_eq!(fs::read_dir(repo.path("")).unwrap().count(), 1, "the export has left a file");

    repo.run(&cluster, &format!("prune --remove {damaged}")).fails(1, "the newest");
    repo.run(&cluster, "create --full").ok();
    repo.run(&cluster, "verify latest").ok();
    repo.run(&cluster, &format!("prune --remove {damaged}")).ok();
    repo.run(&cluster, "verify").ok();
    assert!(!largest.exists());

    // As a bucket's rule for expiry would.
    let (older, before) = (repo.ids(&cluster).remove(0), files(&repo.folder()));
    for file in before.iter().filter(|file| file.metadata().unwrap().len() > MIB as u64) {
        fs::remove_file(file).unwrap();
    }
    repo.run(&cluster, "create").fails(1, "is missing; put back what it had, or use --full");
    repo.run(&cluster, "create --full").ok();
    before.iter().filter(|file| file.exists()).for_each(|file| fs::write(file, "").unwrap());
    repo.run(&cluster, "list").fails(1, "is not what was written");
    repo.run(&cluster, "prune").fails(1, "--remove");
    repo.run(&cluster, &format!("prune --remove {older}")).ok();
    repo.run(&cluster, "verify").ok();
}

/// It has removed the snapshot by the time that it reads a pack to thin it.
fn a_prune_that_meets_damage_halfway_names_it() {
    let (cluster, repo) = written();
    let (older, packs) = (repo.create(&cluster, "a"), files(&repo.folder().join("packs")));
    for nth in (0..24).step_by(2) {
        cluster.client("a").write(nth * MIB as u64, &noise(nth, MIB), true).unwrap();
    }
    repo.create(&cluster, "a");
    let largest = packs.iter().max_by_key(|file| file.metadata().unwrap().len()).unwrap();
    let pack = fs::File::options().write(true).open(largest).unwrap();
    (1..4).for_each(|nth| pack.write_all_at(b"oops", (nth * MIB + 9999) as u64).unwrap());
    repo.run(&cluster, &format!("prune --remove {older}")).fails(1, "is not what was written");
    assert!(!repo.ids(&cluster).contains(&older));
}

fn a_damaged_block_comes_from_the_backup_or_fails_it() {
    let (cluster, repo) = written();
    let image = contents(&mut cluster.client("a"));
    ["a", "b"].iter().for_each(|node| drop(cluster.rbc(node, &["scrub"]).ok()));
    scribble(&cluster, "a", home(700), 3 * BLOCK);
    let first = repo.create(&cluster, "a");
    assert!(repo.export(&cluster, &first) == image);

    let before = repo.bytes();
    ["a", "b"].iter().for_each(|node| scribble(&cluster, node, home(5000), BLOCK));
    repo.run(&cluster, "create --full").fails(1, "block 5000 cannot be read");
    assert_eq!((repo.ids(&cluster), repo.bytes()), (vec![first], before));
}

/// Adds all that is in `folder` to `repo`.
fn copy(folder: &Path, repo: &Repo) {
    succeed(Command::new("cp").arg("-a").arg(folder.join(".")).arg(repo.folder()));
}

fn copies_and_merges_of_repositories_lose_nothing() {
    let ((cluster, old), new, half) = (written(), Repo::new(), Repo::new());
    let mut ids = vec![old.create(&cluster, "a"), old.create(&cluster, "a")];
    fs::create_dir(half.folder()).unwrap();
    succeed(Command::new("cp").arg("-a").arg(old.folder().join("packs")).arg(half.folder()));
    let before = half.bytes();
    ["list", "prune"].iter().for_each(|words| half.run(&cluster, words).fails(3, "lacks snapshot"));
    assert_eq!(half.bytes(), before);
    copy(&old.folder(), &half);
    half.run(&cluster, "create --full").ok();
    assert_eq!(old.ids(&cluster), ids);

    write(&cluster, "a", 2, 1);
    ids.push(new.create(&cluster, "a"));
    copy(&old.folder(), &new);
    ids.push(new.run(&cluster, "create --keep 100").ok().trim_end().to_owned());
    assert_eq!(new.ids(&cluster), ids);
    new.run(&cluster, "verify").ok();
}

fn a_ledger_that_has_gone_back_costs_no_snapshot() {
    let (mut cluster, repo) =
        (Cluster::start(Spec { nodes: &["a"], ..Spec::default() }), Repo::new());
    write(&cluster, "a", 1, 12);
    let mut ids = vec![repo.create(&cluster, "a")];
    let [ledger, saved] = ["ledger", "saved"].map(|name| cluster.path(name));
    succeed(Command::new("cp").arg("-a").args([&ledger, &saved]));
    write(&cluster, "a", 2, 12);
    ids.extend([repo.create(&cluster, "a"), repo.create(&cluster, "a")]);
    cluster.stop("a");
    fs::remove_dir_all(&ledger).and_then(|()| fs::rename(&saved, &ledger)).unwrap();
    cluster.serve("a");
    cluster.protected("a");
    let running = || record::json(&cluster)["snapshots"]["running"].as_u64();
    let killed = Background::start(&mut repo.command(&cluster, "a", "create --rate 100K"));
    eventually("the run has begun", running);
    drop(killed);
    assert!(repo.run(&cluster, "verify latest").ok().contains(&ids[2]));
    ids.push(repo.run(&cluster, "create --keep 100").ok().trim_end().to_owned());
    assert_eq!(repo.ids(&cluster), ids);
    repo.run(&cluster, "verify").ok();
}

fn they_outlive_the_record_and_need_no_node() {
    let (mut cluster, repo) = written();
    let mut ids = vec![repo.create(&cluster, "a"), repo.create(&cluster, "a")];
    ["a", "b"].iter().for_each(|node| cluster.stop(node));
    repo.run(&cluster, "prune --keep-daily 9 --keep 2").ok();
    repo.run(&cluster, "verify").ok();
    assert_eq!(repo.ids(&cluster), ids);

    record::remove(&cluster);
    repo.run(&cluster, "list").fails(1, "--source-key");
    ["b", "a"].iter().for_each(|node| drop(cluster.serve_closed(node)));
    cluster.accept("a", "--size 32M");
    cluster.protected("a");
    repo.run(&cluster, "verify latest").fails(3, "cannot prove");
    // Numbers rise across the founding, even in a repository that shows none of the old ones.
    let other = Repo::new();
    ids.push(other.create(&cluster, "a"));
    copy(&other.folder(), &repo);
    assert!(repo.run(&cluster, "verify latest").ok().contains(&ids[2]));
    ids.push(repo.create(&cluster, "a"));
    assert_eq!(repo.ids(&cluster), ids);
    repo.run(&cluster, "verify").ok();
    repo.run(&cluster, "create --keep 1").fails(0, "Removed 4 snapshot(s)");
}

fn a_full_store_loses_nothing() {
    let (cluster, repo) = written();
    fs::create_dir(repo.folder()).unwrap();
    let mount = ["-t", "tmpfs", "-o", "size=36M", "tmpfs"];
    succeed(Command::new("mount").args(mount).arg(repo.folder()));
    let _mount = Mount(repo.folder());
    let (first, image) = (repo.create(&cluster, "a"), contents(&mut cluster.client("a")));
    write(&cluster, "a", 2, 24);
    repo.run(&cluster, "create").fails(1, "No space left");
    assert!(repo.export(&cluster, &first) == image);
    repo.run(&cluster, "prune").ok();
    assert!(repo.bytes() < 25 * MIB as u64);
    cluster.protected("a");
}
