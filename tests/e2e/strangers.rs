//! What someone without the key can make a node spend.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;

use crate::harness::{Cluster, Model, PATIENCE, Spec, Suite, Writer, eventually};
use crate::monitoring::{get, monitor};

pub(crate) fn add(suite: &mut Suite) {
    crate::tests!(suite, &[];
        idle_connections_are_limited_in_number_and_time,
        an_oversized_greeting_is_cut_off,
        only_the_owner_can_reach_the_control_socket,
    );
}

#[track_caller]
fn is_closed(mut socket: TcpStream) {
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    let ended = socket.read_to_end(&mut Vec::new()).map_err(|error| error.kind());
    assert!(matches!(ended, Ok(_) | Err(ErrorKind::ConnectionReset)), "{ended:?}");
}

fn idle_connections_are_limited_in_number_and_time() {
    let mut cluster = Cluster::create(Spec::default());
    let http = monitor(&mut cluster, "b");
    ["b", "a"].iter().for_each(|node| cluster.serve(node));
    cluster.protected("a");
    let writer = Writer::start(cluster.socket("a"), Model::new());
    let open = || std::fs::read_dir(format!("/proc/{}/fdinfo", cluster.pid("b"))).ok();
    let before = open().map(Iterator::count);
    let connect = |address: &str, count| {
        Vec::from_iter((0..count).map(|_| TcpStream::connect(address).unwrap()))
    };
    let idle = [connect(&cluster.addresses["b"], 200), connect(&http, 120)];
    writer.advances();
    // Only root can look into the process.
    if let Some((before, during)) = before.zip(open().map(Iterator::count)) {
        assert!(during < before + 128 + 64 + 16, "{before} descriptors became {during}");
    }
    idle.into_iter().flatten().for_each(is_closed);
    assert_eq!(writer.rounds().errors, 0);
    eventually("it answers again", || (get(&http, "/healthz").0 == 200).then_some(()));
}

fn an_oversized_greeting_is_cut_off() {
    // No timeout comes into it.
    let mut cluster = Cluster::create(Spec { settings: "timeout = 3600", ..Spec::default() });
    let http = monitor(&mut cluster, "b");
    cluster.serve("b");
    let record = |body: &[u8]| [&[22, 3, 1], &(body.len() as u16).to_be_bytes()[..], body].concat();
    let hello_of_16_mib = (record(&[1, 0xFF, 0xFF, 0xFF]), record(&[0; 16_000]));
    let endless_header = (b"GET / HTTP/1.1\r\nX: ".to_vec(), vec![b'x'; 16_000]);
    for (address, (first, more)) in
        [(&cluster.addresses["b"], hello_of_16_mib), (&http, endless_header)]
    {
        let mut socket = TcpStream::connect(address).unwrap();
        socket.write_all(&first).unwrap();
        assert!((0..900).any(|_| socket.write_all(&more).is_err()), "{address} took 14 MB");
    }
    cluster.status("b");
}

fn only_the_owner_can_reach_the_control_socket() {
    let cluster = Cluster::start(Spec { nodes: &["a"], ..Spec::default() });
    let folder = cluster.path(&format!("run/{}@a", cluster.volume));
    let modes = [folder.join("control"), folder]
        .map(|path| path.metadata().unwrap().permissions().mode() & 0o777);
    assert_eq!(modes, [0o600, 0o700]);
}
