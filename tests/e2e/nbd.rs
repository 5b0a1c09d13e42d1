//! Other people's NBD clients, and broken ones.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;

use rbc_types::BLOCK;

use crate::harness::{Cluster, Need, Spec, Suite, sh};

pub(crate) fn add(suite: &mut Suite) {
    crate::tests!(suite, &[Need::Program("fio")]; fio_verifies_overlapping_writes_at_depth_32);
    crate::tests!(suite, &[Need::Program("nbdcopy"), Need::Program("qemu-img")]; nbdinfo_nbdcopy_and_qemu_img_work);
    crate::tests!(suite, &[]; bad_requests_get_errors_and_harm_nothing);
}

fn uri(cluster: &Cluster) -> String {
    format!("nbd+unix:///?socket={}", cluster.device("a"))
}

fn fio_verifies_overlapping_writes_at_depth_32() {
    let mut cluster =
        Cluster::start(Spec { mebibytes: 128, settings: "cache = \"64K\"", ..Spec::default() });
    let job = format!(
        "fio --name=overlap --ioengine=nbd --uri={} --iodepth=32 --verify=crc32c --verify_state_save=0 --verify_fatal=1",
        uri(&cluster)
    );
    // Without a random map, the same blocks are written again and again.
    let overlapping = "--rw=randwrite --bs=64k --size=4M --io_size=256M --norandommap --serialize_overlap=1 --fsync=100";
    let mixed = "--rw=randwrite --bsrange=4k-256k --offset=8M --size=120M";
    assert!(sh(&format!("{job} {overlapping}")).contains("err= 0"));
    assert!(sh(&format!("{job} {mixed} --end_fsync=1")).contains("err= 0"));
    // Truly concurrent writes to the same blocks must land in one order on both nodes.
    sh(&format!(
        "fio --name=race --ioengine=nbd --uri={} --iodepth=32 --numjobs=2 --rw=randwrite --bsrange=4k-64k --size=256k --io_size=64M --norandommap --end_fsync=1",
        uri(&cluster)
    ));
    let before = cluster.client("a").read(0, 8 << 20).unwrap();
    cluster.kill(&["a"]);
    cluster.blank("a");
    cluster.serve("a");
    assert!(cluster.client("a").read(0, 8 << 20).unwrap() == before);
    assert!(sh(&format!("{job} {mixed} --verify_only")).contains("err= 0"));
}

fn nbdinfo_nbdcopy_and_qemu_img_work() {
    let cluster = Cluster::start(Spec::default());
    let uri = uri(&cluster);
    assert_eq!(fs::metadata(cluster.socket("a")).unwrap().permissions().mode() & 0o777, 0o600);
    let info: serde_json::Value =
        serde_json::from_str(&sh(&format!("nbdinfo --json {uri}"))).unwrap();
    let export = &info["exports"][0];
    assert_eq!(info["protocol"], "newstyle-fixed");
    assert_eq!(
        (&export["export-size"], &export["block_size_minimum"]),
        (&(32 << 20).into(), &4096.into())
    );
    for feature in ["can_flush", "can_fua", "can_trim", "can_zero", "can_multi_conn"] {
        assert_eq!(export[feature], true, "{feature}");
    }
    assert!(sh(&format!("nbdinfo --list {uri}")).contains("export="));

    let [source, copy] = ["source", "copy"].map(|name| cluster.path(name).display().to_string());
    let mut data = vec![0; 32 << 20];
    for (seed, write) in [
        (1, format!("nbdcopy --flush --connections=4 {source} {uri}")),
        (2, format!("qemu-img convert -n -f raw -O raw {source} {uri}")),
    ] {
        fastrand::Rng::with_seed(seed).fill(&mut data);
        data[(seed as usize) << 22..][..5 << 20].fill(0);
        fs::write(&source, &data).unwrap();
        sh(&write);
        sh(&format!("nbdcopy {uri} {copy}"));
        assert!(fs::read(&copy).unwrap() == data);
        sh(&format!("qemu-img compare -f raw -F raw {source} {uri}"));
    }
}

fn bad_requests_get_errors_and_harm_nothing() {
    let cluster = Cluster::start(Spec { nodes: &["a"], ..Spec::default() });
    let mut client = cluster.client("a");
    let (size, errno) =
        (client.size(), |result: std::io::Result<()>| result.unwrap_err().raw_os_error());
    client.write(0, &[1; BLOCK], true).unwrap();
    assert_eq!(errno(client.write(512, &[2; BLOCK], false)), Some(22));
    assert_eq!(errno(client.write(0, &[2; 512], false)), Some(22));
    assert_eq!(errno(client.write(0, &vec![2; 33 << 20], false)), Some(22));
    assert_eq!(errno(client.write(size, &[2; BLOCK], false)), Some(28));
    assert_eq!(errno(client.read(0, 0).map(drop)), Some(22));
    assert_eq!(errno(client.read(0, u32::MAX - 4095).map(drop)), Some(22));
    assert_eq!(errno(client.read(u64::MAX - 4095, 8192).map(drop)), Some(22));
    assert_eq!(errno(client.trim(size - 4096, 8192)), Some(22));

    let mut garbage = UnixStream::connect(cluster.socket("a")).unwrap();
    garbage.write_all(&[0xFF; 100]).unwrap();
    garbage.read_to_end(&mut Vec::new()).ok();
    std::net::TcpStream::connect(&cluster.addresses["a"]).unwrap().write_all(&[0xFF; 100]).unwrap();
    assert_eq!(client.read(0, BLOCK as u32).unwrap(), [1; BLOCK]);
    cluster.rbc("a", &["detach"]).fails(1, "NBD client");
}
