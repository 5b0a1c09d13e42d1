//! The table's values, as people write them.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::str::FromStr;

use rbc_attest::{Generation, Pcrs, Tcb, TdxFloor, TdxImage, TdxStatus};
use serde::de::{DeserializeOwned, Error as _};
use serde::{Deserialize, Deserializer};
use toml::Value;

use crate::units::parse_hex;

const MIN_TCB_REMEDY: &str = "must name the oldest firmware to allow, as `rbc attest verify` prints it for a machine, or be \"any\", which lets firmware with known flaws have the key";
const EMPTY: &str = "an empty list allows no node; `rbc attest report` shows this machine's value";

/// `min_tcb`, with the meanings that a policy gives to `None`.
pub(super) struct Floors {
    pub(super) snp: Option<BTreeMap<Generation, Tcb>>,
    pub(super) tdx: Option<TdxFloor>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct TdxKeys {
    evaluation: u32,
    #[serde(default, deserialize_with = "words")]
    allow: BTreeSet<TdxStatus>,
}

/// Written as the numbers of the bits, as AMD's bulletins give them.
#[derive(Default, Deserialize)]
#[serde(try_from = "BTreeMap<String, Vec<u32>>")]
pub(super) struct Mitigations(pub(super) BTreeMap<Generation, u64>);

#[derive(Deserialize)]
#[serde(try_from = "BTreeMap<String, String>")]
pub(super) struct AzureImage(pub(super) Pcrs);

#[derive(Deserialize)]
#[serde(try_from = "BTreeMap<String, String>")]
pub(super) struct RawTdxImage(pub(super) TdxImage);

impl<'de> Deserialize<'de> for Floors {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let expected = || D::Error::custom(format!("min_tcb {MIN_TCB_REMEDY}"));
        // An option is what serde offers for a field that is missing.
        let value = Option::<Value>::deserialize(input)?.ok_or_else(|| {
            D::Error::custom(format!("missing field `min_tcb`; it {MIN_TCB_REMEDY}"))
        })?;
        let floors = match value {
            Value::String(word) if word.trim().eq_ignore_ascii_case("any") => {
                return Ok(Self { snp: None, tdx: Some(TdxFloor::any()) });
            }
            Value::Table(floors) if !floors.is_empty() => floors,
            _ => return Err(expected()),
        };
        let (mut snp, mut tdx) = (BTreeMap::new(), None);
        for (name, floor) in in_lower_case(floors).map_err(D::Error::custom)? {
            if floor.as_table().is_none_or(toml::Table::is_empty) {
                return Err(expected());
            } else if name == "tdx" {
                let TdxKeys { evaluation, allow } = convert::<_, D>(floor)?;
                tdx = Some(TdxFloor { evaluation, allow });
            } else {
                let unknown = |why| D::Error::custom(format!("{why}, nor tdx"));
                snp.insert(name.parse().map_err(unknown)?, convert::<_, D>(floor)?);
            }
        }
        Ok(Self { snp: Some(snp), tdx })
    }
}

impl TryFrom<BTreeMap<String, Vec<u32>>> for Mitigations {
    type Error = String;

    fn try_from(lists: BTreeMap<String, Vec<u32>>) -> Result<Self, String> {
        let vector = |(name, bits): (String, Vec<u32>)| {
            let vector = bits.iter().try_fold(0, |all, bit| Some(all | 1u64.checked_shl(*bit)?));
            Ok((name.parse()?, vector.ok_or("the bits are numbered from 0 to 63")?))
        };
        in_lower_case(lists)?.into_iter().map(vector).collect::<Result<_, String>>().map(Self)
    }
}

impl TryFrom<BTreeMap<String, String>> for AzureImage {
    type Error = String;

    fn try_from(keys: BTreeMap<String, String>) -> Result<Self, String> {
        let pin = |(name, value): (String, String)| {
            let number = (0..24).find(|number| name == format!("pcr{number}"));
            let number = number.ok_or_else(|| misplaced(&name))?;
            Ok((number, parse_hex(&value).map_err(|why| format!("{name} {why}"))?))
        };
        let image = || {
            let pcrs =
                Pcrs(in_lower_case(keys)?.into_iter().map(pin).collect::<Result<_, String>>()?);
            pcrs.flaw().map_or(Ok(Self(pcrs)), Err)
        };
        image().map_err(|why| format!("in [[attestation.azure]], {why}"))
    }
}

impl TryFrom<BTreeMap<String, String>> for RawTdxImage {
    type Error = String;

    fn try_from(keys: BTreeMap<String, String>) -> Result<Self, String> {
        let image = || {
            let mut keys = in_lower_case(keys)?;
            let mut pin = |name: &str| {
                let value = keys.remove(name).ok_or_else(|| {
                    format!("{name} is missing, so it cannot tell your image from a stranger's; `rbc attest policy` prints all four")
                })?;
                parse_hex(&value).map_err(|why| format!("{name} {why}"))
            };
            let (mrtd, rtmrs) = (pin("mrtd")?, [pin("rtmr0")?, pin("rtmr1")?, pin("rtmr2")?]);
            let image = TdxImage { mrtd, rtmrs };
            let flaw = match keys.keys().next() {
                Some(name) if name == "rtmr3" => Some(
                    "rtmr3 is for the configuration, which rbc checks itself; remove it".into(),
                ),
                Some(name) => Some(misplaced(name)),
                None => image.flaw(),
            };
            flaw.map_or(Ok(Self(image)), Err)
        };
        image().map_err(|why| format!("in [[attestation.tdx]], {why}"))
    }
}

fn misplaced(name: &str) -> String {
    format!("`{name}` is no register; the other keys of [attestation] go above this line")
}

fn in_lower_case<T>(
    keys: impl IntoIterator<Item = (String, T)>,
) -> Result<BTreeMap<String, T>, String> {
    let mut lowered = BTreeMap::new();
    for (name, value) in keys {
        if lowered.insert(name.to_ascii_lowercase(), value).is_some() {
            return Err(format!("{name:?} is given twice"));
        }
    }
    Ok(lowered)
}

fn convert<'de, T: DeserializeOwned, D: Deserializer<'de>>(value: Value) -> Result<T, D::Error> {
    T::deserialize(value).map_err(|error| D::Error::custom(error.message()))
}

/// One value, or a list.
fn list<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<Value>, D::Error> {
    Ok(match Value::deserialize(input)? {
        Value::Array(values) => values,
        one => vec![one],
    })
}

pub(super) fn images<'de, T: DeserializeOwned, D: Deserializer<'de>>(
    input: D,
) -> Result<Vec<T>, D::Error> {
    list(input)?.into_iter().map(convert::<T, D>).collect()
}

pub(super) fn words<'de, T: FromStr<Err: Display> + Ord, D: Deserializer<'de>>(
    input: D,
) -> Result<BTreeSet<T>, D::Error> {
    let word = |value: &Value| {
        let text = value.as_str().ok_or_else(|| D::Error::custom("expected text in quotes"))?;
        text.trim().parse().map_err(D::Error::custom)
    };
    list(input)?.iter().map(word).collect()
}

/// At least one.
pub(super) fn word_set<'de, D: Deserializer<'de>>(input: D) -> Result<BTreeSet<String>, D::Error> {
    Some(words(input)?).filter(|set| !set.is_empty()).ok_or_else(|| D::Error::custom(EMPTY))
}

/// The same.
pub(super) fn hex_set<'de, const N: usize, D: Deserializer<'de>>(
    input: D,
) -> Result<BTreeSet<[u8; N]>, D::Error> {
    word_set(input)?.iter().map(|text| parse_hex(text).map_err(D::Error::custom)).collect()
}

pub(super) fn vmpl<'de, D: Deserializer<'de>>(input: D) -> Result<u32, D::Error> {
    let vmpl = u32::deserialize(input)?;
    if vmpl <= 3 { Ok(vmpl) } else { Err(D::Error::custom("it must be from 0 to 3")) }
}

pub(super) fn metadata_url<'de, D: Deserializer<'de>>(
    input: D,
) -> Result<Option<String>, D::Error> {
    parse_metadata_url(&String::deserialize(input)?).map(Some).map_err(D::Error::custom)
}

pub fn parse_metadata_url(text: &str) -> Result<String, String> {
    let url = text.trim().trim_end_matches('/').to_ascii_lowercase();
    let is_plain = |c: char| c.is_ascii_alphanumeric() || ".-:[]".contains(c);
    match url.strip_prefix("http://") {
        Some(place) if !place.is_empty() && place.chars().all(is_plain) => Ok(url),
        _ => Err("it must be http://HOST or http://HOST:PORT, with no path".into()),
    }
}
