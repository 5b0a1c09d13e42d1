//! NBD clients that stall, and those that ask about holes.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use rbc_nbd::{NbdClient, NbdServer};
use rbc_types::{BLOCK, BlockDevice, Buffer, DeviceError, Mutex, Plaintext, Stretch};
use serde_json::Value;

use crate::harness::{Cluster, Need, PATIENCE, Ran, Signal, Spec, Suite, block_on, eventually, sh};

const READ: u32 = 0;
const WRITE: u32 = 1;
const FLUSH: u32 = 3;
const WRITE_ZEROES: u32 = 6;
const BLOCK_STATUS: u32 = 7;
const FUA: u32 = 1 << 16;
const NO_HOLE: u32 = 1 << 17;
const FAST_ZERO: u32 = 1 << 20;
const MIB: u32 = 1 << 20;

pub(super) fn add(suite: &mut Suite) {
    crate::tests!(suite, &[];
        one_that_half_closes_with_a_reply_unread_holds_up_no_other,
        memory_follows_what_was_sent_and_is_given_back,
        zeros_without_a_hole_are_written_in_pieces,
    );
    crate::tests!(suite, &[Need::Program("nbdinfo"), Need::Program("qemu-img"), Need::Program("qemu-io")];
        other_programs_see_holes_and_errors,
    );
}

/// A connection that is past its handshake.
fn connect(path: impl AsRef<Path>) -> UnixStream {
    let socket = UnixStream::connect(path).unwrap();
    NbdClient::over(socket.try_clone().unwrap(), PATIENCE).unwrap();
    socket
}

fn header(command: u32, offset: u32, length: u32) -> Vec<u8> {
    [0x2560_9513, command, 0, 0, 0, offset, length].map(u32::to_be_bytes).concat()
}

fn errno_of_reply(socket: &mut UnixStream) -> u8 {
    let mut reply = [0; 16];
    socket.read_exact(&mut reply).unwrap();
    reply[7]
}

fn one_that_half_closes_with_a_reply_unread_holds_up_no_other() {
    let cluster = Cluster::start(Spec::default());
    let mut other = cluster.client("a");
    let _stalled = [1, 2, 3].map(|byte| {
        let mut socket = connect(cluster.socket("a"));
        socket.write_all(&header(READ, 0, 16 * MIB)).unwrap();
        assert_eq!(errno_of_reply(&mut socket), 0);
        // So that the requests and their end are seen together.
        cluster.signal("a", Signal::STOP);
        let write = [header(WRITE, 0, BLOCK as u32), vec![byte; BLOCK]].concat();
        socket.write_all(&[write, header(FLUSH, 0, 0)].concat()).unwrap();
        socket.shutdown(Shutdown::Write).unwrap();
        cluster.signal("a", Signal::CONT);
        eventually("its write shows", || (other.read(0, 4096).unwrap()[0] == byte).then_some(()));
        other.write(4096, &[byte; BLOCK], false).unwrap();
        other.flush().unwrap();
        socket
    });
}

fn memory_follows_what_was_sent_and_is_given_back() {
    let cluster = Cluster::start(Spec { nodes: &["a"], ..Spec::default() });
    let mebibytes = |field| cluster.process_field("a", field).parse::<u32>().unwrap() >> 10;
    let (before, peak) = (mebibytes("RssAnon"), mebibytes("VmHWM"));
    let send = |clients: usize, sent: u32| {
        let bytes = [header(WRITE, 0, 32 * MIB), vec![1; sent as usize]].concat();
        let sockets = Vec::from_iter((0..clients).map(|_| connect(cluster.socket("a"))));
        sockets.iter().for_each(|mut socket| socket.write_all(&bytes).unwrap());
        for mut socket in sockets {
            socket.shutdown(Shutdown::Write).unwrap();
            socket.read_to_end(&mut Vec::new()).unwrap();
        }
    };
    send(24, 0);
    assert!(mebibytes("VmHWM") < peak + 32, "{peak} MiB became {}", mebibytes("VmHWM"));
    send(6, 31 * MIB);
    assert!(mebibytes("RssAnon") < before + 32, "{before} MiB became {}", mebibytes("RssAnon"));
}

/// 4 MiB whose odd mebibytes are holes, and whose last block is damaged. It notes each change.
#[derive(Default)]
struct Striped(Mutex<Vec<String>>);

#[tonic::async_trait]
impl BlockDevice for Striped {
    fn size(&self) -> u64 {
        4 << 20
    }

    async fn read(&self, offset: u64, length: usize) -> Result<Plaintext, DeviceError> {
        match offset + length as u64 == self.size() {
            true => Err(DeviceError::Damaged),
            false => Ok(Plaintext::from(Buffer::zeroed(length / BLOCK))),
        }
    }

    async fn write(&self, offset: u64, data: Plaintext, _: bool) -> Result<(), DeviceError> {
        assert!(data.expose().iter().all(|byte| *byte == 0));
        self.0.lock().push(format!("write {offset} {}", data.expose().len()));
        Ok(())
    }

    async fn zero(&self, offset: u64, length: u64, _: bool) -> Result<(), DeviceError> {
        self.0.lock().push(format!("zero {offset} {length}"));
        Ok(())
    }

    /// It stops early, and takes no notice of the length.
    async fn map(&self, offset: u64, _: u64) -> Result<Vec<Stretch>, DeviceError> {
        let stretch = |nth: u64| Stretch {
            length: ((nth + 1) << 20) - offset.max(nth << 20),
            is_hole: nth % 2 == 1,
        };
        Ok((offset >> 20..4).take(3).map(stretch).collect())
    }

    async fn flush(&self) -> Result<(), DeviceError> {
        self.0.lock().push("flush".into());
        Ok(())
    }
}

/// Runs `test` with the socket of a [`Striped`], and returns the changes.
fn on_striped(test: impl FnOnce(&Path) + Send + 'static) -> Vec<String> {
    let (folder, device) = (tempfile::tempdir().unwrap(), Arc::new(Striped::default()));
    let (path, served) = (folder.path().join("socket"), device.clone());
    block_on(async {
        let listener = tokio::net::UnixListener::bind(&path).unwrap();
        let workers = vec![tokio::runtime::Handle::current()];
        let _server = NbdServer::start(listener, Box::new(move |_| Ok(served.clone())), workers);
        tokio::task::spawn_blocking(move || test(&path)).await.unwrap();
    });
    device.0.lock().clone()
}

fn zeros_without_a_hole_are_written_in_pieces() {
    let changes = on_striped(|path| {
        let mut socket = connect(path);
        for (command, offset, length, errno) in [
            (WRITE_ZEROES | NO_HOLE | FUA, 4096, MIB + 8192, 0),
            (WRITE_ZEROES | FAST_ZERO, 0, 4096, 0),
            (WRITE_ZEROES | NO_HOLE | FAST_ZERO, 0, 4096, 95),
            (WRITE_ZEROES | NO_HOLE, 0, 5 * MIB, 28),
            (WRITE_ZEROES | NO_HOLE, 0, MIB + 512, 22),
            // It has not been negotiated.
            (BLOCK_STATUS, 0, 4096, 22),
        ] {
            socket.write_all(&header(command, offset, length)).unwrap();
            assert_eq!(errno_of_reply(&mut socket), errno, "{command:x} of {length}");
        }
    });
    assert_eq!(changes, ["write 4096 1048576", "write 1052672 8192", "flush", "zero 0 4096"]);
}

fn other_programs_see_holes_and_errors() {
    on_striped(|path| {
        let uri = format!("nbd+unix:///?socket={}", path.display());
        assert!(sh(&format!("nbdinfo --no-content {uri}")).contains("base:allocation"));
        let map = |line: &str, is_hole: fn(&Value) -> bool| {
            let map: Vec<Value> = serde_json::from_str(&sh(&format!("{line} {uri}"))).unwrap();
            Vec::from_iter(map.iter().map(|it| (it["length"].as_u64().unwrap(), is_hole(it))))
        };
        let expected = [false, true, false, true].map(|is_hole| (1 << 20, is_hole));
        assert_eq!(map("nbdinfo --map --json", |it| it["type"] == 3), expected);
        assert_eq!(map("qemu-img map -f raw --output=json", |it| it["data"] == false), expected);

        let reads = ["-f", "raw", "-c", "read 3M 1M", "-c", "read -P 0 1M 1M", &uri];
        let said = Ran::of(Command::new("qemu-io").args(reads)).stdout;
        assert!(said.contains("Input/output error") && said.contains("read 1048576/"), "{said}");
    });
}
