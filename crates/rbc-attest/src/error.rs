//! Why there is no evidence, or why it was refused.

use std::fmt;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum AttestError {
    #[error("the report fails the {0} check: {1}")]
    Refused(Check, String),
    /// The report may well be good.
    #[error("a certificate is missing: {0}")]
    MissingCertificate(String),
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
    Debug,
    MigrationAgent,
    MinimumTcb,
    Vmpl,
    HostData,
    Measurement,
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
        f.write_str(match self {
            Self::Format => "format",
            Self::Signature => "signature",
            Self::Chain => "chain",
            Self::Dates => "dates",
            Self::Chip => "chip id",
            Self::Tcb => "TCB",
            Self::Debug => "debug",
            Self::MigrationAgent => "migration agent",
            Self::MinimumTcb => "minimum TCB",
            Self::Vmpl => "VMPL",
            Self::HostData => "HOST_DATA",
            Self::Measurement => "measurement",
            Self::Binding => "binding",
            Self::Configuration => "configuration",
        })
    }
}
