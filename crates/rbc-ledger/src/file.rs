//! A ledger in a folder, for one machine.
//!
//! A label is a subfolder with an empty file `INDEX.TOKEN.head`, which names the file
//! `INDEX.TOKEN` that holds the latest entry. An append writes its entry durably and then renames
//! the head. Of rivals only one finds the old head, and no head name ever recurs. So there is no
//! lock that a paused process could hold, and a power cut leaves the old entry or the new.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::path::{Path, PathBuf};

use async_trait::async_trait;

use crate::{Backend, Ledger, LedgerError, MAX_STORED_BYTES};

const HEAD: &str = ".head";
/// How often a read starts over because appends keep moving the head.
const MAX_READ_ATTEMPTS: usize = 1000;

/// A ledger in a folder, which processes may share. Use it inside a tokio runtime.
pub struct FileLedger {
    root: PathBuf,
}

/// `Ok` holds an answer that is certain.
type Outcome<T> = io::Result<Result<T, LedgerError>>;

impl FileLedger {
    /// The folder `root` is made with the first label.
    pub fn new(root: PathBuf) -> Self {
        Self { root }
    }

    async fn run<T: Send + 'static>(
        &self,
        label: &str,
        work: impl FnOnce(&Path) -> Outcome<T> + Send + 'static,
    ) -> Result<T, LedgerError> {
        let folder = self.root.join(label);
        let outcome = tokio::task::spawn_blocking(move || work(&folder)).await;
        let unavailable = |error| {
            LedgerError::Unavailable(format!(
                "cannot use the folder {}: {error}",
                self.root.display()
            ))
        };
        outcome.map_err(io::Error::other).flatten().map_err(unavailable)?
    }
}

#[async_trait]
impl Ledger for FileLedger {
    async fn create(&self, label: &str, entry: &[u8]) -> Result<(), LedgerError> {
        let (root, entry) = (self.root.clone(), entry.to_vec());
        self.run(label, move |folder| create(&root, folder, &entry)).await
    }

    async fn append(&self, label: &str, entry: &[u8], index: u64) -> Result<(), LedgerError> {
        let entry = entry.to_vec();
        self.run(label, move |folder| append(folder, None, &entry, index)).await
    }

    async fn append_after(
        &self,
        label: &str,
        previous: &[u8],
        entry: &[u8],
        index: u64,
    ) -> Result<(), LedgerError> {
        let (previous, entry) = (previous.to_vec(), entry.to_vec());
        self.run(label, move |folder| append(folder, Some(&previous), &entry, index)).await
    }

    async fn read_latest(&self, label: &str, _: [u8; 16]) -> Result<(u64, Vec<u8>), LedgerError> {
        self.run(label, read_latest).await
    }

    async fn try_append(&self, label: &str) -> Result<(), LedgerError> {
        let root = self.root.clone();
        self.run(label, move |folder| {
            let folder = if folder.exists() { folder } else { &root };
            tempfile::tempfile_in(folder)?.write_all(&[0]).map(Ok)
        })
        .await
    }
}

#[async_trait]
impl Backend for FileLedger {
    async fn labels(&self, prefix: &str) -> Result<Vec<String>, LedgerError> {
        let mut labels = self.run("", |root| names(root).map(Ok)).await?;
        labels.retain(|label| label.starts_with(prefix));
        Ok(labels)
    }
}

fn create(root: &Path, folder: &Path, entry: &[u8]) -> Outcome<()> {
    let name = entry_name(1)?;
    let staging = root.join(format!(".{name}"));
    fs::create_dir_all(&staging)?;
    File::create_new(staging.join(format!("{name}{HEAD}")))?;
    write_durably(&staging, &name, entry)?;
    if let Err(error) = fs::rename(&staging, folder) {
        fs::remove_dir_all(&staging)?;
        return if error.kind() == ErrorKind::DirectoryNotEmpty {
            Ok(Err(LedgerError::Conflict))
        } else {
            Err(error)
        };
    }
    // Any of these folders may be new.
    root.canonicalize()?.ancestors().filter_map(|folder| File::open(folder).ok()).try_for_each(
        |folder| match folder.sync_all() {
            Err(error)
                if matches!(
                    error.kind(),
                    ErrorKind::InvalidInput | ErrorKind::ReadOnlyFilesystem
                ) =>
            {
                Ok(())
            }
            synced => synced,
        },
    )?;
    Ok(Ok(()))
}

fn append(folder: &Path, previous: Option<&[u8]>, entry: &[u8], index: u64) -> Outcome<()> {
    let (latest, old) = head(folder)?;
    if latest.checked_add(1) != Some(index) {
        return Ok(Err(LedgerError::Conflict));
    }
    if let Some(previous) = previous {
        match read_entry(&folder.join(&old)) {
            Ok(found) if found == previous => {}
            Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
            _ => return Ok(Err(LedgerError::Conflict)),
        }
    }
    let name = entry_name(index)?;
    write_durably(folder, &name, entry)?;
    match fs::rename(folder.join(format!("{old}{HEAD}")), folder.join(format!("{name}{HEAD}"))) {
        Err(error) if error.kind() == ErrorKind::NotFound && folder.exists() => {
            return Ok(Err(LedgerError::Conflict));
        }
        renamed => renamed?,
    }
    File::open(folder)?.sync_all()?;

    // Older entries, and those of rivals that lost or crashed. The next append gets any that stay.
    for other in names(folder).unwrap_or_default() {
        if other != name
            && !other.ends_with(HEAD)
            && index_of(&other).is_some_and(|other| other <= index)
        {
            fs::remove_file(folder.join(other)).ok();
        }
    }
    Ok(Ok(()))
}

fn read_latest(folder: &Path) -> Outcome<(u64, Vec<u8>)> {
    if !folder.try_exists()? {
        return Ok(Err(LedgerError::NotFound));
    }
    for _ in 0..MAX_READ_ATTEMPTS {
        let (index, name) = head(folder)?;
        let entry = match read_entry(&folder.join(name)) {
            Err(error) if error.kind() == ErrorKind::NotFound => continue,
            entry => entry?,
        };
        // The writer may not have synced its rename yet, and a power cut must not undo a read.
        File::open(folder)?.sync_all()?;
        return Ok(Ok((index, entry)));
    }
    Err(io::Error::other("the latest entry is missing"))
}

fn read_entry(path: &Path) -> io::Result<Vec<u8>> {
    let mut entry = Vec::new();
    File::open(path)?.take(MAX_STORED_BYTES as u64).read_to_end(&mut entry)?;
    Ok(entry)
}

/// The latest index and the name of its entry. A listing can miss a name that is being renamed.
fn head(folder: &Path) -> io::Result<(u64, String)> {
    for _ in 0..MAX_READ_ATTEMPTS {
        let names = names(folder)?;
        let heads = names
            .iter()
            .filter_map(|name| Some((index_of(name)?, name.strip_suffix(HEAD)?.to_owned())));
        if let Some(head) = heads.max() {
            return Ok(head);
        }
    }
    Err(io::Error::other("the record has no head file"))
}

fn names(folder: &Path) -> io::Result<Vec<String>> {
    fs::read_dir(folder)?
        .map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()))
        .collect()
}

fn index_of(name: &str) -> Option<u64> {
    name.split_once('.')?.0.parse().ok()
}

fn entry_name(index: u64) -> io::Result<String> {
    let mut token = [0; 12];
    getrandom::fill(&mut token).map_err(|error| io::Error::other(error.to_string()))?;
    Ok(format!("{index}.{}", hex::encode(token)))
}

fn write_durably(folder: &Path, name: &str, entry: &[u8]) -> io::Result<()> {
    let mut file = File::create_new(folder.join(name))?;
    file.write_all(entry)?;
    file.sync_all()?;
    File::open(folder)?.sync_all()
}
