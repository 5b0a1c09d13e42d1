//! Finds the volume key on this machine, and accepts only the one that the configuration pins.

use std::io::{self, ErrorKind, Read};
use std::process::{ChildStdout, Command, Stdio};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use rbc_crypto::VolumeKey;
use rbc_transport::PinnedKey;
use rustix::event::{PollFd, PollFlags, poll};
use zeroize::Zeroizing;

use crate::config::Config;
use crate::error::usage;
use crate::key_file::{check_file_name, parse, read, read_output};
use crate::redact;

/// How long to wait for the end of a key command's messages. An agent that it starts may never end them.
const LAST_WORDS: Duration = Duration::from_millis(500);
/// For a key command. It may ask a person, or wait for a service that is starting.
const PATIENCE: Duration = Duration::from_secs(300);
const POLL: Duration = Duration::from_millis(5);
const REMEDY: &str = "copy it from where `rbc init` wrote it";

/// From the key command if there is one, or else the systemd credential or the key file. A source
/// that is there but fails is an error, and never a reason to try the next.
pub(crate) fn find(config: &Config) -> anyhow::Result<Option<PinnedKey>> {
    if let Some(command) = &config.key_command {
        return check(config, "from the key command", &output_of(command, PATIENCE)?).map(Some);
    }
    for path in config.key_places() {
        let place = path.display().to_string();
        match read(&path) {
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
    find(config)?.ok_or_else(|| match config.key_path() {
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

/// The key for a new volume, which nothing pins yet.
pub(crate) fn from_command(command: &str) -> anyhow::Result<VolumeKey> {
    parse(&output_of(command, PATIENCE)?).ok_or_else(|| {
        usage("the key from the key command is not 64 hex digits, nor 32 bytes in base64; store one from `openssl rand -hex 32` where the command gets it")
    })
}

fn check(config: &Config, place: &str, text: &[u8]) -> anyhow::Result<PinnedKey> {
    let refuse = |problem: &str| usage(format!("the key {place} {problem}; {REMEDY}"));
    let key = parse(text).ok_or_else(|| refuse("is not 64 hex digits, nor 32 bytes in base64"))?;
    let wrong = || refuse(&format!("is the wrong key for volume {:?}", config.name));
    config.pin().open(key).ok_or_else(wrong)
}

/// Errors quote neither the command nor its output, in case either holds a secret.
fn output_of(command: &str, patience: Duration) -> anyhow::Result<Zeroizing<Vec<u8>>> {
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
    let deadline = Instant::now() + patience;
    let text = read_output(Until(child.stdout.take().expect("its output is piped"), deadline));
    while text.is_ok() && child.try_wait()?.is_none() && Instant::now() < deadline {
        std::thread::sleep(POLL);
    }
    child.kill().ok();
    let (status, is_late) = (child.wait()?, Instant::now() >= deadline);
    end.recv_timeout(LAST_WORDS).ok();
    if is_late {
        bail!("the key command has not ended within {patience:?}; run it by hand to see why");
    }
    let text = text.context("the key command failed, by its output")?;
    if !status.success() {
        bail!("the key command failed ({status}); run it by hand to see why");
    }
    Ok(text)
}

/// A pipe that fails at a deadline. The command's children may hold it open after its end.
struct Until(ChildStdout, Instant);

impl Read for Until {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let rest = self.1.saturating_duration_since(Instant::now());
        let rest = rest.try_into().map_err(io::Error::other)?;
        match poll(&mut [PollFd::new(&self.0, PollFlags::IN)], Some(&rest))? {
            0 => Err(ErrorKind::TimedOut.into()),
            _ => self.0.read(into),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_command_that_hangs_is_given_up() {
        for command in ["exec sleep 100", "exec sleep 100 >&-", "sleep 5 | cat"] {
            let error = output_of(command, Duration::from_millis(100)).unwrap_err();
            assert!(error.to_string().contains("has not ended within"), "{error}");
        }
    }
}
