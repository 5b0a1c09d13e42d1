//! A link between two nodes that can lose what is sent on it.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::own_address;

pub(crate) struct Relay {
    pub(crate) address: String,
    is_severed: Arc<AtomicBool>,
}

impl Relay {
    pub(crate) fn to(target: &str) -> Self {
        let listener = TcpListener::bind((own_address(), 7400)).unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let (is_severed, target) = (Arc::new(AtomicBool::new(false)), target.to_owned());
        let link = Arc::downgrade(&is_severed);
        std::thread::spawn(move || {
            for near in listener.incoming().flatten() {
                let Some(is_severed) = link.upgrade() else { return };
                if let Ok(far) = TcpStream::connect(&target) {
                    carry(near.try_clone().unwrap(), far.try_clone().unwrap(), is_severed.clone());
                    carry(far, near, is_severed);
                }
            }
        });
        Self { address, is_severed }
    }

    /// Unlike a filter's, these losses are never made up for by a retransmission.
    pub(crate) fn set_severed(&self, is_severed: bool) {
        self.is_severed.store(is_severed, Ordering::SeqCst);
    }
}

fn carry(mut from: TcpStream, mut to: TcpStream, is_severed: Arc<AtomicBool>) {
    std::thread::spawn(move || {
        to.set_nodelay(true).ok();
        let (mut buffer, mut has_lost) = (vec![0; 1 << 16], false);
        while let Ok(length @ 1..) = from.read(&mut buffer) {
            has_lost |= is_severed.load(Ordering::SeqCst);
            if !has_lost && to.write_all(&buffer[..length]).is_err() {
                break;
            }
        }
        to.shutdown(Shutdown::Both).ok();
    });
}
