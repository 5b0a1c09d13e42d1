//! Why there is no evidence, or why it was refused.

use std::fmt;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum AttestError {
    #[error("the report fails the {0} check: {1}")]
    Refused(Check, String),
    /// The report may well be good.
    #[error("a certificate is missing: {0}")]
    MissingCertificate(String),
    /// The same.
    #[error("Intel's collateral is missing: {0}")]
    MissingCollateral(String),
    /// All else has passed.
    #[error("the report fails the configuration check: none has been measured since the boot")]
    Unmeasured,
    #[error("{0}")]
    Unavailable(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Check {
    Format,
    Signature,
    Chain,
    Dates,
    Chip,
    Tcb,
    Quote,
    Debug,
    MigrationAgent,
    Attributes,
    MinimumTcb,
    Machine,
    Protections,
    Vmpl,
    HostData,
    Measurement,
    Claims,
    TpmQuote,
    Pcrs,
    Paravisor,
    Image,
    Binding,
    Configuration,
}

impl Check {
    pub(crate) fn fails(self, why: impl Into<String>) -> AttestError {
        AttestError::Refused(self, why.into())
    }

    pub(crate) fn require(
        self,
        holds: bool,
        why: impl FnOnce() -> String,
    ) -> Result<(), AttestError> {
        if holds { Ok(()) } else { Err(self.fails(why())) }
    }
}

impl fmt::Display for Check {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Format => "format",
            Self::Signature => "signature",
            Self::Chain => "chain",
            Self::Dates => "dates",
            Self::Chip => "chip id",
            Self::Tcb => "TCB",
            Self::Quote => "quote",
            Self::Debug => "debug",
            Self::MigrationAgent => "migration agent",
            Self::Attributes => "attributes",
            Self::MinimumTcb => "minimum TCB",
            Self::Machine => "machine",
            Self::Protections => "protections",
            Self::Vmpl => "VMPL",
            Self::HostData => "HOST_DATA",
            Self::Measurement => "measurement",
            Self::Claims => "claims",
            Self::TpmQuote => "TPM quote",
            Self::Pcrs => "PCRs",
            Self::Paravisor => "paravisor",
            Self::Image => "image",
            Self::Binding => "binding",
            Self::Configuration => "configuration",
        })
    }
}

/// Something at `place` has failed, on the way to this machine's evidence.
pub(crate) fn no_report(place: impl AsRef<std::path::Path>, why: impl ToString) -> AttestError {
    let (place, why) = (place.as_ref().display(), why.to_string());
    AttestError::Unavailable(format!("cannot get a report from {place}: {why}"))
}
