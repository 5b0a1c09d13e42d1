//! Keeps a key that was put in the wrong place out of errors and logs.
//!
//! Any message may quote an argument, a variable or a setting, and a key looks like any other hash.
//! So the long runs of hex digits in those are hidden on the way out, whoever wrote the message.

use std::io::{Read, Write};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// More than a volume's id, and so a key that has lost some digits too.
const MIN_DIGITS: usize = 33;
/// A measurement, which a refusal has to show.
const MEASUREMENT_DIGITS: usize = 96;
const HIDDEN: &str = "<hidden: it could be a key>";

static SUSPECTS: Mutex<Vec<Vec<u8>>> = Mutex::new(Vec::new());

pub fn note_arguments_and_variables() {
    let variables =
        std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"RBC_"));
    for text in std::env::args_os().chain(variables.map(|(_, value)| value)) {
        note(text.as_encoded_bytes());
    }
}

/// Call it on what a person wrote, before anything can quote that.
pub(crate) fn note(input: &[u8]) {
    let found = runs(input).filter(|run| is_long(run) && run.len() != MEASUREMENT_DIGITS);
    suspects().extend(found.map(<[u8]>::to_ascii_lowercase));
}

pub fn text(text: &str) -> String {
    String::from_utf8_lossy(&hide(text.as_bytes(), is_suspect)).into_owned()
}

/// Copies the messages of a program that handles a key, without any long run. A prompt is not held
/// back for the end of its line.
pub(crate) fn relay(mut from: impl Read, mut to: impl Write) {
    let (mut chunk, mut held) = ([0; 4096], Vec::<u8>::new());
    while let Ok(count @ 1..) = from.read(&mut chunk) {
        held.extend(&chunk[..count]);
        let digits = held.iter().rev().take_while(|byte| byte.is_ascii_hexdigit()).count();
        let mut unfinished = held.split_off(held.len() - digits);
        unfinished.truncate(MIN_DIGITS);
        to.write_all(&hide(&std::mem::replace(&mut held, unfinished), |_| true)).ok();
    }
    to.write_all(&hide(&held, |_| true)).ok();
}

fn hide(text: &[u8], is_secret: impl Fn(&[u8]) -> bool) -> Vec<u8> {
    let shown = |run| if is_long(run) && is_secret(run) { HIDDEN.as_bytes() } else { run };
    runs(text).flat_map(shown).copied().collect()
}

/// A message may have shortened the input, or put digits beside it.
fn is_suspect(run: &[u8]) -> bool {
    let (run, suspects) = (run.to_ascii_lowercase(), suspects());
    let mut parts = suspects.iter().flat_map(|suspect| suspect.windows(MIN_DIGITS));
    parts.any(|part| run.windows(MIN_DIGITS).any(|own| own == part))
}

fn suspects() -> MutexGuard<'static, Vec<Vec<u8>>> {
    SUSPECTS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Hex digits, and what lies between them.
fn runs(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.chunk_by(|a, b| a.is_ascii_hexdigit() == b.is_ascii_hexdigit())
}

fn is_long(run: &[u8]) -> bool {
    run.len() >= MIN_DIGITS && run[0].is_ascii_hexdigit()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_was_put_in_is_hidden() {
        let (key, other, measurement) = ("c4".repeat(32), "5d".repeat(32), "6e".repeat(48));
        note(format!("a = '0x{}' # {measurement}", key.to_uppercase()).as_bytes());
        assert_eq!(text(&format!("é/{}.key", &key[3..])), format!("é/{HIDDEN}.key"));
        let public = format!("{other} {measurement}");
        assert_eq!(text(&public), public);
    }

    #[test]
    fn a_key_that_arrives_in_pieces_is_hidden() {
        let (half, mut said) = ([b'7'; 32], Vec::new());
        relay(b"sh: ".chain(&half[..]).chain(&half[..]).chain(&b": bad"[..]), &mut said);
        assert_eq!(String::from_utf8(said).unwrap(), format!("sh: {HIDDEN}: bad"));
    }
}
