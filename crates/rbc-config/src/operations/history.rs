//! Reading a volume's history.

use rbc_node::Chronicle;

use crate::access::Access;
use crate::blocking::block_on;
use crate::config::Config;
use crate::key;

pub fn history(config: &Config) -> anyhow::Result<Chronicle> {
    let (access, keys) = (Access::read(config)?, key::require(config)?.keys);
    block_on(async { Ok(Chronicle::read(&access.slot(keys)?).await?) })
}
