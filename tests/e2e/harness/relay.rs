//! A link between two nodes that can lose what is sent on it.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::own_address;

pub(crate) struct Relay {
    pub(crate) address: String,
    is_cut: Arc<AtomicBool>,
}

impl Relay {
    pub(crate) fn to(target: &str) -> Self {
        let listener = TcpListener::bind((own_address(), 7400)).unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let (is_cut, target) = (Arc::new(AtomicBool::new(false)), target.to_owned());
        let link = Arc::downgrade(&is_cut);
        std::thread::spawn(move || {
            for near in listener.incoming().flatten() {
                let Some(is_cut) = link.upgrade() else { return };
                if let Ok(far) = TcpStream::connect(&target) {
                    carry(near.try_clone().unwrap(), far.try_clone().unwrap(), is_cut.clone());
                    carry(far, near, is_cut);
                }
            }
        });
        Self { address, is_cut }
    }

    /// Unlike a filter's, these losses are never made up for by a retransmission.
    pub(crate) fn set_cut(&self, is_cut: bool) {
        self.is_cut.store(is_cut, Ordering::SeqCst);
    }
}

fn carry(mut from: TcpStream, mut to: TcpStream, is_cut: Arc<AtomicBool>) {
    std::thread::spawn(move || {
        to.set_nodelay(true).ok();
        let (mut buffer, mut has_lost) = (vec![0; 1 << 16], false);
        while let Ok(length @ 1..) = from.read(&mut buffer) {
            has_lost |= is_cut.load(Ordering::SeqCst);
            if !has_lost && to.write_all(&buffer[..length]).is_err() {
                break;
            }
        }
        to.shutdown(Shutdown::Both).ok();
    });
}
