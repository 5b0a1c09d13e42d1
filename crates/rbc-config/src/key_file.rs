//! The file of a key, be it a volume's, an endorser's machine's or a Nimble ledger's operator's.

use std::fs::{Metadata, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use anyhow::anyhow;
use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use rbc_attest::{read_at_most, read_small_file};
use rbc_crypto::VolumeKey;
use rbc_endorser::SecretKey;
use zeroize::Zeroizing;

use crate::created::Created;
use crate::error::usage;

/// The most that a key's file or a command's output may have.
const MAX_TEXT_BYTES: usize = 4096;
/// A private key in PEM can share its file with certificates.
const MAX_PEM_BYTES: usize = 1 << 20;
const BOM: &[u8] = "\u{feff}".as_bytes();

/// A new key, and the text of its file.
pub(crate) fn generate() -> anyhow::Result<(VolumeKey, Zeroizing<String>)> {
    let mut key = VolumeKey::blank();
    getrandom::fill(key.expose_mut()).map_err(|error| anyhow!("no random bytes: {error}"))?;
    let text = Zeroizing::new(hex::encode(key.expose()) + "\n");
    Ok((key, text))
}

pub(crate) fn create_unless_there(path: &Path) -> anyhow::Result<()> {
    if !path.exists() {
        let mut created = Created::default();
        created.add(path, 0o600, &generate()?.1)?;
        created.keep();
    }
    Ok(())
}

/// An operator's or a machine's. An error says what the file is or does.
pub(crate) fn read_secret(path: &Path) -> Result<SecretKey, String> {
    let text = read(path).map_err(|error| format!("cannot be read ({error})"))?;
    let seed = parse(&text).ok_or("is not 64 hex digits")?;
    tighten(path);
    Ok(SecretKey::from_seed(seed.expose()))
}

/// Hex digits, or base64 of those or of the key's bytes, as a key service prints what it holds.
pub(crate) fn parse(text: &[u8]) -> Option<VolumeKey> {
    from_hex(text).or_else(|| {
        let text = text.strip_prefix(BOM).unwrap_or(text).iter();
        let joined = Vec::from_iter(text.copied().filter(|byte| !byte.is_ascii_whitespace()));
        let held = Zeroizing::new(BASE64.decode(Zeroizing::new(joined)).ok()?);
        let mut key = VolumeKey::blank();
        if held.len() != key.expose().len() {
            return from_hex(&held);
        }
        key.expose_mut().copy_from_slice(&held);
        Some(key)
    })
}

fn from_hex(text: &[u8]) -> Option<VolumeKey> {
    let mut key = VolumeKey::blank();
    let digits = text.strip_prefix(BOM).unwrap_or(text).trim_ascii();
    hex::decode_to_slice(digits, key.expose_mut()).ok().map(|()| key)
}

/// Refuses a key in place of its file's name, which would pass for a file that is yet to be made.
pub(crate) fn check_file_name(setting: &str, path: &Path) -> anyhow::Result<()> {
    let name = path.file_name().unwrap_or_default().as_encoded_bytes();
    // Base64 can have a slash.
    let tail = path.as_os_str().as_encoded_bytes().last_chunk::<44>().map(|digits| &digits[..]);
    let mut texts = tail.into_iter().chain([name.strip_prefix(b"0x").unwrap_or(name)]);
    if texts.any(|text| parse(text).is_some()) && !path.exists() {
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
    if !read_small_file(path, MAX_PEM_BYTES).map(Zeroizing::new).is_ok_and(|text| is_key(&text)) {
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

pub(crate) fn read(path: &Path) -> io::Result<Zeroizing<Vec<u8>>> {
    read_small_file(path, MAX_TEXT_BYTES).map(Zeroizing::new)
}

pub(crate) fn read_output(output: impl Read) -> io::Result<Zeroizing<Vec<u8>>> {
    read_at_most(output, MAX_TEXT_BYTES).map(Zeroizing::new)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_is_read_as_key_services_print_it() {
        let bytes: [u8; 32] = std::array::from_fn(|nth| 255 - 7 * nth as u8);
        let (digits, raw) = (hex::encode(bytes), BASE64.encode(bytes));
        let of_file = BASE64.encode(format!("{digits}\n"));
        let wrapped = format!("{}\r\n{}\r\n", &of_file[..76], &of_file[76..]);
        for text in [&digits, &raw, &format!("\u{feff}{raw}\n"), &BASE64.encode(&digits), &wrapped]
        {
            assert_eq!(parse(text.as_bytes()).unwrap().expose()[..], bytes, "{text}");
        }
        let slashed = Path::new("/etc/rbc").join(format!("A/{}", &raw[2..]));
        assert!(check_file_name("key_file", &slashed).is_err());
        for text in [&digits[2..], &raw[4..], &BASE64.encode([0; 33]), &BASE64.encode(&raw), ""] {
            assert!(parse(text.as_bytes()).is_none(), "{text}");
        }
    }
}
