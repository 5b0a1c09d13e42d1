//! Standard output and standard error.

use std::io::{self, Write};

use rbc_config::redact;
use rbc_types::BLOCK_BYTES;

/// Prints a line. A reader that has gone, such as `head`, is no error.
macro_rules! say {
    ($($text:tt)*) => {{
        use std::io::Write;
        writeln!(std::io::stdout(), $($text)*).ok();
    }};
}

/// Prints a warning on standard error.
macro_rules! warn {
    ($($text:tt)*) => {{
        use std::io::Write;
        writeln!($crate::output::Stderr, "warning: {}", format_args!($($text)*)).ok();
    }};
}

/// Standard error, for whole messages.
pub(crate) struct Stderr;

impl Write for Stderr {
    fn write(&mut self, message: &[u8]) -> io::Result<usize> {
        crate::backlog::write(&redact::text(&String::from_utf8_lossy(message)))
            .map(|()| message.len())
    }

    /// In one piece, or a run could be split in two.
    fn write_fmt(&mut self, message: std::fmt::Arguments) -> io::Result<()> {
        self.write_all(message.to_string().as_bytes())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub(crate) fn say_json(value: &impl serde::Serialize) -> anyhow::Result<()> {
    say!("{}", serde_json::to_string_pretty(value)?);
    Ok(())
}

pub(crate) fn show_size(blocks: u64) -> String {
    indicatif::BinaryBytes(blocks * BLOCK_BYTES).to_string()
}

/// Seconds since 1970, as in RFC 3339.
pub(crate) fn show_time(seconds: u64) -> String {
    let time = chrono::DateTime::from_timestamp(seconds.cast_signed(), 0).unwrap_or_default();
    time.to_rfc3339_opts(chrono::SecondsFormat::Secs, true)
}
