//! PostgreSQL and SQLite on a kernel device, while nodes are killed and their disks rolled back.
//!
//! A client prints each number after the database has acknowledged its commit.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, kill_process_group};

use crate::harness::repo::Repo;
use crate::harness::{
    Cluster, Mount, Need, Ran, Signal, Spec, Suite, eventually, scale, sh, succeed,
};

/// The numbers that one cycle's client may use.
const PER_CYCLE: u64 = 50_000;

pub(crate) fn add(suite: &mut Suite) {
    crate::tests!(suite, &[Need::Loop, Need::Program("sqlite3")]; sqlite_keeps_every_acknowledged_commit);
    crate::tests!(suite, &[Need::Loop, Need::Program("pg_amcheck")];
        postgresql_keeps_every_acknowledged_commit,
        a_snapshot_under_pgbench_outlives_every_disk_and_the_ledger,
    );
}

/// A process group that ends, by that signal, when this is dropped.
struct Running(Child, Signal);

impl Running {
    fn start(command: &mut Command) -> Self {
        Self(command.process_group(0).stderr(Stdio::null()).spawn().unwrap(), Signal::KILL)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        kill_process_group(Pid::from_child(&self.0), self.1).ok();
        self.0.wait().unwrap();
    }
}

trait Database {
    /// Starts its server and its load, if it has them.
    fn start(&self, cycle: u64) -> Vec<Running>;

    /// A shell that runs SQL from standard input, and stops at an error.
    fn shell(&self) -> Command;

    /// The shell's commands to commit a number, and then print it.
    fn commit(&self, number: u64) -> String;

    /// Runs its own checks.
    fn check(&self);

    fn query(&self, sql: &str) -> String {
        let mut shell = self.shell().stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        shell.stdin.take().unwrap().write_all(sql.as_bytes()).unwrap();
        let output = shell.wait_with_output().unwrap();
        assert!(output.status.success(), "{sql}");
        String::from_utf8(output.stdout).unwrap().trim().to_owned()
    }
}

fn mounted_volume() -> (Cluster, Mount) {
    let cluster = Cluster::start(Spec { mebibytes: 1024, via: Some("loop"), ..Spec::default() });
    sh(&format!("mkfs.ext4 -q {}", cluster.device("a")));
    let mount = Mount::new(cluster.device("a"), cluster.path("mnt"));
    (cluster, mount)
}

/// Each cycle kills the primary and rolls its disk back. Every third does so to the backup first.
fn attack(cluster: &mut Cluster, mut mount: Mount, database: &dyn Database, cycles: u64) -> Mount {
    let (script, printed) = (cluster.path("script.sql"), cluster.path("printed"));
    let (mut acknowledged, mut rng) = (Vec::<(u64, u64)>::new(), fastrand::Rng::with_seed(1));
    for cycle in 0..=cycles {
        let running = database.start(cycle);
        if cycle == 0 {
            database.query("CREATE TABLE commits (number bigint PRIMARY KEY, padding text);");
        }
        for &(first, last) in &acknowledged {
            let sql =
                format!("SELECT count(*) FROM commits WHERE number BETWEEN {first} AND {last};");
            assert_eq!(database.query(&sql), (last - first + 1).to_string(), "after cycle {cycle}");
        }
        if cycle == cycles {
            database.check();
            break;
        }
        if cycle % 10 < 2 {
            ["a", "b"].iter().for_each(|node| drop(cluster.snapshot(node, "old")));
        }

        let first = cycle * PER_CYCLE;
        let commits = (first..first + PER_CYCLE).map(|number| database.commit(number));
        fs::write(&script, commits.collect::<String>()).unwrap();
        let client = Running::start(
            database
                .shell()
                .stdin(File::open(&script).unwrap())
                .stdout(File::create(&printed).unwrap()),
        );
        let count = || fs::read_to_string(&printed).unwrap().matches('\n').count() as u64;
        let mut advances = || {
            let goal = count() + rng.u64(20..200);
            eventually("commits are acknowledged", || (count() >= goal).then_some(()));
        };
        advances();
        if cycle % 3 == 1 {
            cluster.kill(&["b"]);
            cluster.restore("b", "old");
            cluster.serve("b");
            cluster.protected("a");
            advances();
        }
        cluster.kill(&["a"]);
        drop((client, running));
        acknowledged.push((first, first + count() - 1));

        drop(mount);
        cluster.restore("a", "old");
        cluster.serve("a");
        assert_eq!(cluster.protected("a")["rollbacks_accepted"], 0);
        mount = Mount::new(cluster.device("a"), cluster.path("mnt"));
    }
    let commits: u64 = acknowledged.iter().map(|(first, last)| last - first + 1).sum();
    println!("{commits} acknowledged commits survived {cycles} cycles");
    mount
}

struct Sqlite(PathBuf);

impl Database for Sqlite {
    /// It takes turns with its two kinds of journal.
    fn start(&self, cycle: u64) -> Vec<Running> {
        self.query(&format!("PRAGMA journal_mode = {};", ["WAL", "DELETE"][cycle as usize % 2]));
        Vec::new()
    }

    fn shell(&self) -> Command {
        let mut shell = Command::new("sqlite3");
        // Below EXTRA, a power cut can bring a deleted journal back, and with it undo a commit.
        shell.args(["-bail", "-cmd", "PRAGMA synchronous = EXTRA"]).arg(&self.0);
        shell
    }

    fn commit(&self, number: u64) -> String {
        format!("INSERT INTO commits VALUES ({number}, hex(randomblob(200)));\n.print {number}\n")
    }

    fn check(&self) {
        assert_eq!(self.query("PRAGMA integrity_check;"), "ok");
    }
}

fn sqlite_keeps_every_acknowledged_commit() {
    let (mut cluster, mount) = mounted_volume();
    let database = Sqlite(mount.0.join("database"));
    drop(attack(&mut cluster, mount, &database, scale(3, 150)));
    sh(&format!("e2fsck -fn {}", cluster.device("a")));
}

struct Postgres {
    data: PathBuf,
    sockets: PathBuf,
}

impl Postgres {
    /// It refuses to run as root.
    const USER: u32 = 65534;

    fn create(data: PathBuf, sockets: &Path) -> Self {
        fs::set_permissions(sockets, fs::Permissions::from_mode(0o777)).unwrap();
        fs::create_dir(&data).unwrap();
        std::os::unix::fs::chown(&data, Some(Self::USER), None).unwrap();
        let postgres = Self { data, sockets: sockets.to_owned() };
        succeed(&mut postgres.command("initdb --data-checksums --auth=trust --username=postgres"));
        postgres
    }

    fn command(&self, line: &str) -> Command {
        let mut words = line.split_whitespace();
        let mut command = Command::new(words.next().unwrap());
        command.args(words).uid(Self::USER).gid(Self::USER).current_dir(&self.sockets);
        command.env("PGDATA", &self.data).env("PGHOST", &self.sockets).env("PGUSER", "postgres");
        command.env("LC_ALL", "C");
        command
    }
}

impl Database for Postgres {
    fn start(&self, cycle: u64) -> Vec<Running> {
        let settings =
            "--listen_addresses= --max_wal_size=64MB --min_wal_size=32MB --shared_buffers=4MB";
        let mut server =
            Running::start(self.command(&format!("postgres {settings} -k")).arg(&self.sockets));
        // On this, it ends its children and itself without writing anything. A program with no
        // handler would ignore it, as whatever a script has started in the background does.
        server.1 = Signal::QUIT;
        eventually("PostgreSQL is up", || {
            self.command("pg_isready -q").status().unwrap().success().then_some(())
        });
        if cycle == 0 {
            succeed(&mut self.command("pgbench --initialize"));
        }
        let mut load = self.command("pgbench --no-vacuum --client=4 --time=600");
        vec![Running::start(load.stdout(Stdio::null())), server]
    }

    fn shell(&self) -> Command {
        self.command("psql --no-psqlrc --quiet --tuples-only --no-align --set=ON_ERROR_STOP=1")
    }

    fn commit(&self, number: u64) -> String {
        format!("INSERT INTO commits VALUES ({number}, md5(random()::text));\n\\echo {number}\n")
    }

    fn check(&self) {
        succeed(&mut self.command("pg_amcheck --install-missing --heapallindexed --parent-check"));
        // Every transaction of pgbench adds the same amount to each of its four tables.
        let sums = [
            ("abalance", "accounts"),
            ("tbalance", "tellers"),
            ("bbalance", "branches"),
            ("delta", "history"),
        ]
        .map(|(column, table)| format!("SELECT sum({column}) FROM pgbench_{table}"));
        assert_eq!(self.query(&format!("{};", sums.join(" UNION "))).lines().count(), 1);
        succeed(&mut self.command("pg_ctl stop --mode=fast"));
        succeed(&mut self.command("pg_checksums --check"));
    }
}

fn postgresql_keeps_every_acknowledged_commit() {
    let (mut cluster, mount) = mounted_volume();
    let database = Postgres::create(mount.0.join("data"), &cluster.path(""));
    drop(attack(&mut cluster, mount, &database, scale(2, 50)));
    sh(&format!("e2fsck -fn {}", cluster.device("a")));
}

fn a_snapshot_under_pgbench_outlives_every_disk_and_the_ledger() {
    let (repo, history) = (Repo::new(), "SELECT count(*) FROM pgbench_history;");
    let (id, committed) = {
        let (cluster, mount) = mounted_volume();
        let database = Postgres::create(mount.0.join("data"), &cluster.path(""));
        let _running = database.start(0);
        repo.create(&cluster, "a");
        let count = || database.query(history).parse::<u64>().unwrap();
        let goal = count() + 200;
        let committed = eventually("pgbench commits", || Some(count()).filter(|it| *it > goal));
        let id = repo.create(&cluster, "a");
        let after = count();
        eventually("pgbench goes on", || (count() > after).then_some(()));
        assert_eq!(cluster.status("a")["state"], "protected");
        fs::copy(cluster.key_file(), repo.path("key")).unwrap();
        (id, committed)
    };
    let cluster = Cluster::start(Spec { mebibytes: 1024, via: Some("loop"), ..Spec::default() });
    let mut restore = repo.command(&cluster, "a", &format!("restore {id} --source-key -"));
    Ran::of(restore.stdin(File::open(repo.path("key")).unwrap())).ok();
    let mount = Mount::new(cluster.device("a"), cluster.path("mnt"));
    fs::set_permissions(cluster.path(""), fs::Permissions::from_mode(0o777)).unwrap();
    let database = Postgres { data: mount.0.join("data"), sockets: cluster.path("") };
    let running = database.start(1);
    let first = "SELECT count(*) FROM pgbench_history WHERE mtime < pg_postmaster_start_time();";
    assert!(database.query(first).parse::<u64>().unwrap() >= committed);
    database.check();
    drop((running, mount));
    sh(&format!("e2fsck -fn {}", cluster.device("a")));
}
