//! Sizes, times and other values as people write them.

use std::time::Duration;

use rbc_types::{BLOCK_BYTES, MAX_BLOCKS, SectorSize};

/// Bytes. Every unit is a power of 1024, as it is for cloud disks.
fn parse_size(text: &str) -> Result<u64, String> {
    // Whoever writes 200 has some larger unit in mind.
    if let Some(bare) =
        text.trim().parse().ok().filter(|it: &f64| 0.0 < *it && *it < BLOCK_BYTES as f64)
    {
        return Err(format!(
            "{bare} has no unit, and would mean {bare} bytes; write one, as in \"{bare}M\" or \"{bare}G\""
        ));
    }
    let size = parse_size::Config::new().with_binary().parse_size(text.trim());
    size.map_err(|_| format!("{text:?} is not a size; write one such as 100G, 1.5 TiB or 4096"))
}

/// Whole blocks, rounded up.
pub fn parse_volume_size(text: &str) -> Result<u64, String> {
    let blocks = parse_size(text)?.div_ceil(BLOCK_BYTES);
    if (1..=MAX_BLOCKS).contains(&blocks) {
        Ok(blocks)
    } else {
        Err("a volume's size must be from 4 KiB to 128 TiB".into())
    }
}

/// Bytes per second. Zero is no limit.
pub fn parse_rate(text: &str) -> Result<u64, String> {
    parse_size(text.trim().trim_end_matches("/s"))
}

pub fn parse_sector_size(text: &str) -> Result<SectorSize, String> {
    let bytes = parse_size::Config::new().with_binary().parse_size(text.trim()).ok();
    Ok(bytes.and_then(|bytes| u32::try_from(bytes).ok()).unwrap_or_default().try_into()?)
}

pub fn parse_seconds(text: &str) -> Result<Duration, String> {
    let seconds = text.trim().trim_end_matches('s').trim_end().parse().ok();
    seconds
        .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())
        .ok_or_else(|| format!("{text:?} is not a number of seconds"))
}

pub fn parse_hex<const N: usize>(text: &str) -> Result<[u8; N], String> {
    let (mut bytes, digits) = ([0; N], text.trim().to_ascii_lowercase());
    hex::decode_to_slice(digits.strip_prefix("0x").unwrap_or(&digits), &mut bytes)
        .map_err(|_| format!("{text:?} is not {} hex digits", 2 * N))?;
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_people_spell_them() {
        for text in ["100G", "100GiB", "100 GB", "100g", " 100 gib ", "107374182400"] {
            assert_eq!(parse_size(text), Ok(100 << 30), "{text}");
        }
        assert_eq!(parse_size("1.5t"), Ok(3 << 39));
        assert_eq!(parse_volume_size("4097"), Ok(2));
        for text in ["", "G", "-1G", "1,5G", "10 apples", "0", "129T", "1e30"] {
            assert!(parse_volume_size(text).is_err(), "{text}");
        }
    }
}
