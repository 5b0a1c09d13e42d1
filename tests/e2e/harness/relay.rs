//! A link between two programs that can delay or lose what is sent on it.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use super::own_address;

pub(crate) struct Relay {
    pub(crate) address: String,
    link: Arc<Link>,
}

#[derive(Default)]
struct Link {
    is_severed: AtomicBool,
    /// Connections from before the last change of this lose everything.
    epoch: AtomicUsize,
}

impl Relay {
    pub(crate) fn to(target: &str) -> Self {
        Self::delayed(target, Duration::ZERO)
    }

    /// Each round trip takes `delay` longer.
    pub(crate) fn delayed(target: &str, delay: Duration) -> Self {
        let listener = TcpListener::bind((own_address(), 7400)).unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let (link, target) = (Arc::new(Link::default()), target.to_owned());
        let weak = Arc::downgrade(&link);
        std::thread::spawn(move || {
            for near in listener.incoming().flatten() {
                let Some(link) = weak.upgrade() else { return };
                if let Ok(far) = TcpStream::connect(&target) {
                    let (from, to) = (near.try_clone().unwrap(), far.try_clone().unwrap());
                    carry(from, to, link.clone(), delay / 2);
                    carry(far, near, link, delay / 2);
                }
            }
        });
        Self { address, link }
    }

    /// The connections that are open stay so, and carry nothing more. New ones work.
    pub(crate) fn swallow(&self) {
        self.link.epoch.fetch_add(1, Ordering::SeqCst);
    }

    /// Unlike a filter's, these losses are never made up for by a retransmission.
    pub(crate) fn set_severed(&self, is_severed: bool) {
        self.link.is_severed.store(is_severed, Ordering::SeqCst);
    }
}

fn carry(mut from: TcpStream, mut to: TcpStream, link: Arc<Link>, delay: Duration) {
    let epoch = link.epoch.load(Ordering::SeqCst);
    let (sent, in_flight) = std::sync::mpsc::sync_channel::<(Instant, Vec<u8>)>(256);
    std::thread::spawn(move || {
        let (mut buffer, mut has_lost) = (vec![0; 1 << 16], false);
        while let Ok(length @ 1..) = from.read(&mut buffer) {
            has_lost |= link.is_severed.load(Ordering::SeqCst)
                || link.epoch.load(Ordering::SeqCst) != epoch;
            if !has_lost && sent.send((Instant::now() + delay, buffer[..length].into())).is_err() {
                break;
            }
        }
    });
    std::thread::spawn(move || {
        to.set_nodelay(true).ok();
        for (due, bytes) in in_flight {
            std::thread::sleep(due.saturating_duration_since(Instant::now()));
            if to.write_all(&bytes).is_err() {
                break;
            }
        }
        to.shutdown(Shutdown::Both).ok();
    });
}
