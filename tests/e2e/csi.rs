//! The CSI driver, with the test as the kubelet. `tests/kubernetes` has real ones.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use rbc_csi::proto::controller_server::{Controller, ControllerServer};
use rbc_csi::proto::node_client::NodeClient;
use rbc_csi::proto::volume_capability::{AccessMode, AccessType, Mode, Mount};
use rbc_csi::proto::{
    Created, Empty, ExpandRequest, PathRequest, PublishRequest, StageRequest, VolumeCapability,
    created, expand_request,
};
use tonic::transport::{Channel, Endpoint, Server};
use tonic::{Code, Request, Response, Status};

use crate::harness::network::address;
use crate::harness::repo::Background;
use crate::harness::{
    Cluster, Need, Network, Ran, Spec, Suite, block_on, eventually, outlast, own_address, sh,
    succeed,
};

pub(crate) fn add(suite: &mut Suite) {
    crate::tests!(suite, &[Need::Loop];
        the_primary_follows_the_pod_and_never_leaves_one,
        only_a_volume_that_was_never_written_is_formatted,
        an_ended_device_is_staged_anew_and_nothing_is_consented_to,
    );
    crate::tests!(suite, &[Need::Loop, Need::Program("mkfs.xfs")]; xfs_is_made_and_grows_and_is_mounted_beside_a_dead_one);
    crate::tests!(suite, &[Need::Loop, Need::Program("ip"), Need::Program("nft")];
        a_broken_link_takes_no_device_from_a_pod,
    );
    crate::tests!(suite, &[Need::Loop, Need::CsiSanity]; it_passes_csi_sanity);
}

/// One machine's driver, with a pod's paths.
struct Kubelet {
    _driver: Background,
    socket: PathBuf,
    handle: String,
    access: AccessType,
    is_read_only: bool,
    staging: String,
    target: String,
}

fn file_system(kind: &str) -> AccessType {
    AccessType::Mount(Mount { fs_type: kind.into(), mount_flags: vec!["noatime".into()] })
}

fn pair(mebibytes: u64) -> Cluster {
    Cluster::start(Spec { mebibytes, via: Some("loop"), ..Spec::default() })
}

impl Kubelet {
    fn start(cluster: &Cluster, node: &str, access: AccessType) -> Self {
        let path = |name| cluster.path(&format!("{node} {name}")).display().to_string();
        let (socket, mut command) = (cluster.path(&format!("{node}.csi")), cluster.command(node));
        command.args(["kubernetes", "csi", "--name=test.csi.rbc", "--socket"]).arg(&socket);
        command.arg(format!("--volume={}@{node}", cluster.volume));
        let _driver = Background::start(command.env_remove("KUBERNETES_SERVICE_HOST"));
        eventually("the driver listens", || std::os::unix::net::UnixStream::connect(&socket).ok());
        let handle = format!("{}:{}", cluster.volume, cluster.status(node)["id"].as_str().unwrap());
        Self {
            _driver,
            socket,
            handle,
            access,
            is_read_only: false,
            staging: path("staging"),
            target: path("target"),
        }
    }

    fn call<T>(
        &self,
        call: impl AsyncFnOnce(&mut NodeClient<Channel>) -> Result<Response<T>, Status>,
    ) -> Result<T, Status> {
        block_on(async {
            let socket =
                Endpoint::from_shared(format!("unix://{}", self.socket.display())).unwrap();
            call(&mut NodeClient::new(socket.connect_lazy())).await.map(Response::into_inner)
        })
    }

    fn capability(&self) -> Option<VolumeCapability> {
        let access_mode = Some(AccessMode { mode: Mode::SingleNodeWriter.into() });
        Some(VolumeCapability { access_type: Some(self.access.clone()), access_mode })
    }

    fn at(&self, path: &str) -> PathRequest {
        PathRequest { volume_id: self.handle.clone(), path: path.into() }
    }

    fn stage(&self) -> Result<Empty, Status> {
        let (volume_id, staging_target_path) = (self.handle.clone(), self.staging.clone());
        let request =
            StageRequest { volume_id, staging_target_path, volume_capability: self.capability() };
        self.call(async |it| it.node_stage_volume(request).await)
    }

    fn publish(&self) -> Result<Empty, Status> {
        let request = PublishRequest {
            volume_id: self.handle.clone(),
            staging_target_path: self.staging.clone(),
            target_path: self.target.clone(),
            volume_capability: self.capability(),
            readonly: self.is_read_only,
            ..PublishRequest::default()
        };
        self.call(async |it| it.node_publish_volume(request).await)
    }

    #[track_caller]
    fn start_pod(&self) -> &Path {
        self.stage().and_then(|_| self.publish()).unwrap();
        self.target.as_ref()
    }

    #[track_caller]
    fn unpublish(&self) {
        self.call(async |it| it.node_unpublish_volume(self.at(&self.target)).await).unwrap();
        assert!(!Path::new(&self.target).exists());
    }

    #[track_caller]
    fn end_pod(&self) {
        self.unpublish();
        self.call(async |it| it.node_unstage_volume(self.at(&self.staging)).await).unwrap();
    }

    fn total_bytes(&self) -> i64 {
        let statistics =
            self.call(async |it| it.node_get_volume_stats(self.at(&self.target)).await);
        statistics.unwrap().usage[0].total
    }

    fn expand(&self, required_bytes: i64) -> Result<i64, Status> {
        let request = ExpandRequest {
            volume_id: self.handle.clone(),
            volume_path: self.target.clone(),
            capacity_range: Some(expand_request::Range { required_bytes }),
        };
        self.call(async |it| it.node_expand_volume(request).await).map(|it| it.capacity_bytes)
    }
}

fn write_synced(file: &Path, text: &str) {
    let file = File::options().write(true).create(true).truncate(false).open(file).unwrap();
    file.write_all_at(text.as_bytes(), 8192).and_then(|()| file.sync_all()).unwrap();
}

fn has(file: &Path, text: &str) -> bool {
    fs::read(file).unwrap()[8192..].starts_with(text.as_bytes())
}

#[track_caller]
fn refused<T: std::fmt::Debug>(outcome: Result<T, Status>, code: Code, words: &str) {
    let error = outcome.unwrap_err();
    assert!(error.code() == code && error.message().contains(words), "{error:?}");
}

/// With a raw device, which nothing shows to be in use while its pod has not opened it.
fn the_primary_follows_the_pod_and_never_leaves_one() {
    let mut cluster = pair(32);
    let start = |cluster: &_, node| Kubelet::start(cluster, node, AccessType::Block(Empty {}));
    let (a, b) = (start(&cluster, "a"), start(&cluster, "b"));
    write_synced(b.start_pod(), "first");
    assert_eq!((&cluster.status("a")["primary"], b.total_bytes()), (&"b".into(), 32 << 20));
    drop(b);
    let b = start(&cluster, "b");
    cluster.rbc("b", &["restart"]).ok();
    cluster.protected("b");
    assert!(has(b.start_pod(), "first"));
    cluster.rbc("a", &["switchover", "--to=a"]).fails(1, "a pod has the volume");
    cluster.rbc("b", &["detach"]).fails(1, "a pod has the volume");

    std::thread::scope(|scope| {
        let staging =
            scope.spawn(|| while a.stage().is_err_and(|it| it.code() == Code::Aborted) {});
        let unstage = || a.call(async |it| it.node_unstage_volume(a.at("elsewhere")).await);
        refused(
            eventually("a's call is under way", || unstage().err().map(Err::<(), _>)),
            Code::Aborted,
            "under way",
        );
        write_synced(b.target.as_ref(), "second");
        b.end_pod();
        staging.join().unwrap();
    });
    assert!(has(a.start_pod(), "second"));
    write_synced(a.target.as_ref(), "third");
    cluster.protected("a");
    cluster.kill(&["a"]);
    assert!(has(b.start_pod(), "third"));
    assert!(cluster.events("consent").is_empty());
    [a, b].iter().for_each(Kubelet::end_pod);
}

fn only_a_volume_that_was_never_written_is_formatted() {
    let cluster = pair(32);
    let (mut a, device) = (Kubelet::start(&cluster, "a", file_system("")), cluster.device("a"));
    let handle = std::mem::replace(&mut a.handle, format!("{}:{}", cluster.volume, "0".repeat(32)));
    refused(a.stage(), Code::Internal, "has the id");
    a.handle = format!("../{handle}");
    refused(a.stage(), Code::NotFound, "NAME:ID");
    a.handle = handle;

    // No probe for a file system looks there.
    File::options().write(true).open(&device).unwrap().write_all_at(b"x", 20 << 20).unwrap();
    let before = fs::read(&device).unwrap();
    refused(a.stage(), Code::Internal, "holds data");
    assert!(fs::read(&device).unwrap() == before);
    cluster.rbc("a", &["switchover", "--to=b"]).ok();

    sh(&format!("blkdiscard {}", cluster.device("b")));
    write_synced(&a.start_pod().join("file"), "kept");
    a.end_pod();
    assert!(has(&a.start_pod().join("file"), "kept"));
    assert!(
        fs::read_to_string("/proc/thread-self/mounts").unwrap().contains("target ext4 rw,noatime")
    );
    // The driver tidies each second, and still has a note for the id that was wrong.
    outlast(Duration::from_secs(3), || assert!(a.total_bytes() > 0));
    a.end_pod();

    a.is_read_only = true;
    let file = a.start_pod().join("file");
    let is_writable = || File::options().write(true).open(&file).is_ok();
    assert!(!is_writable());
    // As if the driver had died between the mount and the remount.
    succeed(Command::new("mount").args(["-o", "remount,bind,rw", &a.target]));
    assert!(is_writable());
    a.publish().unwrap();
    assert!(!is_writable() && has(&file, "kept"));
    a.end_pod();
}

fn an_ended_device_is_staged_anew_and_nothing_is_consented_to() {
    let mut cluster = pair(32);
    let a = Kubelet::start(&cluster, "a", file_system("ext4"));
    let file = a.start_pod().join("file");
    write_synced(&file, "kept");
    cluster.kill(&["a"]);
    cluster.serve("a");
    cluster.protected("a");
    refused(a.publish(), Code::Unavailable, "must be replaced");
    a.unpublish();
    a.publish().unwrap();
    assert!(has(&file, "kept"));
    // As if the driver had died before the mount, and the kubelet had forgotten the call.
    succeed(Command::new("umount").arg(&a.target));
    eventually("the volume is unstaged", || {
        a.call(async |it| it.node_unstage_volume(a.at(&a.staging)).await).ok()
    });
    let reservation = cluster.path(&format!("run/{}@a/reservation", cluster.volume));
    let (_, id) = a.handle.split_once(':').unwrap();
    fs::write(&reservation, format!("a pod has the volume {id} (from a call that came late)"))
        .unwrap();
    eventually("that reservation has ended", || (!reservation.exists()).then_some(()));

    cluster.kill(&["a", "b"]);
    ["a", "b"].iter().for_each(|node| cluster.serve(node));
    cluster.state("b", "needs-consent");
    let b = Kubelet::start(&cluster, "b", file_system("ext4"));
    refused(b.stage(), Code::Internal, "rbc recover");
    assert!(cluster.events("consent").is_empty());
}

fn xfs_is_made_and_grows_and_is_mounted_beside_a_dead_one() {
    let mut cluster = pair(320);
    let mut a = Kubelet::start(&cluster, "a", file_system("xfs"));
    write_synced(&a.start_pod().join("file"), "kept");
    let before = a.total_bytes();
    refused(a.expand(400 << 20), Code::FailedPrecondition, "enlarge it first");
    for node in ["a", "b"] {
        File::options().write(true).open(cluster.disk(node)).unwrap().set_len(600 << 20).unwrap();
    }
    for _ in 0..2 {
        assert_eq!(a.expand(400 << 20).unwrap(), 400 << 20);
    }
    assert!(
        a.total_bytes() > before + (70 << 20) && has(&Path::new(&a.target).join("file"), "kept")
    );
    cluster.kill(&["a"]);
    cluster.serve("a");
    let (dead, next) = (a.target.clone(), format!("{} 2", a.target));
    a.target = next;
    assert!(has(&a.start_pod().join("file"), "kept"));
    a.end_pod();
    a.target = dead;
    a.unpublish();
}

/// While a second pod waits for the volume on the other node.
fn a_broken_link_takes_no_device_from_a_pod() {
    let network = Network::new();
    let [a, b] = ["a", "b"].map(|host| (network.namespace(host), address(host)));
    let machines = &[(&*a.0, &*a.1), (&*b.0, &*b.1)];
    let cluster = Cluster::start(Spec {
        machines,
        via: Some("loop"),
        settings: "timeout = 2",
        ..Spec::default()
    });
    let [a, b] = ["a", "b"].map(|node| Kubelet::start(&cluster, node, AccessType::Block(Empty {})));
    let device = a.start_pod();
    std::thread::scope(|scope| {
        network.sever(&[("a", "b"), ("b", "a")]);
        cluster.wait("b", "it has been dropped", |status| status["unproved"] == true);
        let staging = scope.spawn(|| b.stage().or_else(|_| b.stage()).unwrap());
        outlast(Duration::from_secs(7), || write_synced(device, "cut off"));
        network.heal();
        cluster.protected("a");
        write_synced(device, "healed");
        a.end_pod();
        staging.join().unwrap();
    });
    assert!(has(b.start_pod(), "healed"));
    b.end_pod();
}

/// Gives csi-sanity the one volume for each that it asks for.
struct OneVolume(String);

#[tonic::async_trait]
impl Controller for OneVolume {
    async fn create_volume(&self, _: Request<Empty>) -> Result<Response<Created>, Status> {
        Ok(Response::new(Created { volume: Some(created::Volume { volume_id: self.0.clone() }) }))
    }

    async fn delete_volume(&self, _: Request<Empty>) -> Result<Response<Empty>, Status> {
        Ok(Response::new(Empty {}))
    }
}

fn it_passes_csi_sanity() {
    for access in ["mount", "block"] {
        let cluster = pair(32);
        let b = Kubelet::start(&cluster, "b", file_system(""));
        let address = std::net::SocketAddr::from((own_address(), 7600));
        let sanity = || {
            let mut sanity = Command::new(std::env::var_os("RBC_CSI_SANITY").unwrap());
            sanity
                .arg(format!("--csi.endpoint=unix://{}", b.socket.display()))
                .env("no_proxy", "*");
            sanity.args([
                format!("--csi.mountdir={}", b.target),
                format!("--csi.stagingdir={}", b.staging),
            ]);
            sanity
                .args([format!("--csi.testvolumeaccesstype={access}"), "--ginkgo.no-color".into()]);
            sanity.args(["--csi.testvolumesize=16777216", "--csi.testvolumeexpandsize=33554432"]);
            sanity
        };
        let controller = format!("--csi.controllerendpoint=dns:///{address}");
        block_on(async {
            tokio::spawn(
                Server::builder()
                    .serve(address, ControllerServer::new(OneVolume(b.handle.clone()))),
            );
            // The driver advertises no controller, so the other groups do not apply.
            for (group, more) in [("Identity", None), ("Node", Some(controller))] {
                let mut sanity = sanity();
                sanity.arg(format!("--ginkgo.focus={group} Service")).args(more);
                let ran = tokio::task::spawn_blocking(move || Ran::of(&mut sanity)).await;
                let output = ran.unwrap().ok();
                let tally = output.lines().find(|line| line.starts_with("SUCCESS!")).unwrap();
                assert!(!tally.contains(" 0 Passed"), "{output}");
                println!("{group}, {access}: {tally}");
            }
        });
    }
}
