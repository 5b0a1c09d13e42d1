//! Sizes, times, names and addresses as people write them.

use std::time::Duration;

use rbc_recovery::Commit;
use rbc_types::{BLOCK_BYTES, MAX_BLOCKS};

const MAX_NAME_BYTES: usize = 63;

/// Bytes. Every unit is a power of 1024, as it is for cloud disks.
pub(crate) fn parse_size(text: &str) -> Result<u64, String> {
    let size = parse_size::Config::new().with_binary().parse_size(text.trim());
    size.map_err(|_| format!("{text:?} is not a size; write one such as 100G, 1.5 TiB or 4096"))
}

/// Whole blocks, rounded up.
pub(crate) fn parse_volume_size(text: &str) -> Result<u64, String> {
    let blocks = parse_size(text)?.div_ceil(BLOCK_BYTES);
    if (1..=MAX_BLOCKS).contains(&blocks) {
        Ok(blocks)
    } else {
        Err("a volume's size must be from 4 KiB to 128 TiB".into())
    }
}

pub(crate) fn show_size(blocks: u64) -> String {
    indicatif::BinaryBytes(blocks * BLOCK_BYTES).to_string()
}

pub(crate) fn parse_seconds(text: &str) -> Result<Duration, String> {
    let seconds = text.trim().trim_end_matches('s').trim_end().parse().ok();
    seconds
        .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())
        .ok_or_else(|| format!("{text:?} is not a number of seconds"))
}

pub(crate) fn parse_hex<const N: usize>(text: &str) -> Result<[u8; N], String> {
    let (mut bytes, digits) = ([0; N], text.trim().to_ascii_lowercase());
    hex::decode_to_slice(digits.strip_prefix("0x").unwrap_or(&digits), &mut bytes)
        .map_err(|_| format!("{text:?} is not {} hex digits", 2 * N))?;
    Ok(bytes)
}

pub(crate) fn parse_commit(text: &str) -> Result<Commit, String> {
    serde_json::from_value(text.to_lowercase().into())
        .map_err(|_| "expected memory, disk or ledger".into())
}

/// A volume's or a node's name, which becomes part of paths and ledger labels.
pub(crate) fn parse_name(text: &str) -> Result<String, String> {
    let allowed = |c: char| c.is_alphanumeric() || matches!(c, '-' | '_' | '.');
    if text.len() <= MAX_NAME_BYTES
        && text.starts_with(char::is_alphanumeric)
        && text.chars().all(allowed)
    {
        return Ok(text.to_owned());
    }
    Err(format!(
        "{text:?} is not a name; use up to {MAX_NAME_BYTES} letters, digits, '-', '_' and '.', and begin with a letter or digit"
    ))
}

pub(crate) fn parse_address(text: &str) -> Result<String, String> {
    let is_host = |host: &str| match host.strip_prefix('[').and_then(|host| host.strip_suffix(']'))
    {
        Some(host) => host.parse::<std::net::Ipv6Addr>().is_ok(),
        None => {
            (1..=253).contains(&host.len())
                && host.chars().all(|c| c.is_ascii_alphanumeric() || matches!(c, '-' | '_' | '.'))
        }
    };
    match text.trim().rsplit_once(':') {
        Some((host, port)) if is_host(host) && port.parse::<std::num::NonZeroU16>().is_ok() => {
            Ok(text.trim().to_owned())
        }
        _ => Err(format!("{text:?} is not HOST:PORT, such as 10.0.0.1:7400 or [fd00::1]:7400")),
    }
}

pub(crate) fn host(address: &str) -> &str {
    address.rsplit_once(':').map_or(address, |(host, _)| host.trim_matches(['[', ']']))
}

pub(crate) fn parse_node(text: &str) -> Result<(String, String), String> {
    let (name, address) = text.split_once('=').ok_or("expected NAME=HOST:PORT")?;
    Ok((parse_name(name.trim())?, parse_address(address)?))
}

/// Host names ignore letter case, so node names do.
pub(crate) fn same_name(a: &str, b: &str) -> bool {
    a.to_lowercase() == b.to_lowercase()
}

/// Fails if two nodes share a name or an address.
pub(crate) fn check_distinct(nodes: &[(String, String)]) -> Result<(), String> {
    for (nth, (name, address)) in nodes.iter().enumerate() {
        if let Some((other, _)) = nodes[..nth]
            .iter()
            .find(|other| same_name(&other.0, name) || same_name(&other.1, address))
        {
            return Err(format!("nodes {other:?} and {name:?} share a name or an address"));
        }
    }
    Ok(())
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

    #[test]
    fn names_cannot_leave_their_folder() {
        for text in ["", "..", "../x", "a/b", "-a", "a b", "a@b", "a\n"] {
            assert!(parse_name(text).is_err(), "{text}");
        }
        assert!(parse_name("db-1.eu_west").is_ok());
    }

    #[test]
    fn addresses_need_a_host_and_a_port() {
        for text in ["a:1", "10.0.0.1:7400", "[fd00::1]:7400"] {
            assert_eq!(parse_address(text).as_deref(), Ok(text));
        }
        for text in ["a", ":1", "a:0", "a:65536", "fd00::1:7400", "a b:1"] {
            assert!(parse_address(text).is_err(), "{text}");
        }
    }
}
