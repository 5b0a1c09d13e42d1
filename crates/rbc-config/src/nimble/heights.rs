//! How far the store has each ledger, beside what surviving endorsers remember.

use std::collections::{BTreeMap, BTreeSet};

use rbc_endorser::{Label, State};
use rbc_nimble::Salvage;
use rbc_node::SEGMENT_PREFIX;

use crate::config::Config;
use crate::places::installed_configurations;

pub struct Heights {
    /// Those that are behind come first. Segments of histories are left out unless they are.
    pub ledgers: Vec<Height>,
    /// The addresses of the endorsers that still remember this instance.
    pub survivors: Vec<String>,
}

pub struct Height {
    /// A volume's name or id, or else the label.
    pub name: String,
    /// Zero if the store lacks it.
    pub stored: u64,
    /// An endorser that has signed for a later entry, and that entry's number.
    pub later: Option<(String, u64)>,
}

impl Heights {
    pub(super) fn new(salvage: &Salvage, remembered: &[(String, State)]) -> Self {
        let configs = installed_configurations()
            .into_iter()
            .filter_map(|it| Config::find(Some(&it), None).ok());
        let names = BTreeMap::from_iter(configs.map(|it| (it.pin().volume.to_string(), it.name)));
        let states = remembered.iter().map(|(_, state)| state).chain([&salvage.state]);
        let describe = |label: &Label| {
            let stored = salvage.state.get(label).map_or(0, |tail| tail.height);
            let known = remembered
                .iter()
                .filter_map(|(at, state)| Some((at.clone(), state.get(label)?.height)));
            let later =
                known.max_by_key(|(_, height)| *height).filter(|(_, height)| *height > stored);
            let beginning = salvage.beginnings.get(label).map_or(&[][..], Vec::as_slice);
            let name = match volume_in(beginning) {
                _ if beginning.starts_with(SEGMENT_PREFIX) && later.is_none() => return None,
                Some(id) => match names.get(&id) {
                    Some(name) => format!("volume {name} ({id})"),
                    None => format!("volume {id}"),
                },
                None => format!("ledger {}", hex::encode(&label.0[..16])),
            };
            Some(Height { name, stored, later })
        };
        let labels = BTreeSet::from_iter(states.flat_map(State::keys));
        let mut ledgers = Vec::from_iter(labels.into_iter().filter_map(describe));
        ledgers.sort_by(|a, b| (a.later.is_none(), &a.name).cmp(&(b.later.is_none(), &b.name)));
        Self { ledgers, survivors: remembered.iter().map(|(address, _)| address.clone()).collect() }
    }
}

/// The id in the beginning of a volume's record.
fn volume_in(beginning: &[u8]) -> Option<String> {
    let text = String::from_utf8_lossy(beginning);
    let id = text.split_once("\"volume\":\"")?.1.get(..32)?;
    id.chars().all(|it| it.is_ascii_hexdigit()).then(|| id.to_owned())
}
