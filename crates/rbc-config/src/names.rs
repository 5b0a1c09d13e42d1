//! Names and addresses as people write them.

const MAX_NAME_BYTES: usize = 63;

/// A volume's or a node's name, which becomes part of paths and ledger labels.
pub fn parse_name(text: &str) -> Result<String, String> {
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

pub fn parse_address(text: &str) -> Result<String, String> {
    let is_machine = |machine: &str| match machine
        .strip_prefix('[')
        .and_then(|machine| machine.strip_suffix(']'))
    {
        Some(machine) => machine.parse::<std::net::Ipv6Addr>().is_ok(),
        None => {
            (1..=253).contains(&machine.len())
                // As DNS demands, which also keeps a key from being sent to a resolver.
                && machine.split('.').all(|label| label.len() <= MAX_NAME_BYTES)
                && machine.chars().all(|c| c.is_ascii_alphanumeric() || matches!(c, '-' | '_' | '.'))
        }
    };
    match text.trim().rsplit_once(':') {
        Some((machine, port))
            if is_machine(machine) && port.parse::<std::num::NonZeroU16>().is_ok() =>
        {
            Ok(text.trim().to_owned())
        }
        _ => Err(format!("{text:?} is not HOST:PORT, such as 10.0.0.1:7400 or [fd00::1]:7400")),
    }
}

pub(crate) fn machine(address: &str) -> &str {
    address.rsplit_once(':').map_or(address, |(machine, _)| machine.trim_matches(['[', ']']))
}

pub(crate) fn is_loopback(address: &str) -> bool {
    let machine = machine(address);
    same_name(machine, "localhost")
        || machine.parse::<std::net::IpAddr>().is_ok_and(|ip| ip.is_loopback())
}

pub fn parse_node(text: &str) -> Result<(String, String), String> {
    let (name, address) = text.split_once('=').ok_or("expected NAME=HOST:PORT")?;
    Ok((parse_name(name.trim())?, parse_address(address)?))
}

/// Machines' names ignore letter case, so nodes' names must differ by more.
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
