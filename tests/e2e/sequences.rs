//! Generated sequences of file operations, each cut off by a crash and a real recovery.
//!
//! The model asks for what fsync promises. A name points at what it did when its folder was last
//! synced, or at something later. A file has its synced bytes, unless they were changed since.
//! On ext4 and xfs, syncing a file also keeps the name that it was created with.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use fastrand::Rng;

use crate::harness::{Cluster, Mount, Need, Spec, Suite, check_file_system, scale, sh};

const FOLDERS: [&str; 2] = ["x", "y"];
const NAMES: [&str; 4] = ["x/a", "x/b", "y/a", "y/b"];

pub(crate) fn add(suite: &mut Suite) {
    for (kind, mkfs, first_seed) in [("ext4", "mkfs.ext4", 0), ("xfs", "mkfs.xfs", 1000)] {
        let name = format!("synced_state_is_intact_on_{kind}");
        suite.add(module_path!(), &name, &[Need::Loop, Need::Program(mkfs)], move || {
            crash_after_each(kind, first_seed..first_seed + scale(6, 300))
        });
    }
}

#[derive(Default)]
struct Inode {
    /// As of its last fsync, with `None` for bytes that were changed since.
    synced: Vec<Option<u8>>,
    current: Vec<u8>,
    is_dirty: bool,
    /// How many names it has ever had.
    names: usize,
}

struct Sequence {
    root: PathBuf,
    inodes: Vec<Inode>,
    /// What each name has pointed at since its folder was synced, oldest first.
    names: BTreeMap<&'static str, Vec<Option<usize>>>,
    log: Vec<String>,
    rng: Rng,
}

impl Sequence {
    /// Starts from two synced files, and ends with an fsync and a few operations after it.
    fn play(root: PathBuf, seed: u64) -> Self {
        FOLDERS.iter().for_each(|folder| fs::create_dir_all(root.join(folder)).unwrap());
        let names = NAMES.map(|name| (name, vec![None])).into();
        let mut sequence =
            Self { root, inodes: Vec::new(), names, log: Vec::new(), rng: Rng::with_seed(seed) };
        for name in ["x/a", "y/b"] {
            sequence.create(name);
            sequence.write(name);
            sequence.sync_file(name);
        }
        FOLDERS.iter().for_each(|folder| sequence.sync_folder(folder));
        rustix::fs::syncfs(File::open(&sequence.root).unwrap()).unwrap();

        (0..sequence.rng.u8(2..7)).for_each(|_| sequence.step(0..8));
        sequence.step(6..7);
        sequence.step(7..8);
        (0..sequence.rng.u8(..3)).for_each(|_| sequence.step(0..6));
        sequence
    }

    fn inode(&self, name: &str) -> Option<usize> {
        *self.names[name].last().unwrap()
    }

    fn bind(&mut self, name: &str, inode: Option<usize>) {
        inode.inspect(|nth| self.inodes[*nth].names += 1);
        self.names.get_mut(name).unwrap().push(inode);
    }

    fn step(&mut self, kinds: std::ops::Range<u8>) {
        let (used, free): (Vec<_>, Vec<_>) =
            NAMES.iter().partition(|name| self.inode(name).is_some());
        let name: &str = self.rng.choice(used).unwrap();
        let (free, any) = (self.rng.choice(free), NAMES[self.rng.usize(..NAMES.len())]);
        match (self.rng.u8(kinds), free) {
            (0, Some(free)) => self.create(free),
            (1, Some(free)) => {
                self.log.push(format!("link {name} {free}"));
                fs::hard_link(self.root.join(name), self.root.join(free)).unwrap();
                self.bind(free, self.inode(name));
            }
            (2, _) if self.inode(name) != self.inode(any) => {
                self.log.push(format!("rename {name} {any}"));
                fs::rename(self.root.join(name), self.root.join(any)).unwrap();
                self.bind(any, self.inode(name));
                self.bind(name, None);
            }
            (3, _) => self.truncate(name),
            (6, _) => self.sync_file(name),
            (7, _) => self.sync_folder(&name[..1]),
            _ => self.write(name),
        }
    }

    fn create(&mut self, name: &str) {
        self.log.push(format!("create {name}"));
        File::create_new(self.root.join(name)).unwrap();
        self.inodes.push(Inode { is_dirty: true, ..Inode::default() });
        self.bind(name, Some(self.inodes.len() - 1));
    }

    fn open(&mut self, name: &str, action: String) -> (File, &mut Inode) {
        self.log.push(action);
        let (file, inode) =
            (File::options().write(true).open(self.root.join(name)), self.inode(name));
        (file.unwrap(), &mut self.inodes[inode.unwrap()])
    }

    fn write(&mut self, name: &str) {
        let start = self.rng.usize(..40_000);
        let mut data = vec![0; self.rng.usize(1..400_000) >> self.rng.u8(..8) | 1];
        self.rng.fill(&mut data);
        let end = start + data.len();
        let (file, inode) = self.open(name, format!("write {name} {start}..{end}"));
        file.write_all_at(&data, start as u64).unwrap();
        inode.current.resize(inode.current.len().max(end), 0);
        inode.current[start..end].copy_from_slice(&data);
        inode.synced.iter_mut().take(end).skip(start).for_each(|byte| *byte = None);
        inode.is_dirty = true;
    }

    fn truncate(&mut self, name: &str) {
        let length = self.rng.usize(..60_000);
        let (file, inode) = self.open(name, format!("truncate {name} {length}"));
        file.set_len(length as u64).unwrap();
        inode.current.resize(length, 0);
        inode.synced.truncate(length);
        inode.is_dirty = true;
    }

    fn sync_file(&mut self, name: &str) {
        let (file, inode) = self.open(name, format!("fsync {name}"));
        file.sync_all().unwrap();
        (inode.synced, inode.is_dirty) = (inode.current.iter().copied().map(Some).collect(), false);
        if inode.names == 1 {
            let inodes = self.names.get_mut(name).unwrap();
            inodes.drain(..inodes.len() - 1);
        }
    }

    fn sync_folder(&mut self, folder: &str) {
        self.log.push(format!("fsync {folder}"));
        File::open(self.root.join(folder)).unwrap().sync_all().unwrap();
        for (_, inodes) in self.names.iter_mut().filter(|(name, _)| name.starts_with(folder)) {
            inodes.drain(..inodes.len() - 1);
        }
    }

    fn check(&self) {
        for (name, inodes) in &self.names {
            let found = fs::read(self.root.join(name))
                .inspect_err(|error| assert_eq!(error.kind(), std::io::ErrorKind::NotFound))
                .ok();
            let explains =
                |inode: &Option<usize>| match (inode.map(|nth| &self.inodes[nth]), &found) {
                    (Some(inode), Some(bytes)) if inode.is_dirty => {
                        let kept =
                            |(old, new): (&Option<u8>, &u8)| old.is_none_or(|old| old == *new);
                        bytes.len() >= inode.synced.len()
                            && inode.synced.iter().zip(bytes).all(kept)
                    }
                    (inode, found) => inode.map(|inode| &inode.current) == found.as_ref(),
                };
            assert!(inodes.iter().any(explains), "{name} in {:?} after {:?}", self.root, self.log);
        }
    }
}

/// Every tenth crash comes with a rollback of the primary's disk.
fn crash_after_each(kind: &str, seeds: std::ops::Range<u64>) {
    let mut cluster = Cluster::start(Spec { mebibytes: 320, via: Some("loop"), ..Spec::default() });
    cluster.snapshot("a", "old");
    sh(&format!("mkfs.{kind} -q {}", cluster.device("a")));
    let mount = |cluster: &Cluster| Mount::new(cluster.device("a"), cluster.path("mnt"));
    for seed in seeds.clone() {
        let before = mount(&cluster);
        fs::remove_dir_all(before.0.join(seed.wrapping_sub(1).to_string())).ok();
        let sequence = Sequence::play(before.0.join(seed.to_string()), seed);
        cluster.kill(&["a"]);
        drop(before);
        if seed % 10 == 1 {
            cluster.restore("a", "old");
        }
        cluster.serve("a");

        let after = mount(&cluster);
        sequence.check();
        drop(after);
        check_file_system(kind, &cluster.device("a"));
    }
    println!("{} sequences passed on {kind}", seeds.count());
}
