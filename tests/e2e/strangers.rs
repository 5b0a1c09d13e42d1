//! What someone without the key can make a node spend.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;

use crate::harness::{Cluster, Model, Need, PATIENCE, Spec, Suite, Writer, eventually};
use crate::monitoring::{get, monitor};

pub(crate) fn add(suite: &mut Suite) {
    crate::tests!(suite, &[];
        idle_connections_are_limited_in_time,
        an_oversized_greeting_is_cut_off,
        only_the_owner_can_reach_the_control_socket,
    );
    // Only root can look into the process.
    crate::tests!(suite, &[Need::Root]; idle_connections_are_limited_in_number);
}

#[track_caller]
fn is_closed(mut socket: TcpStream) {
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    let ended = socket.read_to_end(&mut Vec::new()).map_err(|error| error.kind());
    assert!(matches!(ended, Ok(_) | Err(ErrorKind::ConnectionReset)), "{ended:?}");
}

/// A volume under load, and the address of b's metrics.
fn in_service() -> (Cluster, String, Writer) {
    let mut cluster = Cluster::create(Spec::default());
    let http = monitor(&mut cluster, "b");
    ["b", "a"].iter().for_each(|node| cluster.serve(node));
    cluster.protected("a");
    let writer = Writer::start(cluster.socket("a"), Model::new());
    (cluster, http, writer)
}

/// More connections to each of b's ports than it takes.
fn crowd(cluster: &Cluster, http: &str) -> Vec<TcpStream> {
    let connect = |address, count| (0..count).map(move |_| TcpStream::connect(address).unwrap());
    connect(cluster.addresses["b"].as_str(), 200).chain(connect(http, 120)).collect()
}

fn idle_connections_are_limited_in_number() {
    let (cluster, http, writer) = in_service();
    let open = || std::fs::read_dir(format!("/proc/{}/fdinfo", cluster.pid("b"))).unwrap().count();
    let before = open();
    let _idle = crowd(&cluster, &http);
    writer.advances();
    let during = open();
    assert!(during < before + 128 + 64 + 16, "{before} descriptors became {during}");
}

fn idle_connections_are_limited_in_time() {
    let (cluster, http, writer) = in_service();
    let idle = crowd(&cluster, &http);
    writer.advances();
    idle.into_iter().for_each(is_closed);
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
