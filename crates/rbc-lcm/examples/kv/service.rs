//! The table behind LCM, with its state in a file.

use std::path::PathBuf;

use rbc_lcm::Server;

use crate::table::Table;
use crate::{files, tcp};

pub(crate) fn protected(mut server: Server<Table>, state: PathBuf) -> impl tcp::Service {
    move |requests: Vec<Vec<u8>>| {
        let replies = server.process(requests, |sealed| files::replace(&state, sealed))?;
        Ok(replies.into_iter().map(Result::ok).collect())
    }
}
