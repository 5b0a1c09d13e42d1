//! Reading a file of settings, whose errors must not quote a secret.

use std::io;
use std::path::{Path, PathBuf};

use rbc_attest::read_small_file;
use serde::de::DeserializeOwned;

use crate::error::usage;
use crate::{key_file, redact};

/// Anything longer before a `=` may be a secret in Base64.
const MAX_SETTING_BYTES: usize = 32;
const MAX_FILE_BYTES: usize = 1 << 20;

/// A path in a file is relative to the file's folder.
pub(crate) fn beside(file: &Path, path: &Path) -> PathBuf {
    file.with_file_name("").join(path)
}

pub(crate) fn read_plain(path: &Path) -> io::Result<String> {
    let text = String::from_utf8(read_small_file(path, MAX_FILE_BYTES)?).ok();
    text.filter(|text| !text.contains('\0'))
        .ok_or_else(|| io::Error::other("it is not text in UTF-8"))
}

/// `what` is the kind of file that it should be.
pub(crate) fn read_text(what: &str, path: &Path) -> anyhow::Result<String> {
    let text = read_plain(path)
        .map_err(|error| usage(format!("cannot read the {what} {}: {error}", path.display())))?;
    redact::note(text.as_bytes());
    if key_file::parse(text.as_bytes()).is_some() {
        return Err(usage(format!("{} is a key, not a {what}", path.display())));
    }
    Ok(text)
}

/// The parser's own errors quote the line, with any secret on it. These name only its setting.
pub(crate) fn from_toml<T: DeserializeOwned>(text: &str) -> Result<T, String> {
    toml::from_str(text).map_err(|error| {
        let message = error.message();
        let span = error.span().filter(|span| *span != (0..0) && *span != (0..text.len()));
        let Some((before, after)) = span.and_then(|span| text.split_at_checked(span.start)) else {
            return message.to_owned();
        };
        let number = before.matches('\n').count() + 1;
        let line = [before.rsplit('\n').next(), after.lines().next()]
            .map(Option::unwrap_or_default)
            .concat();
        let is_plain = |name: &&str| {
            name.len() <= MAX_SETTING_BYTES
                && name.chars().all(|c| c.is_ascii_alphanumeric() || matches!(c, '_' | '.' | '-'))
        };
        match line.split_once('=').map(|(name, _)| name.trim()).filter(is_plain) {
            Some(name) => format!("line {number}, at `{name}`: {message}"),
            None => format!("line {number}: {message}"),
        }
    })
}
