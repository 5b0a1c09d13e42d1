//! Keeps a key that was put in the wrong place out of errors and logs.
//!
//! Any message may quote an argument, a variable or a setting, and a key looks like any other hash.
//! So the long runs of hex digits in those are hidden on the way out, whoever wrote the message.

use std::io::{Read, Write};

use rbc_types::Mutex;

/// More than a volume's id, and so a key that has lost some digits too.
const MIN_DIGITS: usize = 33;
/// A measurement and a chip's id, which a refusal has to show.
const PUBLIC_DIGITS: [usize; 2] = [96, 128];
/// A key in base64 has this many before its padding, or more.
const MIN_BASE64_DIGITS: usize = 43;
/// The rest of a longer word is left out of a program's messages.
const MAX_WORD_BYTES: usize = 4096;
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
    // Registers that are blank show as zeros.
    let is_public =
        |run: &[u8]| PUBLIC_DIGITS.contains(&run.len()) || run.iter().all(|it| *it == b'0');
    let found = runs(input).filter(|run| is_long(run) && !is_public(run));
    SUSPECTS.lock().extend(found.map(<[u8]>::to_ascii_lowercase));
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
        let digits = held.iter().rev().take_while(|byte| is_base64(byte)).count();
        let mut unfinished = held.split_off(held.len() - digits);
        unfinished.truncate(MAX_WORD_BYTES);
        to.write_all(&hide_any(&std::mem::replace(&mut held, unfinished))).ok();
    }
    to.write_all(&hide_any(&held)).ok();
}

/// Base64 that is wrapped or cut short has no padding to know it by.
fn hide_any(text: &[u8]) -> Vec<u8> {
    let is_encoded = |word: &[u8]| {
        let kinds = [u8::is_ascii_uppercase, u8::is_ascii_lowercase];
        word.len() >= MIN_BASE64_DIGITS && kinds.iter().all(|kind| word.iter().any(kind))
    };
    let text = hide(text, |_| true);
    let words = text.chunk_by(|a, b| is_base64(a) == is_base64(b));
    words
        .flat_map(|word| if is_encoded(word) { HIDDEN.as_bytes() } else { word })
        .copied()
        .collect()
}

fn hide(text: &[u8], is_secret: impl Fn(&[u8]) -> bool) -> Vec<u8> {
    let shown = |run| if is_long(run) && is_secret(run) { HIDDEN.as_bytes() } else { run };
    hide_base64(&Vec::from_iter(runs(text).flat_map(shown).copied()))
}

/// Nothing that rbc has to say looks like it.
fn hide_base64(text: &[u8]) -> Vec<u8> {
    let shown = |part: &[u8]| {
        let digits = part.iter().rev().skip(1).take_while(|byte| is_base64(byte)).count();
        if part.ends_with(b"=") && digits >= MIN_BASE64_DIGITS {
            [&part[..part.len() - 1 - digits], HIDDEN.as_bytes()].concat()
        } else {
            part.to_vec()
        }
    };
    text.split_inclusive(|byte| *byte == b'=').flat_map(shown).collect()
}

fn is_base64(byte: &u8) -> bool {
    byte.is_ascii_alphanumeric() || b"+/".contains(byte)
}

/// A message may have shortened the input, or put digits beside it.
fn is_suspect(run: &[u8]) -> bool {
    let (run, suspects) = (run.to_ascii_lowercase(), SUSPECTS.lock());
    let mut parts = suspects.iter().flat_map(|suspect| suspect.windows(MIN_DIGITS));
    parts.any(|part| run.windows(MIN_DIGITS).any(|own| own == part))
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
    fn a_key_in_base64_is_hidden_and_public_values_are_not() {
        let (half, mut said) = (&b"Zm9v+/Zm9v+/Zm9v+/Zm9v"[..], Vec::new());
        relay(b"a=b: ".chain(half).chain(&half[1..]).chain(&b"=: bad"[..]), &mut said);
        assert_eq!(String::from_utf8(said).unwrap(), format!("a=b: {HIDDEN}: bad"));
        let public = format!("{} {}", "00".repeat(32), "7f".repeat(64));
        note(public.as_bytes());
        assert_eq!(text(&public), public);
    }

    #[test]
    fn a_key_that_arrives_in_pieces_is_hidden() {
        let (half, mut said) = ([b'7'; 32], Vec::new());
        relay(b"sh: ".chain(&half[..]).chain(&half[..]).chain(&b": bad"[..]), &mut said);
        assert_eq!(String::from_utf8(said).unwrap(), format!("sh: {HIDDEN}: bad"));
    }
}
