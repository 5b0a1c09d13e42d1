//! A policy as a person would write it.

use std::fmt::Display;

use rbc_attest::{Generation, Policy, Tcb};

/// The `[attestation]` table, without test roots.
pub fn policy_table(policy: &Policy) -> String {
    let (pins, snp) = (policy.pins.clone().unwrap_or_default(), &policy.snp);
    let mut lines = vec!["[attestation]".to_owned()];
    lines.extend(list("measurements", pins.measurements.iter().map(hex::encode)));
    lines.extend(pins.vmpl.filter(|vmpl| *vmpl != 0).map(|vmpl| format!("vmpl = {vmpl}")));
    lines.extend(list("host_data", pins.host_data.iter().map(hex::encode)));
    lines.extend(list("paravisors", pins.paravisors.iter().map(hex::encode)));
    lines.extend(list("paravisor_signers", pins.paravisor_signers.iter().map(hex::encode)));
    lines.extend(floor_lines(policy));
    lines.extend(list("chips", snp.chips.iter().map(hex::encode)));
    lines.extend(list("vlek_providers", &snp.providers));
    lines.extend(list("protections", &snp.protections));
    for (generation, vector) in &snp.mitigations {
        let bits = Vec::from_iter((0..64).filter(|bit| vector >> bit & 1 == 1));
        lines.push(format!("mitigations.{} = {bits:?}", name(*generation)));
    }
    for image in &pins.azure {
        lines.push("\n[[attestation.azure]]".into());
        lines.extend(image.0.iter().map(|(number, value)| pin(format!("pcr{number}"), value)));
    }
    for image in &pins.tdx {
        lines.push("\n[[attestation.tdx]]".into());
        lines.extend(image.named().map(|(name, value)| pin(name, &value)));
    }
    lines.join("\n")
}

/// Those for `min_tcb`.
pub fn floor_lines(policy: &Policy) -> Vec<String> {
    let Some(floors) = &policy.snp.minimum_tcb else { return vec!["min_tcb = \"any\"".into()] };
    let snp = floors.iter().map(|(generation, Tcb { fmc, bootloader, tee, snp, microcode })| {
        let fmc = Some(format!("fmc = {fmc}, ")).filter(|_| *generation == Generation::Turin);
        format!(
            "min_tcb.{} = {{ {}bootloader = {bootloader}, tee = {tee}, snp = {snp}, microcode = {microcode} }}",
            name(*generation),
            fmc.unwrap_or_default()
        )
    });
    let tdx = policy.tdx.iter().map(|floor| {
        let allow = list(", allow", &floor.allow).unwrap_or_default();
        format!("min_tcb.tdx = {{ evaluation = {}{allow} }}", floor.evaluation)
    });
    snp.chain(tdx).collect()
}

fn name(generation: Generation) -> String {
    generation.to_string().to_lowercase()
}

fn pin(name: impl Display, value: &[u8]) -> String {
    format!("{name} = \"{}\"", hex::encode(value))
}

fn list(name: &str, values: impl IntoIterator<Item: ToString>) -> Option<String> {
    let values = Vec::from_iter(values.into_iter().map(|value| value.to_string()));
    (!values.is_empty()).then(|| format!("{name} = {}", toml::Value::from(values)))
}
