//! The application, which knows nothing of rollbacks.

use std::collections::BTreeMap;

use borsh::{BorshDeserialize, BorshSerialize};
use rbc_lcm::Application;

#[derive(Default, BorshSerialize, BorshDeserialize)]
pub(crate) struct Table(pub(crate) BTreeMap<String, String>);

#[derive(BorshSerialize, BorshDeserialize)]
pub(crate) enum Operation {
    /// The result is the value, which is empty until it is set.
    Get(String),
    Put(String, String),
}

impl Application for Table {
    fn execute(&mut self, operation: &[u8]) -> Vec<u8> {
        match borsh::from_slice(operation) {
            Ok(Operation::Get(key)) => self.0.get(&key).cloned().unwrap_or_default().into(),
            Ok(Operation::Put(key, value)) => {
                self.0.insert(key, value);
                Vec::new()
            }
            Err(_) => Vec::new(),
        }
    }
}
