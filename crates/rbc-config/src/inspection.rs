//! What a running node keeps looking at on its machine: exposures, and changes that await a restart.

use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use rbc_daemon::{Exposed, Exposure, Inspection};
use rbc_types::Mutex;

use crate::config::Config;
use crate::exposure::{self, LedgerProbe};
use crate::guest;
use crate::text::{from_toml, read_plain};

/// A sound etcd logs each probe as a refused client.
const PROBE_INTERVAL: Duration = Duration::from_secs(3600);
const PROBE_RETRY: Duration = Duration::from_secs(5);

pub(crate) struct Inspector {
    /// As the node found them when it started.
    exposures: Vec<Exposure>,
    ledger: Mutex<Option<String>>,
    program: Option<(PathBuf, (u64, u64))>,
    /// If it is a file.
    disk: Option<(PathBuf, (u64, u64))>,
    configuration: Watched,
}

/// A file of settings. It is parsed again only when its text has changed.
struct Watched {
    path: PathBuf,
    first: Option<toml::Table>,
    /// The text at the last look, and whether its settings differed from the first.
    last: Mutex<(Option<String>, bool)>,
}

impl Inspector {
    pub(crate) fn new(config: &Config, disk: &Path, program: &Path) -> Arc<Self> {
        Arc::new(Self {
            exposures: exposure::of_files(config),
            ledger: Mutex::default(),
            program: which_file(program).map(|file| (program.to_owned(), file)),
            disk: which_file(disk).filter(|_| disk.is_file()).map(|file| (disk.to_owned(), file)),
            configuration: Watched::new(&config.path),
        })
    }

    pub(crate) async fn probe_ledger(self: Arc<Self>, probe: LedgerProbe) {
        loop {
            let probed = probe.run().await.map(|found| *self.ledger.lock() = found);
            tokio::time::sleep(if probed.is_ok() { PROBE_INTERVAL } else { PROBE_RETRY }).await;
        }
    }

    pub(crate) fn inspect(&self) -> Inspection {
        let ledger = self.ledger.lock().clone().map(|detail| (Exposed::Ledger, detail));
        let swap = guest::swap().err().map(|detail| (Exposed::Swap, detail));
        let later = ledger.into_iter().chain(swap).map(|(what, detail)| Exposure { what, detail });
        let is_replaced =
            |(path, file): &(PathBuf, _)| which_file(path).is_some_and(|now| now != *file);
        let changes = [
            ("program", self.program.as_ref().is_some_and(is_replaced)),
            ("configuration", self.configuration.has_changed()),
        ];
        let is_gone = |(path, file): &&(PathBuf, _)| match path.metadata() {
            Ok(found) => (found.dev(), found.ino()) != *file,
            Err(error) => error.kind() == ErrorKind::NotFound,
        };
        Inspection {
            disk_error: self.disk.as_ref().filter(is_gone).map(|(path, _)| {
                format!(
                    "the disk {} has been deleted or replaced, and this node has the old file",
                    path.display()
                )
            }),
            exposures: self.exposures.iter().cloned().chain(later).collect(),
            restart_for: changes.iter().filter(|it| it.1).map(|it| it.0.to_owned()).collect(),
        }
    }
}

fn which_file(path: &Path) -> Option<(u64, u64)> {
    path.metadata().ok().map(|found| (found.dev(), found.ino()))
}

impl Watched {
    fn new(path: &Path) -> Self {
        // A pipe is not read a second time.
        let text = path.is_file().then(|| read_plain(path).ok()).flatten();
        Self { path: path.to_owned(), first: settings(&text), last: Mutex::new((text, false)) }
    }

    fn has_changed(&self) -> bool {
        if !self.path.is_file() {
            return false;
        }
        let (text, mut last) = (read_plain(&self.path).ok(), self.last.lock());
        if text != last.0 {
            let differs = settings(&text) != self.first;
            *last = (text, differs);
        }
        last.1
    }
}

/// Without comments and layout.
fn settings(text: &Option<String>) -> Option<toml::Table> {
    from_toml(text.as_ref()?).ok()
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn only_other_settings_are_a_change() {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, "a = 1").unwrap();
        let watched = Watched::new(file.path());
        let texts = ["a = 1", "a=1 # so", "a = 2", "a = 2", "a =", "a = 1"];
        let changed =
            texts.map(|text| fs::write(&file, text).map(|()| watched.has_changed()).unwrap());
        assert_eq!(changed, [false, false, true, true, true, false]);
    }
}
