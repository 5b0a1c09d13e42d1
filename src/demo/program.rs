//! Other programs that the demo needs.

use anyhow::{Context, ensure};

/// Runs a program to its end.
pub(super) fn run_program(command: &mut std::process::Command) -> anyhow::Result<()> {
    let name = command.get_program().display().to_string();
    let output = command.output().with_context(|| format!("cannot run {name}"))?;
    ensure!(
        output.status.success(),
        "{name} failed: {}",
        String::from_utf8_lossy(&output.stderr).trim_end()
    );
    Ok(())
}
