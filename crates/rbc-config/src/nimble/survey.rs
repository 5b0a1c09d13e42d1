//! How a Nimble ledger is doing, for `rbc ledger status` and `rbc doctor`.

use rbc_endorser::{Voucher, Warrant};
use rbc_ledger::LedgerError;
use rbc_nimble::{Coordinator, Roster};
use serde::Serialize;

#[derive(Serialize)]
pub struct Survey {
    pub identity: String,
    pub view: u64,
    pub state: Health,
    /// `hardware`, `test-root` or `operator`.
    vouched_by: &'static str,
    #[serde(skip)]
    pub(crate) voucher: Voucher,
    /// The public key, for `rbc endorser --operator`.
    pub operator: String,
    /// `machine-keys` or `policy`, if endorsers that restart come back by themselves.
    pub rejoin_by: Option<&'static str>,
    /// Whether any two majorities share two endorsers, so that one of those may lie.
    pub survives_break_in: bool,
    /// Those that may have a seat.
    pub machine_keys: Vec<String>,
    #[serde(skip)]
    pub(crate) is_exposed: bool,
    /// The identities that it was founded anew from, each by an operator's consent.
    pub refounded_from: Vec<String>,
    pub endorsers: Vec<EndorserState>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Health {
    Healthy,
    Degraded,
    Replacing,
    Unavailable,
}

#[derive(Serialize)]
pub struct EndorserState {
    pub address: String,
    key: String,
    pub problem: Option<String>,
}

impl Survey {
    pub(crate) async fn take(coordinator: &Coordinator) -> Result<Self, LedgerError> {
        let (Roster { current, next, lineage, .. }, failures) = coordinator.survey().await?;
        let (charter, view) = (current.mandate.charter, current.mandate.view);
        let alive = failures.iter().filter(|failure| failure.is_none()).count();
        let members = current.addresses.into_iter().zip(&view.members).zip(failures);
        let (rejoin_by, machine_keys, is_exposed) = match lineage.map(|lineage| lineage.warrant) {
            Some(Warrant::Machines { keys, is_exposed }) => {
                (Some("machine-keys"), keys, is_exposed)
            }
            Some(Warrant::Policy(_)) => (Some("policy"), Vec::new(), false),
            None => (None, Vec::new(), false),
        };
        Ok(Self {
            operator: hex::encode(charter.operator.0),
            rejoin_by,
            survives_break_in: 2 * view.majority() >= view.members.len() + 2,
            machine_keys: machine_keys.iter().map(|key| hex::encode(key.0)).collect(),
            is_exposed,
            identity: hex::encode(charter.identity()),
            view: view.number,
            state: match next {
                Some(_) => Health::Replacing,
                None if alive == view.members.len() => Health::Healthy,
                None if alive >= view.majority() => Health::Degraded,
                None => Health::Unavailable,
            },
            vouched_by: match view.voucher {
                Voucher::Hardware => "hardware",
                Voucher::TestRoot => "test-root",
                Voucher::Operator => "operator",
            },
            voucher: view.voucher,
            refounded_from: charter.forebears.iter().map(hex::encode).collect(),
            endorsers: members
                .map(|((address, key), failure)| EndorserState {
                    address,
                    key: hex::encode(key.0),
                    problem: failure.map(|failure| failure.to_string()),
                })
                .collect(),
        })
    }

    /// The state, and what to do about it.
    pub fn verdict(&self) -> String {
        let alive = self.endorsers.iter().filter(|member| member.problem.is_none()).count();
        let advice = match self.state {
            Health::Healthy => "",
            Health::Degraded if self.rejoin_by.is_some() => {
                "; start the others. Any running node then brings them back, and so does `rbc ledger replace --resume`"
            }
            Health::Degraded => "; run `rbc ledger replace` before another is lost",
            Health::Replacing => {
                "; a replacement is under way, which `rbc ledger replace --resume` finishes"
            }
            Health::Unavailable => {
                "; reconnect the others or, if they have restarted, see `rbc ledger refound`"
            }
        };
        format!("{alive} of {} endorsers are alive{advice}", self.endorsers.len())
    }

    pub fn vouching(&self) -> &'static str {
        match self.voucher {
            Voucher::Hardware => "the endorsers have shown evidence from their hardware",
            Voucher::TestRoot => {
                "the endorsers are not hardware-attested: their policy, or an earlier one, trusts a test root"
            }
            Voucher::Operator => {
                "the endorsers are not attested: only the operator vouches for their keys, or for those of an earlier view"
            }
        }
    }
}
