//! The key, the ledger, the disk and the other nodes of one volume.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use rbc_attest::AttestError;
use rbc_crypto::Keys;
use rbc_daemon::{DaemonStatus, Engine, try_disk};
use rbc_endorser::Voucher;
use rbc_node::Network;
use rbc_recovery::{NodeEntry, Record};
use rbc_transport::{Credentials, GrpcNetwork, ProcessKey, TlsError};

use super::finding::{Finding, Verdict};
use super::{atomic_writes, exposure};
use crate::access::Access;
use crate::attester::attester;
use crate::config::Config;
use crate::error::CommandError;
use crate::exposure::{ETCD_KEY_REMEDY, KEY_REMEDY, LedgerProbe, MACHINE_KEY_DANGER, etcd_secrets};
use crate::nimble::ledger::NimbleLedger;
use crate::nimble::survey::Health;
use crate::target::Target;
use crate::url::BackendUrl;
use crate::{key, places};

const NO_KEY: &str = "this needs the key, or a running node that has it";

/// What can be said before there is a volume.
pub(super) async fn examine_without(disk: Option<&Path>) -> Vec<Finding> {
    let mut findings = Vec::new();
    if let Some(disk) = disk {
        findings.push(check_disk(disk, Engine::Auto, None, None).await);
        findings.extend(atomic_writes::check(disk));
    }
    let none = format!(
        "there is none in {}; run `rbc init`, or use --config",
        places::searched_in_words()
    );
    findings.push(Verdict::Skipped.on("volume", none));
    findings
}

pub(super) async fn examine(target: &Target, disk: Option<&Path>) -> Vec<Finding> {
    let (config, running) = (&target.config, target.status());
    let namesake =
        running.as_ref().err().filter(|error| matches!(error, CommandError::OtherVolume(_)));
    let mut findings = Vec::from_iter(namesake.map(|error| Verdict::Failed.on("node", error)));
    let running = running.ok();
    let keys = check_key(config, running.as_ref(), &mut findings);
    let ledger = match Access::read(config) {
        Ok(ledger) => ledger,
        Err(error) => {
            findings.push(Verdict::Failed.on("ledger", error));
            return findings;
        }
    };
    let process = check_attestation(config, &ledger, &mut findings);
    let record = check_ledger(&ledger, keys.clone(), running.as_ref(), &mut findings).await;
    match ledger.url.nimble {
        Some(_) => findings.extend(check_endorsers(&ledger, keys.as_deref()).await),
        None => {
            let probe = keys.as_ref().and_then(|keys| LedgerProbe::new(&ledger, keys).ok());
            findings.push(exposure::ledger_place(config, probe).await);
        }
    }
    if let Some(record) = record.as_ref().filter(|record| !record.has_node(&target.node)) {
        let (node, names) =
            (&target.node, Vec::from_iter(record.nodes.iter().map(|node| &node.name)));
        let detail = format!("the volume has no node {node:?}, only {names:?}; use --node");
        findings.push(Verdict::Failed.on("node", detail));
    }

    let in_use = running.as_ref().map(|status| status.disk.as_path());
    let is_in_use = |disk: &Path| running.as_ref().is_some_and(|status| status.runs_on(disk));
    let disk = target.disk(disk.or(in_use));
    findings.push(match &disk {
        Ok(disk) if is_in_use(disk) => {
            Verdict::Ok.on("disk", format!("this node runs on {}", disk.display()))
        }
        Ok(disk) => {
            let blocks = record.as_ref().and_then(|record| record.blocks);
            check_disk(disk, config.io, blocks, keys.as_deref()).await
        }
        Err(error) => Verdict::Skipped.on("disk", error),
    });
    findings.extend(disk.ok().and_then(|disk| atomic_writes::check(&disk)));
    let nodes = record.iter().flat_map(|record| &record.nodes);
    let overruled = nodes.filter_map(|node| node.overrules(&config.nodes));
    findings.extend(overruled.map(|why| Verdict::Warning.on("address", why)));
    let ignored = config.ignored(record.as_deref());
    findings.extend(ignored.into_iter().map(|why| Verdict::Warning.on("settings", why)));

    match (running.filter(|status| !status.node.nodes.is_empty()), keys.zip(process)) {
        (Some(status), _) => findings.extend(reported_nodes(&status)),
        (None, Some((keys, process))) => match Credentials::new(&keys, &target.node, &process) {
            Ok(credentials) => findings.extend(probe_peers(target, credentials, record).await),
            Err(error) => findings.push(Verdict::Failed.on("peers", error)),
        },
        (None, None) => findings.push(Verdict::Skipped.on("peers", NO_KEY)),
    }
    findings
}

fn check_key(
    config: &Config,
    running: Option<&DaemonStatus>,
    findings: &mut Vec<Finding>,
) -> Option<Arc<Keys>> {
    // A service's credential or key command is out of this command's sight.
    let node_has_it = running.is_some_and(|status| status.node.has_tried_ledger());
    let key = if node_has_it { key::find(config) } else { key::for_node(config) };
    findings.push(match &key {
        Ok(Some(_)) => Verdict::Ok.on("key", "it is the one that the configuration pins"),
        Ok(None) if node_has_it => {
            Verdict::Ok.on("key", "it is in no file, and the running node has it")
        }
        Ok(None) => Verdict::Ok.on("key", "it is not on this machine, and comes by attestation"),
        Err(error) => Verdict::Failed.on("key", error),
    });
    let own = config.key_places().find(|file| file.exists());
    let own = own.map(|file| (file, KEY_REMEDY));
    let etcd = etcd_secrets(config).map(|file| (file, ETCD_KEY_REMEDY));
    for (file, remedy) in own.into_iter().chain(etcd) {
        findings.extend([exposure::key_permissions(&file), exposure::key_place(&file, remedy)]);
    }
    Some(key.ok()??.keys)
}

fn check_attestation(
    config: &Config,
    ledger: &Access,
    findings: &mut Vec<Finding>,
) -> Option<ProcessKey> {
    let attested = attester(config, ledger)
        .and_then(|attester| Ok((attester.clone(), ProcessKey::new(attester)?)));
    findings.extend(match &attested {
        Ok((None, _)) => None,
        Ok((_, ProcessKey { warning: Some(warning), .. })) => {
            Some(Verdict::Warning.on("attestation", warning))
        }
        Ok((Some(attester), _)) if attester.is_hardware() => {
            Some(Verdict::Ok.on("attestation", "this machine's report passes the policy"))
        }
        Ok(_) => Some(Verdict::Warning.on(
            "attestation",
            "the policy trusts a test root, so no hardware vouches for a node; remove test_root",
        )),
        // Measuring would commit the guest to this configuration.
        Err(error)
            if matches!(error.downcast_ref(), Some(TlsError::Attest(AttestError::Unmeasured))) =>
        {
            Some(Verdict::Ok.on(
                "attestation",
                "this machine passes the policy, and the node will measure its configuration",
            ))
        }
        Err(error) => Some(Verdict::Failed.on("attestation", error)),
    });
    Some(attested.ok()?.1)
}

async fn check_ledger(
    ledger: &Access,
    keys: Option<Arc<Keys>>,
    running: Option<&DaemonStatus>,
    findings: &mut Vec<Finding>,
) -> Option<Arc<Record>> {
    let seen = running.map(|status| &status.node).filter(|status| status.has_tried_ledger());
    let read = match (keys, seen) {
        (Some(keys), _) => {
            let read = async {
                let register = ledger.register(keys.clone()).await?;
                register.try_append(Duration::ZERO).await?;
                let backend = ledger.backend(Some(&keys))?;
                if matches!(ledger.url.backend, BackendUrl::Bucket(_)) {
                    findings.push(match backend.try_conditions().await {
                        Ok(()) => Verdict::Ok
                            .on("conditions", "of rival writes to the bucket, one has won"),
                        Err(error) => Verdict::Failed.on("conditions", error),
                    });
                }
                let refusal = backend.try_compaction().await;
                findings.extend(refusal.map(|why| Verdict::Warning.on("compaction", why)));
                Ok(Some(register.record()))
            };
            read.await
        }
        (None, Some(seen)) => {
            seen.ledger_error.clone().map_or(Ok(None), |why| Err(anyhow::anyhow!(why)))
        }
        (None, None) => {
            findings.push(Verdict::Skipped.on("ledger", NO_KEY));
            return None;
        }
    };
    findings.push(match &read {
        Ok(_) => Verdict::Ok.on("ledger", "it answers with this volume's record"),
        Err(error) => Verdict::Failed
            .on("ledger", format!("{error:#}. Check that it runs, and the way to it")),
    });
    read.ok()?
}

async fn check_endorsers(ledger: &Access, keys: Option<&Keys>) -> Vec<Finding> {
    let survey = async { anyhow::Ok(NimbleLedger::open(ledger, keys)?.survey().await?) };
    let survey = match survey.await {
        Ok(survey) => survey,
        // The back end may admit only those who have the key.
        Err(error) if keys.is_none() => return vec![Verdict::Skipped.on("endorsers", error)],
        Err(error) => return vec![Verdict::Failed.on("endorsers", error)],
    };
    let verdict = match survey.state {
        Health::Healthy => Verdict::Ok,
        Health::Degraded | Health::Replacing => Verdict::Warning,
        Health::Unavailable => Verdict::Failed,
    };
    let remedy = "run them in confidential VMs, and use `rbc ledger refound --policy`";
    let place = match survey.voucher {
        _ if survey.is_exposed => Verdict::Warning.on("ledger place", MACHINE_KEY_DANGER),
        Voucher::Hardware => Verdict::Ok.on("ledger place", survey.vouching()),
        _ => Verdict::Warning.on("ledger place", format!("{}; {remedy}", survey.vouching())),
    };
    vec![verdict.on("endorsers", survey.verdict()), place]
}

async fn check_disk(
    disk: &Path,
    engine: Engine,
    blocks: Option<u64>,
    keys: Option<&Keys>,
) -> Finding {
    match try_disk(disk, engine, blocks, keys).await {
        Ok(()) => Verdict::Ok
            .on("disk", format!("{} is free, large enough, and blank or rbc's", disk.display())),
        Err(error) => Verdict::Failed.on("disk", error),
    }
}

fn reported_nodes(status: &DaemonStatus) -> impl Iterator<Item = Finding> {
    let peers = status.node.nodes.iter().filter(|node| node.name != status.node.node);
    peers.map(|node| match &node.problem {
        None => Verdict::Ok.on("peer", format!("{} has a complete copy", node.name)),
        Some(problem) => troubled_peer(&node.name, problem),
    })
}

async fn probe_peers(
    Target { config, node, .. }: &Target,
    credentials: Credentials,
    record: Option<Arc<Record>>,
) -> Vec<Finding> {
    let configured = config.nodes.keys().map(|name| NodeEntry::named(name));
    let nodes = record.map_or_else(|| configured.collect(), |record| record.nodes.clone());
    let network = &GrpcNetwork::new(credentials, config.nodes.clone(), config.timeout());
    let probes = nodes.iter().filter(|other| other.name != *node).map(|other| async move {
        match network.peer(other).probe().await {
            Ok(_) => Verdict::Ok.on("peer", format!("{} answers, and has the key", other.name)),
            Err(error) => troubled_peer(&other.name, &error.to_string()),
        }
    });
    join_all(probes).await
}

/// Only a warning, because one node is always the first to start.
fn troubled_peer(name: &str, problem: &str) -> Finding {
    let remedy = "start it and open its port, or see `rbc status` there";
    Verdict::Warning.on("peer", format!("{name}: {problem}; {remedy}"))
}
