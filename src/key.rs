//! Finds the volume key on this machine, and accepts only the one that the configuration pins.

use std::fs::{File, Metadata, Permissions};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use rbc_crypto::VolumeKey;
use rbc_transport::PinnedKey;
use zeroize::Zeroizing;

use crate::config::Config;
use crate::exit::usage;
use crate::redact;

/// No more is read of a key's file or of a command's output.
const MAX_TEXT_BYTES: usize = 4096;
/// How long to wait for the end of a key command's messages. An agent that it starts may never end them.
const LAST_WORDS: Duration = Duration::from_millis(500);
const REMEDY: &str = "copy it from where `rbc init` wrote it";

/// From the key command if there is one, or else the systemd credential or the key file. A source
/// that is there but fails is an error, and never a reason to try the next.
pub(crate) fn find(config: &Config) -> anyhow::Result<Option<PinnedKey>> {
    if let Some(command) = &config.key_command {
        return check(config, "from the key command", &output_of(command)?).map(Some);
    }
    for path in files(config) {
        let place = path.display().to_string();
        match File::open(&path).and_then(read) {
            Ok(text) => return check(config, &place, &text).map(Some),
            Err(error) if error.kind() == ErrorKind::NotFound => {
                check_file_name("key_file", &path)?
            }
            Err(error) => {
                return Err(usage(format!("the key {place} cannot be read ({error}); {REMEDY}")));
            }
        }
    }
    Ok(None)
}

pub(crate) fn require(config: &Config) -> anyhow::Result<PinnedKey> {
    find(config)?.ok_or_else(|| match key_file(config) {
        Some(path) => usage(format!(
            "the key {} cannot be read (it does not exist); {REMEDY}",
            path.display()
        )),
        None => usage("there is no key; set key_file in the configuration, or use --key-command"),
    })
}

/// Under an attestation policy, a node can start without the key.
pub(crate) fn for_node(config: &Config) -> anyhow::Result<Option<PinnedKey>> {
    if config.attestation.is_some() { find(config) } else { require(config).map(Some) }
}

/// A new key, and the text of its file.
pub(crate) fn generate() -> anyhow::Result<(VolumeKey, Zeroizing<String>)> {
    let mut key = VolumeKey::blank();
    getrandom::fill(key.expose_mut()).map_err(|error| anyhow!("no random bytes: {error}"))?;
    let text = Zeroizing::new(hex::encode(key.expose()) + "\n");
    Ok((key, text))
}

pub(crate) fn parse(text: &[u8]) -> Option<VolumeKey> {
    let mut key = VolumeKey::blank();
    let digits = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text).trim_ascii();
    hex::decode_to_slice(digits, key.expose_mut()).ok().map(|()| key)
}

/// Refuses a key in place of its file's name, which would pass for a file that is yet to be made.
pub(crate) fn check_file_name(setting: &str, path: &Path) -> anyhow::Result<()> {
    let name = path.file_name().unwrap_or_default().as_encoded_bytes();
    if parse(name.strip_prefix(b"0x").unwrap_or(name)).is_some() && !path.exists() {
        return Err(usage(format!(
            "{setting} seems to be a key, not the name of a file; put the key into a file with mode 600, and name that. Whoever has seen this setting has the key"
        )));
    }
    Ok(())
}

/// Takes a key file from its group and from other users. A file that holds no key is left alone.
pub(crate) fn tighten(path: &Path) {
    let is_open = |found: &Metadata| found.is_file() && found.mode() & 0o077 != 0;
    let Some(mode) = path.metadata().ok().filter(is_open).map(|found| found.mode() & 0o777) else {
        return;
    };
    let is_key =
        |text: &[u8]| parse(text).is_some() || text.windows(11).any(|it| it == b"PRIVATE KEY");
    if !File::open(path).and_then(read).is_ok_and(|text| is_key(&text)) {
        return;
    }
    let place = path.display();
    match std::fs::set_permissions(path, Permissions::from_mode(mode & 0o700)) {
        Ok(()) => tracing::warn!(
            "the key {place} had mode {mode:o}, so other users may have read it; now only its owner can"
        ),
        Err(error) => tracing::warn!(
            "the key {place} has mode {mode:o}, which cannot be changed ({error}); run `chmod 600` on it"
        ),
    }
}

/// Where a key is looked for, in order.
pub(crate) fn files(config: &Config) -> impl Iterator<Item = PathBuf> {
    let credentials = std::env::var_os("CREDENTIALS_DIRECTORY").map(PathBuf::from);
    let credential = credentials.map(|folder| folder.join(format!("{}.key", config.name)));
    credential.into_iter().chain(key_file(config))
}

fn key_file(config: &Config) -> Option<PathBuf> {
    config.key_file.as_deref().map(|path| config.resolve(path))
}

fn check(config: &Config, place: &str, text: &[u8]) -> anyhow::Result<PinnedKey> {
    let refuse = |problem: &str| usage(format!("the key {place} {problem}; {REMEDY}"));
    let key = parse(text).ok_or_else(|| refuse("is not 64 hex digits"))?;
    let wrong = || refuse(&format!("is the wrong key for volume {:?}", config.name));
    config.pin().open(key).ok_or_else(wrong)
}

pub(crate) fn read(source: impl Read) -> io::Result<Zeroizing<Vec<u8>>> {
    let mut text = Zeroizing::new(Vec::with_capacity(MAX_TEXT_BYTES));
    source.take(MAX_TEXT_BYTES as u64).read_to_end(&mut text)?;
    Ok(text)
}

/// Errors quote neither the command nor its output, in case either holds a secret.
fn output_of(command: &str) -> anyhow::Result<Zeroizing<Vec<u8>>> {
    let mut shell = Command::new("sh");
    let shell = shell.args(["-c", command]).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = shell.spawn().context("cannot run the key command")?;
    let (messages, (ended, end)) = (child.stderr.take().expect("they are piped"), mpsc::channel());
    // The shell quotes a key that it is asked to run.
    let relay = move || {
        redact::relay(messages, io::stderr());
        ended.send(()).ok();
    };
    std::thread::Builder::new().spawn(relay).context("cannot run the key command")?;
    let text = read(child.stdout.take().expect("its output is piped"));
    let status = child.wait()?;
    end.recv_timeout(LAST_WORDS).ok();
    if !status.success() {
        bail!("the key command failed ({status}); run it by hand to see why");
    }
    text.context("cannot read the key command's output")
}
