//! `rbc snapshot` and `rbc import`.

use std::cell::RefCell;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use indicatif::BinaryBytes;
use rbc_config::{Bucket, CommandError, Config, Library, Target, Watcher, Which, usage};
use rbc_node::{SnapshotOrder, SnapshotProgress};
use rbc_snapshot::{Pruned, Repository, Retention, Snapshot, SnapshotError, Verifier};
use rbc_types::BLOCK_BYTES;

use crate::cli::Common;
use crate::cli::snapshot::{KeepArgs, RepoArgs, SnapshotCommand, SourceArgs};
use crate::output::{Stderr, say_json, show_size, show_time};
use crate::progress::Progress;

const POLL: Duration = Duration::from_millis(200);

/// A progress bar for some work.
struct Bar(&'static str, RefCell<Progress>);

impl Bar {
    fn new(work: &'static str) -> Self {
        Self(work, Progress::start().into())
    }
}

impl Watcher for Bar {
    fn advance(&self, done: f64) {
        self.1.borrow_mut().advance(self.0, done);
    }

    fn tell(&self, news: &str) {
        // The old bar is wiped from the screen.
        self.1.replace(Progress::start());
        writeln!(Stderr, "{news}").ok();
    }
}

pub(crate) async fn run(common: &Common, command: SnapshotCommand) -> anyhow::Result<()> {
    // Otherwise each of the threads that read a folder holds on to several huge pages.
    rustix::thread::disable_transparent_huge_pages(true).ok();
    match command {
        SnapshotCommand::Create { repo, note, rate, full, if_primary, keep, node } => {
            let (note, bytes_per_second) = (note.unwrap_or_default(), rate.filter(|it| *it > 0));
            let order =
                SnapshotOrder { note, bytes_per_second, is_full: full, ..Default::default() };
            let retention = retention(keep)?;
            let target = common.target(node)?;
            match create(&target, repo.clone(), order).await {
                Err(error)
                    if if_primary
                        && matches!(error.downcast_ref(), Some(CommandError::Elsewhere(_))) =>
                {
                    writeln!(
                        Stderr,
                        "No snapshot is taken here, since another node is the primary."
                    )
                    .ok();
                    return Ok(());
                }
                created => created?,
            }
            let Some(retention) = retention else { return Ok(()) };
            let pruned =
                async { own(target.config, repo)?.prune(Some(retention), &[], false).await };
            let pruned = pruned.await.context("the snapshot is taken, but pruning has failed")?;
            writeln!(Stderr, "{}", summary(&pruned)).ok();
        }
        SnapshotCommand::List { source, json, .. } => list(&near(common, source)?, json).await?,
        SnapshotCommand::Verify { id, source, .. } => verify(&near(common, source)?, id).await?,
        SnapshotCommand::Prune { repo, keep, remove, dry_run, .. } => {
            let pruned =
                own(common.config()?, repo)?.prune(retention(keep)?, &remove, dry_run).await?;
            let verb = if dry_run { "Would remove" } else { "Removed" };
            pruned.removed.iter().for_each(|name| say!("{verb} {}.", name.id));
            if !dry_run {
                say!("{}", summary(&pruned));
            }
        }
        SnapshotCommand::Export { id, source, to, .. } => {
            let (found, bar) = (far(common, source)?.find(&id).await?, Bar::new("exporting"));
            rbc_config::export(&found, &to, |done| bar.advance(done)).await?;
            drop(bar);
            say!("{} has {}. It is not encrypted.", to.display(), describe(&found.1));
        }
        SnapshotCommand::Restore { id, source, more, node } => {
            let (target, library) = (common.target(node)?, far(common, source)?);
            let found = library.find(&id).await?;
            rbc_config::restore(&target, &library, &found, more, &Bar::new("restoring")).await?;
            let next = if more { "stays closed until a restore without --more" } else { "is open" };
            say!("The volume has {}, and {next}.", describe(&found.1));
        }
    }
    Ok(())
}

pub(crate) async fn import(target: &Target, image: &Path, force: bool) -> anyhow::Result<()> {
    rbc_config::import(target, image, force, &Bar::new("importing")).await?;
    say!("The volume has the image, and is open.");
    Ok(())
}

fn open(RepoArgs { repo, instance_credentials }: RepoArgs) -> anyhow::Result<Arc<Bucket>> {
    Bucket::open(repo, instance_credentials)
}

/// That of this machine's volume.
fn own(config: Config, repo: RepoArgs) -> anyhow::Result<Library> {
    Library::open(open(repo)?, None, Some(config))
}

/// That of the volume which the options name.
fn far(common: &Common, source: SourceArgs) -> anyhow::Result<Library> {
    let SourceArgs { repo, source_key, source_config } = source;
    let find = |path: PathBuf| Config::find_source(&path, common.key_command.clone());
    let config = source_config.map(find).transpose()?;
    Library::open(open(repo)?, source_key.as_deref(), config)
}

fn near(common: &Common, source: SourceArgs) -> anyhow::Result<Library> {
    let names_one = source.source_key.is_some() || source.source_config.is_some();
    if names_one { far(common, source) } else { own(common.config()?, source.repo) }
}

fn retention(keep: KeepArgs) -> anyhow::Result<Option<Retention>> {
    let counts = [keep.keep, keep.keep_daily, keep.keep_weekly, keep.keep_monthly];
    let [last, daily, weekly, monthly] = counts.map(|count| count.flatten().unwrap_or(0));
    let retention = Retention { last, daily, weekly, monthly };
    match counts.iter().flatten().any(Option::is_some) {
        true if retention == Retention::default() => Err(usage(
            "with every --keep option and RBC_KEEP variable at 0, only the newest snapshot would stay; write --keep 1 for that, or leave them out to keep all",
        )),
        is_given => Ok(is_given.then_some(retention)),
    }
}

fn describe(snapshot: &Snapshot) -> String {
    format!("snapshot {} of {}", snapshot.name().id, show_time(snapshot.facts().time))
}

fn summary(Pruned { removed, freed_bytes }: &Pruned) -> String {
    format!("Removed {} snapshot(s), and freed {}.", removed.len(), BinaryBytes(*freed_bytes))
}

async fn create(target: &Target, repo: RepoArgs, order: SnapshotOrder) -> anyhow::Result<()> {
    let (bar, was_slowed) = (RefCell::new(Progress::start()), std::cell::Cell::new(false));
    let show = |SnapshotProgress { round, done, pace }| {
        let mut work = "storing".to_owned();
        work.extend((round > 1).then(|| format!(" what has changed meanwhile, round {round}")));
        work.extend(pace.map(|pace| format!(", with writes held to {}/s", BinaryBytes(pace))));
        was_slowed.set(was_slowed.get() || pace.is_some());
        bar.borrow_mut().advance(&work, done);
    };
    let open = || Bucket::create(repo.repo, repo.instance_credentials);
    let taken = rbc_config::take_snapshot(target, open, order, show).await?;
    drop(bar);
    if was_slowed.get() {
        warn!("writes outran the upload, so they were slowed until the snapshot had caught up");
    }
    say!("{taken}");
    Ok(())
}

async fn list(library: &Library, json: bool) -> anyhow::Result<()> {
    let catalogs = Vec::from_iter(library.catalogs().await?.into_iter().map(|it| it.1));
    let mut all = Vec::from_iter(catalogs.iter().flat_map(|catalog| &catalog.snapshots));
    if catalogs.len() > 1 {
        all.sort_by_key(|snapshot| snapshot.facts().time);
    }
    if !all.is_empty() && catalogs.iter().all(|catalog| catalog.proved.is_none()) {
        warn!("no ledger vouches for this list, so the store may be hiding newer snapshots");
    }
    if json {
        say_json(&Vec::from_iter(all.iter().map(|snapshot| {
            let (name, facts) = (snapshot.name(), snapshot.facts());
            serde_json::json!({
                "id": name.id,
                "time": show_time(facts.time),
                "note": facts.note,
                "volume": name.volume,
                "size": facts.blocks * BLOCK_BYTES,
                "sector_size": facts.sector_size,
                "added_bytes": snapshot.added_bytes(),
                "ballot": facts.ballot,
                "write_index": facts.write_index,
            })
        })))?;
    } else {
        say!("{:<32}  {:<20}  {:>11}  {:>11}  NOTE", "ID", "TIME", "SIZE", "ADDED");
        for snapshot in all {
            let (id, facts) = (snapshot.name().id, snapshot.facts());
            let (size, added) = (show_size(facts.blocks), BinaryBytes(snapshot.added_bytes()));
            let (time, added) = (show_time(facts.time), added.to_string());
            say!("{}", format!("{id}  {time}  {size:>11}  {added:>11}  {}", facts.note).trim_end());
        }
    }
    let unreadable = Vec::from_iter(catalogs.iter().flat_map(|catalog| &catalog.unreadable));
    match unreadable.first() {
        None => Ok(()),
        Some((_, error)) => bail!(
            "{} snapshot(s) are left out, because {error}; see `rbc snapshot verify`",
            unreadable.len()
        ),
    }
}

async fn verify(library: &Library, which: Option<Which>) -> anyhow::Result<()> {
    let mut failures = Vec::new();
    let work: Vec<(Repository, Vec<Snapshot>)> = match which {
        Some(which) => vec![library.find(&which).await.map(|(it, only)| (it, vec![only]))?],
        None => Vec::from_iter(library.catalogs().await?.into_iter().map(|(it, catalog)| {
            failures.extend(catalog.unreadable);
            (it, catalog.snapshots)
        })),
    };
    if work.iter().all(|(_, snapshots)| snapshots.is_empty()) && failures.is_empty() {
        bail!("the repository has no snapshot; check --repo");
    }
    for (repository, snapshots) in &work {
        let verifier = Verifier::new(repository);
        for snapshot in snapshots {
            let show = async {
                let bar = Bar::new("verifying");
                loop {
                    bar.advance(verifier.progress());
                    tokio::time::sleep(POLL).await;
                }
            };
            let verified = tokio::select! {
                verified = verifier.verify(snapshot) => verified,
                never = show => never,
            };
            match verified {
                Ok(()) => say!("{} is whole.", snapshot.name().id),
                Err(error @ SnapshotError::Store(_)) => {
                    return Err(error).context(format!("cannot verify {}", snapshot.name().id));
                }
                Err(gone @ SnapshotError::Gone(_)) if snapshots.len() > 1 => warn!("{gone}"),
                Err(error) => failures.push((snapshot.name(), error)),
            }
        }
    }
    failures.iter().for_each(|(name, error)| say!("{} is NOT whole: {error}.", name.id));
    if !failures.is_empty() {
        bail!(
            "{} snapshot(s) cannot be restored. Later ones would share the damage, so run `rbc snapshot create --full`, and then `rbc snapshot prune --remove ID`",
            failures.len()
        );
    }
    Ok(())
}
