//! Restores and imports, and a new key by way of them.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::process::Command;

use crate::harness::repo::{Background, Repo, contents, files, noise};
use crate::harness::{
    Cluster, Fault, FaultyDisk, Mount, Need, Ran, Spec, Suite, eventually, record, sh,
};

const MIB: usize = 1 << 20;

pub(crate) fn add(suite: &mut Suite) {
    crate::tests!(suite, &[];
        a_restore_fills_only_a_new_volume_that_suits_it,
        more_brings_a_closed_volume_forward_by_the_difference,
        a_record_from_during_a_fill_does_not_bring_it_back,
        an_import_skips_zeros_and_refuses_what_is_no_raw_image,
    );
    crate::tests!(suite, &[Need::Loop];
        an_import_resumes_after_a_crash_unless_the_image_has_changed,
        a_restore_resumes_after_a_crash_even_towards_a_later_snapshot,
        a_volume_with_a_new_key_takes_over_the_link,
    );
}

fn single(mebibytes: u64) -> Cluster {
    Cluster::start(Spec { nodes: &["a"], mebibytes, ..Spec::default() })
}

/// The bytes that node a has been given to write.
fn allocated(cluster: &Cluster) -> usize {
    cluster.disk("a").metadata().unwrap().blocks() as usize * 512
}

fn a_restore_fills_only_a_new_volume_that_suits_it() {
    let (source, repo) = (single(32), Repo::new());
    source.client("a").write(4096, &noise(1, 9 * MIB), false).unwrap();
    let (id, image) = (repo.create(&source, "a"), contents(&mut source.client("a")));
    let restore = |target: &Cluster| Ran::of(&mut repo.restore(&source, target, &id));
    restore(&source).fails(2, "never restored into its own volume");
    restore(&single(16)).fails(2, "rbc grow");
    let small = Spec { nodes: &["a"], init: &["--sector-size=512"], ..Spec::default() };
    restore(&Cluster::start(small)).fails(2, "--sector-size 4096");

    let mut target = Cluster::start(Spec { mebibytes: 40, ..Spec::default() });
    let mut client = target.client("a");
    restore(&target).fails(1, "is open in an NBD client");
    // Not even flushed.
    client.write(39 * MIB as u64, &[1; 4096], false).unwrap();
    restore(&target).fails(1, "holds data");
    assert_eq!(client.read(39 * MIB as u64, 4096).unwrap(), [1; 4096]);
    client.trim(39 * MIB as u64, 4096).unwrap();
    drop(client);
    restore(&target).ok();
    assert!(target.status("a")["device"].is_string() && record::features(&target).is_empty());
    restore(&target).fails(1, "holds data");
    target.kill(&["a"]);
    target.attach("b", &["--takeover"]).ok();
    assert!(contents(&mut target.client("b")) == [image, vec![0; 8 * MIB]].concat());
}

fn more_brings_a_closed_volume_forward_by_the_difference() {
    let (source, repo, mut target) = (single(32), Repo::new(), single(32));
    let mut client = source.client("a");
    client.write(0, &noise(1, 24 * MIB), false).unwrap();
    let first = repo.create(&source, "a");
    let first_packs = files(&repo.folder().join("packs"));
    Ran::of(&mut repo.restore(&source, &target, "latest --more")).ok();
    target.detach("a");
    target.attach("a", &[]).fails(1, "closed until it has been filled");
    assert!(target.status("a")["device"].is_null() && !target.socket("a").exists());
    repo.run(&target, "create").fails(1, "being filled");
    fs::write(repo.path("image"), [1]).unwrap();
    Ran::of(target.command("a").arg("import").arg(repo.path("image"))).fails(1, "holds a snapshot");

    client.write(8192, &noise(2, MIB), false).unwrap();
    client.write(3 * MIB as u64, &[0; 8192], false).unwrap();
    client.trim(4 * MIB as u64, MIB as u32).unwrap();
    repo.create(&source, "a");
    // The blocks that the volume has are not read again.
    let large = first_packs.iter().filter(|pack| pack.metadata().unwrap().len() > 100 * 4096);
    let hidden = Vec::from_iter(large.map(|pack| (pack, pack.with_extension("away"))));
    hidden.iter().for_each(|(pack, away)| fs::rename(pack, away).unwrap());
    Ran::of(&mut repo.restore(&source, &target, "latest")).ok();
    hidden.iter().for_each(|(pack, away)| fs::rename(away, pack).unwrap());
    assert!(hidden.len() >= 3 && contents(&mut target.client("a")) == contents(&mut client));

    let late = single(32);
    Ran::of(&mut repo.restore(&source, &late, &format!("{first} --more"))).ok();
    repo.run(&source, "prune --keep 1").ok();
    Ran::of(&mut repo.restore(&source, &late, "latest")).fails(0, "writes everything");
    assert!(contents(&mut late.client("a")) == contents(&mut client));
}

fn a_record_from_during_a_fill_does_not_bring_it_back() {
    let (source, repo, mut target) = (single(32), Repo::new(), single(32));
    source.client("a").write(0, &noise(1, MIB), false).unwrap();
    repo.create(&source, "a");
    Ran::of(&mut repo.restore(&source, &target, "latest --more")).ok();
    let [ledger, saved] = ["ledger", "saved"].map(|name| target.path(name));
    sh(&format!("cp -a {} {}", ledger.display(), saved.display()));
    Ran::of(&mut repo.restore(&source, &target, "latest")).ok();
    target.client("a").write(0, &[7; 4096], true).unwrap();
    target.stop("a");
    fs::remove_dir_all(&ledger).and_then(|()| fs::rename(&saved, &ledger)).unwrap();
    target.serve_closed("a");
    assert!(target.accept("a", "")["warnings"].to_string().contains("a restore or an import"));
    assert_eq!(target.client("a").read(0, 4096).unwrap(), [7; 4096]);
    Ran::of(&mut repo.restore(&source, &target, "latest")).fails(1, "holds data");
}

fn an_import_skips_zeros_and_refuses_what_is_no_raw_image() {
    let cluster = single(128);
    let (path, before) = (cluster.path("-an image"), allocated(&cluster));
    let import = || Ran::of(cluster.command("a").args(["import", "--", "-an image"]));
    import().fails(2, "No such file");
    for (bytes, message) in
        [(&b""[..], "empty"), (b"QFI\xfb\0\0\0\x03", "not raw"), (b"\x1f\x8b\x08\0", "not raw")]
    {
        fs::write(&path, bytes).unwrap();
        import().fails(2, message);
    }
    File::create(&path).unwrap().set_len(128 * MIB as u64 + 1).unwrap();
    import().fails(2, "rbc grow");
    let mut image = [noise(1, 5000), vec![0; 100 * MIB], noise(2, MIB + 77)].concat();
    fs::write(&path, &image).unwrap();
    import().ok();
    image.resize(128 * MIB, 0);
    assert!(contents(&mut cluster.client("a")) == image);
    assert!(allocated(&cluster) - before < 8 * MIB);
}

/// A pair whose primary's disk is slow.
fn slow_pair(mebibytes: u64) -> (Cluster, FaultyDisk) {
    let settings = "io = 'threads'\nbuffer = '4M'";
    let mut cluster = Cluster::create(Spec { mebibytes, settings, ..Spec::default() });
    let disk = FaultyDisk::over(&cluster.disk("a"));
    ["b", "a"].iter().for_each(|node| cluster.serve(node));
    cluster.protected("a");
    disk.set(Fault::Slow(4e6));
    (cluster, disk)
}

/// Starts `command`, and returns once the record shows that it has got further.
fn part_way(cluster: &Cluster, command: &mut Command) -> Background {
    let done = || record::json(cluster)["filling"]["done"].as_u64().unwrap_or(0);
    let (before, fill) = (done(), Background::start(command));
    eventually("the fill has noted its progress", || {
        (![0, before].contains(&done())).then_some(())
    });
    fill
}

fn an_import_resumes_after_a_crash_unless_the_image_has_changed() {
    let (mut cluster, disk) = slow_pair(64);
    let import = |cluster: &Cluster, node: &str| {
        let mut command = cluster.command(node);
        command.args(["import", "image"]);
        command
    };
    fs::write(cluster.path("image"), noise(1, 64 * MIB)).unwrap();
    drop(part_way(&cluster, &mut import(&cluster, "a")));
    assert_eq!(cluster.reason("a", "closed until it has been filled")["filling"], true);

    let image = [vec![0; 12 * MIB], noise(2, 52 * MIB)].concat();
    fs::write(cluster.path("image"), &image).unwrap();
    let running = part_way(&cluster, &mut import(&cluster, "a"));
    cluster.kill(&["a"]);
    running.finish().fails(1, "The volume stays closed");
    disk.set(Fault::None);
    cluster.attach("b", &["--takeover"]).fails(1, "closed until it has been filled");
    Ran::of(&mut import(&cluster, "b")).fails(0, "Going on from byte");
    assert!(contents(&mut cluster.client("b")) == image);
}

fn a_restore_resumes_after_a_crash_even_towards_a_later_snapshot() {
    let ((mut target, disk), source, repo) = (slow_pair(512), single(512), Repo::new());
    let mut client = source.client("a");
    let places = (0..8).map(|group| group * 64 * MIB as u64);
    places.clone().for_each(|at| client.write(at, &noise(at, 6 * MIB), false).unwrap());
    repo.create(&source, "a");
    let running = part_way(&target, &mut repo.restore(&source, &target, "latest"));
    target.kill(&["a", "b"]);
    running.finish().fails(1, "The volume stays closed");
    disk.set(Fault::None);
    ["b", "a"].iter().for_each(|node| target.serve(node));
    target.consent("a");
    target.wait("a", "it can be filled", |status| status["awaits_fill"] == true);

    places.clone().for_each(|at| client.trim(at + 4096, MIB as u32).unwrap());
    repo.create(&source, "a");
    Ran::of(&mut repo.restore(&source, &target, "latest")).fails(0, "Going on from byte");
    let mut restored = target.client("a");
    for at in places {
        assert!(restored.read(at, 7 << 20).unwrap() == client.read(at, 7 << 20).unwrap());
    }
}

fn a_volume_with_a_new_key_takes_over_the_link() {
    let spec = || Spec { nodes: &["a"], via: Some("loop"), ..Spec::default() };
    let (mut old, repo) = (Cluster::start(spec()), Repo::new());
    let link = format!("/dev/rbc/{}", old.volume);
    sh(&format!("mkfs.ext4 -q {link}"));
    let mount = Mount::new(&link, repo.path("mnt"));
    fs::write(mount.0.join("early"), noise(1, MIB)).unwrap();
    let new = Cluster::start(Spec { settings: &format!("link = '{}'", old.volume), ..spec() });
    assert_eq!(fs::read_link(&link).unwrap().to_str().unwrap(), old.device("a"));
    repo.create(&old, "a");
    Ran::of(&mut repo.restore(&old, &new, "latest --more")).ok();

    fs::write(mount.0.join("late"), noise(2, MIB)).unwrap();
    drop(mount);
    repo.create(&old, "a");
    old.detach("a");
    Ran::of(&mut repo.restore(&old, &new, "latest")).ok();
    assert_eq!(fs::read_link(&link).unwrap().to_str().unwrap(), new.device("a"));
    let mount = Mount::new(&link, repo.path("mnt"));
    assert!(fs::read(mount.0.join("early")).unwrap() == noise(1, MIB));
    assert!(fs::read(mount.0.join("late")).unwrap() == noise(2, MIB));

    // The repository takes the new volume's snapshots too, which the old key does not open.
    let id = repo.create(&new, "a");
    assert_eq!((repo.ids(&old).len(), repo.ids(&new)), (2, vec![id.clone()]));
    repo.run_elsewhere(&old.key_file(), &format!("verify {id}")).fails(2, "does not open");
}
