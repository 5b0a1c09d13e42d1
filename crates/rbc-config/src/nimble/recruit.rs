//! Deciding that keys are those of true endorsers, and the operator's key that then says so.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, bail};
use futures::future::try_join_all;
use rbc_attest::Attester;
use rbc_endorser::{Keeping, MAX_MEMBERS, MachineProof, SecretKey, Voucher, Warrant};
use rbc_nimble::{Candidate, Network, Panel, Recruits};

use crate::error::usage;
use crate::names::{is_loopback, machine};
use crate::{key_file, policy};

/// The endorsers that the operator wants, and what vouches for them.
pub struct Recruiting {
    /// Addresses, each with the key that it must offer or that its machine must have, if one is named.
    pub endorsers: Vec<(Option<[u8; 32]>, String)>,
    /// The operator's.
    pub key: Option<PathBuf>,
    pub policy: Option<PathBuf>,
    /// Accept whichever keys answer.
    pub vouch: bool,
    /// Let endorsers that pass the policy come back by themselves, although they have not so far.
    pub rejoin: bool,
    /// Go on although the ledger would survive fewer losses.
    pub force: bool,
    /// Is told of a weakness that is no reason to stop.
    pub warn: fn(&str),
}

impl Recruiting {
    /// They are to follow `present`, and must be vouched for as well as it was.
    pub(super) async fn recruit(
        &self,
        network: &dyn Network,
        present: Option<&Panel>,
    ) -> anyhow::Result<Recruits> {
        let attester = self.policy.as_deref().map(policy::for_endorsers).transpose()?;
        let voucher = match &attester {
            None => Voucher::Operator,
            Some(attester) if attester.is_hardware() => Voucher::Hardware,
            Some(_) => Voucher::TestRoot,
        };
        if present.is_some_and(|present| voucher < present.mandate.view.voucher) {
            return Err(usage(
                "the present endorsers are attested, so the new ones must be too; give --policy",
            ));
        }
        let mut wanted = self.endorsers.clone();
        if let Some(present) = present.filter(|_| wanted.is_empty()) {
            // The back end chooses these addresses. A report proves a key wherever it answers.
            if attester.is_none() {
                return Err(usage(
                    "name each new endorser with --endorser, from your own records, or give --policy; the present addresses come from the store, which the host can change",
                ));
            }
            wanted.extend(present.addresses.iter().map(|address| (None, address.clone())));
        }
        if !(1..=MAX_MEMBERS).contains(&wanted.len()) {
            return Err(usage(format!(
                "give --endorser 1 to {MAX_MEMBERS} times; 3 survive the loss of one"
            )));
        }

        let addresses = Vec::from_iter(wanted.iter().map(|(_, address)| address.clone()));
        if let Some(weakness) = weakness(&addresses, present).filter(|_| !self.force) {
            return Err(usage(format!("{weakness}, or use --force")));
        }

        let calls = wanted.iter().map(|(_, address)| Candidate::at(network, address));
        let candidates = try_join_all(calls).await.context("every new endorser must be running")?;
        let mut unchecked = String::new();
        for (nth, ((named, address), Candidate { key, evidence, .. })) in
            wanted.iter().zip(&candidates).enumerate()
        {
            let shown = hex::encode(key.0);
            let machine = evidence.as_ref().and_then(|it| MachineProof::read(it, *key));
            let is_meant = |named: [u8; 32]| {
                named == key.0 || machine.as_ref().is_some_and(|it| it.machine.0 == named)
            };
            if let Some(twin) = candidates[..nth].iter().find(|other| other.key == *key) {
                return Err(usage(format!("{} and {address} are the same endorser", twin.address)));
            } else if !named.is_none_or(is_meant) {
                bail!("endorser {address} offers the key {shown}; see the last key in its log");
            } else if let Some(attester) = &attester {
                let evidence = evidence.as_deref().filter(|_| machine.is_none());
                let evidence = evidence.ok_or_else(|| {
                    anyhow!("endorser {address} has no report; start it with --policy")
                })?;
                let stated = attester.check_evidence(evidence, &key.0);
                let stated = stated.with_context(|| format!("endorser {address} is refused"))?;
                if stated != attester.configuration {
                    bail!(
                        "endorser {address} is refused: its guest has booted to run a volume; give the endorser a guest of its own"
                    );
                }
            } else if named.is_none() && !self.vouch {
                unchecked += &format!("\n  --endorser {shown}@{address}");
            }
        }
        if !unchecked.is_empty() {
            return Err(usage(format!(
                "nothing vouches for the endorsers. Give --policy, or compare these keys with the last in each endorser's log and name them:{unchecked}"
            )));
        }
        if candidates.len() < 3 {
            (self.warn)("with fewer than 3 endorsers, one restart loses the ledger");
        }
        let warrant = self.warrant(&candidates, attester.as_ref(), present)?;
        Ok(Recruits { candidates, voucher, warrant })
    }

    /// Which endorsers may follow `candidates` without the operator.
    fn warrant(
        &self,
        candidates: &[Candidate],
        attester: Option<&Attester>,
        present: Option<&Panel>,
    ) -> anyhow::Result<Option<Warrant>> {
        let has_one = present.is_some_and(|it| it.mandate.view.ties.warrant.is_some());
        let (members, evidence): (Vec<_>, Vec<_>) =
            candidates.iter().map(|it| (it.key, it.evidence.clone().unwrap_or_default())).unzip();
        let proofs =
            members.iter().zip(&evidence).filter_map(|(key, it)| MachineProof::read(it, *key));
        let proofs = Vec::from_iter(proofs);
        let warrant = match attester {
            // Nodes of rbc 0.1.0 may still use this ledger, and could not read on.
            Some(_) if present.is_some() && !has_one && !self.rejoin => return Ok(None),
            Some(attester) => Warrant::Policy(policy::to_warrant(&attester.policy)),
            None => Warrant::Machines {
                keys: proofs.iter().map(|proof| proof.machine).collect(),
                is_exposed: proofs.iter().any(|proof| proof.keeping == Keeping::Exposed),
            },
        };
        let fleeting = proofs.iter().filter(|proof| proof.keeping == Keeping::Memory).count();
        let why = match warrant.admit(&members, &evidence, &policy::judge) {
            Ok(()) if fleeting == candidates.len() => {
                "none has --machine-key or --policy".to_owned()
            }
            Ok(()) => {
                if fleeting > 0 {
                    (self.warn)(&format!(
                        "{fleeting} endorser(s) without --machine-key will not come back by themselves"
                    ));
                }
                return Ok(Some(warrant));
            }
            Err(why) => why,
        };
        let problem =
            format!("an endorser that restarts will not come back by itself, because {why}");
        if (has_one || self.rejoin) && !self.force {
            return Err(usage(format!("{problem}; mend that, or use --force")));
        }
        (self.warn)(&format!("{problem}; run `rbc ledger replace` after each restart"));
        Ok(None)
    }

    fn key_file(&self) -> anyhow::Result<&Path> {
        let path = self.key.as_deref();
        let path = path.ok_or_else(|| usage("name the operator's key with --key FILE"))?;
        key_file::check_file_name("--key", path).map(|()| path)
    }

    /// It is kept whatever follows, because an endorser serves only the first operator it meets.
    pub(super) fn create_key_unless_there(&self) -> anyhow::Result<()> {
        key_file::create_unless_there(self.key_file()?)
    }

    /// It must be `present`'s.
    pub(super) fn operator(&self, present: Option<&Panel>) -> anyhow::Result<SecretKey> {
        let path = self.key_file()?;
        let refuse = |problem: String| {
            usage(format!(
                "the key {} {problem}; use the one from `rbc ledger init`",
                path.display()
            ))
        };
        let operator = key_file::read_secret(path).map_err(refuse)?;
        match present.is_none_or(|present| present.mandate.charter.operator == operator.public()) {
            true => Ok(operator),
            false => Err(refuse("is not this ledger's".into())),
        }
    }
}

/// Why endorsers at `addresses` are fewer than the operator can have meant, if they are.
fn weakness(addresses: &[String], present: Option<&Panel>) -> Option<String> {
    let Some(present) = present.map(|present| &present.addresses[..]) else {
        let is_a_trial = addresses.iter().all(|address| is_loopback(address));
        return (spare(addresses, machine) == 0 && !is_a_trial).then(|| {
            "the restart of one machine would lose this ledger; name at least 3 endorsers on as many machines".into()
        });
    };
    let by_process: fn(&str) -> &str = |address| address;
    [("endorsers", by_process), ("machines", machine)].into_iter().find_map(|(unit, by)| {
        let (now, then) = (spare(present, by), spare(addresses, by));
        (then < now).then(|| format!(
            "the ledger survives the loss of {now} of its {unit}, and would then survive {then}. All endorsers are replaced at once, so name those that stay too"
        ))
    })
}

/// How many groups of endorsers can be lost, the largest first, with a majority left.
fn spare(addresses: &[String], group: fn(&str) -> &str) -> usize {
    let mut groups = BTreeMap::<_, usize>::new();
    addresses
        .iter()
        .for_each(|address| *groups.entry(group(address).to_lowercase()).or_default() += 1);
    let mut sizes = Vec::from_iter(groups.into_values());
    sizes.sort_unstable();
    let mut left = addresses.len();
    let leaves_a_majority = |size: &&usize| {
        left -= **size;
        left > addresses.len() / 2
    };
    sizes.iter().rev().take_while(leaves_a_majority).count()
}
