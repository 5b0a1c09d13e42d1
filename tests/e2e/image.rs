//! The image from `make image`, booted by OVMF in QEMU. swtpm takes the measurements.
//!
//! `make test-image` builds it with the application in `tests/image`, which counts its starts on the volume.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rbc_attest::Platform::AzureSnp;

use crate::attestation::{WAITS_FOR_KEY, keep_key_off_the_nodes};
use crate::clouds::{self, MONTH};
use crate::harness::guest::{Guest, Makers};
use crate::harness::network::address;
use crate::harness::{
    Cluster, Etcd, Need, Network, Ran, Spec, Suite, command_in, eventually, sh, source, succeed,
};

pub(crate) fn add(suite: &mut Suite) {
    crate::tests!(suite, &[Need::Program("sfdisk")]; no_key_is_put_into_an_image);
    crate::tests!(suite, &[&[Need::Image, Need::Vm], &clouds::NEEDS[..]].concat();
        the_printed_pcrs_get_the_key_and_the_application_its_volume,
        a_changed_root_does_not_boot,
        a_changed_command_line_or_configuration_is_refused_the_key,
        what_the_host_adds_to_the_boot_is_measured,
        an_endorsers_image_attests,
    );
}

const BOOT_PATIENCE: Duration = Duration::from_secs(300);
/// Where the image's file system for EFI begins.
const BOOT_PARTITION: &str = "@@9M";
/// systemd says "Network is Online" even when this never came.
const NETWORK_STARTS: &str = "- Network Configuration...";

/// A volume whose one node is the VM. All its traffic stays in the test's own network.
struct Rig {
    vm: Option<Child>,
    /// A driver that the network card gives to the firmware.
    rom: &'static str,
    cluster: Cluster,
    guest: Guest,
    makers: Makers,
    _etcd: Etcd,
    network: Network,
}

fn built(role: &str, name: &str) -> PathBuf {
    Path::new(&std::env::var_os("RBC_IMAGE").unwrap()).join(role).join(name)
}

fn printed(role: &str) -> String {
    fs::read_to_string(built(role, "pcrs.toml")).unwrap()
}

impl Rig {
    fn new(role: &str) -> Self {
        let (network, makers) = (Network::new(), Makers::new(MONTH));
        let etcd = Etcd::start(1, false, Some((&network.namespace("ledger"), &address("ledger"))));
        let (namespace, own) = (network.namespace("a"), address("a"));
        let machines = [(&*namespace, &*own)];
        let url = etcd.url();
        let ledger = Some(&*url);
        let mut cluster = Cluster::create(Spec {
            name: Some("volume"),
            nodes: &["a"],
            ledger,
            machines: &machines,
            ..Spec::default()
        });
        keep_key_off_the_nodes(&mut cluster);
        cluster.environment.insert(("a", "CREDENTIALS_DIRECTORY"), cluster.path("operator").into());
        let guest = makers.guest(AzureSnp);
        let mut policy: toml::Table = makers.policy([&guest]).parse().unwrap();
        let keys = policy["attestation"].as_table_mut().unwrap();
        keys.remove("azure");
        keys["test_root"] = "roots.pem".into();
        cluster.configure(&format!("timeout = 30\n{policy}{}", printed(role)));
        fs::create_dir_all(cluster.path("etc/certs")).unwrap();
        fs::write(cluster.path("etc/node"), "a\r\n").unwrap();
        for (from, to) in [
            ("roots.pem", "roots.pem"),
            ("roots.pem", "etc/roots.pem"),
            ("amd/vcek.pem", "etc/certs/vcek.pem"),
            ("amd/ask.pem", "etc/certs/ask.pem"),
        ] {
            fs::copy(makers.path(from), cluster.path(to)).unwrap();
        }
        fs::copy(built(role, "rbc.img"), cluster.path("boot.img")).unwrap();
        Self { vm: None, rom: "", cluster, guest, makers, _etcd: etcd, network }
    }

    /// The node's configuration.
    fn text(&self) -> String {
        let own = "listen = '0.0.0.0:7400'\ndisks.a = '/dev/vdb'\n[attestation]\ncerts = 'certs'\n";
        fs::read_to_string(self.cluster.config()).unwrap().replace("[attestation]\n", own)
    }

    fn boot(&mut self, file: &str, text: &str) {
        self.power_off();
        let path = |name| self.cluster.path(name);
        fs::write(path("etc").join(file), text).unwrap();
        succeed(
            Command::new(source("deploy/image/configure")).args([path("boot.img"), path("etc")]),
        );
        fs::copy("/usr/share/OVMF/OVMF_VARS_4M.fd", path("variables")).unwrap();
        fs::write(path("console"), "").unwrap();
        self.guest.paravisor.as_ref().unwrap().await_qemu(&path("tpm"));
        let (own, rom) = (address("a"), self.rom);
        let mut qemu = command_in(Some(&self.network.namespace("a")), "qemu-system-x86_64");
        qemu.current_dir(path("")).stdin(Stdio::null()).args(
            format!(
                "-machine q35 -cpu max -m 1024 -nodefaults -display none -no-reboot -serial file:console
                 -drive if=pflash,format=raw,readonly=on,file=/usr/share/OVMF/OVMF_CODE_4M.fd
                 -drive if=pflash,format=raw,file=variables
                 -drive if=none,id=boot,format=raw,file=boot.img -device virtio-blk-pci,drive=boot,bootindex=0
                 -drive if=none,id=data,format=raw,file=a.img -device virtio-blk-pci,drive=data
                 -chardev socket,id=tpm,path=tpm -tpmdev emulator,id=tpm,chardev=tpm -device tpm-crb,tpmdev=tpm
                 -netdev user,id=net,ipv6=off,hostfwd=tcp:{own}:7400-:7400,hostfwd=tcp:{own}:7500-:7500
                 -device virtio-net-pci,netdev=net,romfile={rom}"
            )
            .split_whitespace(),
        );
        self.vm = Some(qemu.spawn().unwrap());
    }

    fn power_off(&mut self) {
        if let Some(mut vm) = self.vm.take() {
            vm.kill().and_then(|()| vm.wait()).unwrap();
        }
    }

    /// Returns the whole console.
    #[track_caller]
    fn shows(&mut self, text: &str) -> String {
        let deadline = Instant::now() + BOOT_PATIENCE;
        loop {
            let is_off = self.vm.as_mut().is_none_or(|vm| vm.try_wait().unwrap().is_some());
            let console = fs::read(self.cluster.path("console")).unwrap();
            let console = String::from_utf8_lossy(&console).into_owned();
            if console.contains(text) {
                return console;
            }
            assert!(!is_off && Instant::now() < deadline, "the console lacks {text:?}:\n{console}");
            std::thread::sleep(Duration::from_millis(200));
        }
    }

    fn provision(&mut self) -> Ran {
        self.shows(WAITS_FOR_KEY);
        self.cluster.rbc("a", &["provision", "a"])
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        self.power_off();
    }
}

fn the_printed_pcrs_get_the_key_and_the_application_its_volume() {
    let mut rig = Rig::new("node");
    for start in 1..=2 {
        rig.boot("volume.toml", &rig.text());
        assert!(rig.provision().ok().contains("has the key"));
        let console = rig.shows(&format!("application: start {start}"));
        for (name, value) in printed("node").lines().filter_map(|line| line.split_once(" = ")) {
            let measured =
                format!("application: {name} {}", value.trim_matches('"').to_uppercase());
            assert!(console.contains(&measured), "{measured}:\n{console}");
        }
        for fact in ["the root is read-only", "0 ways to log in", "no cloud-init"] {
            assert!(console.contains(&format!("application: {fact}")), "{console}");
        }
    }
}

fn a_changed_root_does_not_boot() {
    let mut rig = Rig::new("node");
    let image = rig.cluster.path("boot.img");
    let table: serde_json::Value =
        serde_json::from_str(&sh(&format!("sfdisk --json {}", image.display()))).unwrap();
    let sectors = |key: &str| table["partitiontable"]["partitions"][2][key].as_u64().unwrap();
    let middle = (sectors("start") + sectors("size") / 2) * 512;
    let (image, mut byte) = (File::options().read(true).write(true).open(image).unwrap(), [0]);
    image
        .read_exact_at(&mut byte, middle)
        .and_then(|()| image.write_all_at(&[byte[0] ^ 1], middle))
        .unwrap();
    rig.boot("volume.toml", &rig.text());
    rig.shows("the root is not the one that was built");
    assert!(rig.vm.take().unwrap().wait().unwrap().success());
    assert!(!rig.shows("").contains("systemd"));
}

/// Each time, the guest's own policy admits it, so that the operator has to refuse it.
fn a_changed_command_line_or_configuration_is_refused_the_key() {
    let mut rig = Rig::new("node");
    rig.boot("volume.toml", &format!("on_backup_loss = 'block'\n{}", rig.text()));
    rig.provision().fails(1, "the configuration check");

    rig.power_off();
    let (mut program, changed) =
        (fs::read(built("node", "rbc.efi")).unwrap(), rig.cluster.path("changed.efi"));
    let at = memchr::memmem::find(&program, b"sysctl.kernel.sysrq=0").unwrap();
    program[at + 20] = b'1';
    fs::write(&changed, program).unwrap();
    let (image, changed) = (rig.cluster.path("boot.img"), changed.display());
    sh(&format!(
        "mcopy -o -i {}{BOOT_PARTITION} {changed} ::EFI/BOOT/BOOTX64.EFI",
        image.display()
    ));
    let pcrs = sh(&format!("{} {changed}", source("deploy/image/pcrs").display()));
    rig.boot("volume.toml", &rig.text().replace(&printed("node"), &pcrs));
    rig.provision().fails(1, "the image check: it has pcr4");
}

fn what_the_host_adds_to_the_boot_is_measured() {
    let mut rig = Rig::new("node");
    let image = format!("{}{BOOT_PARTITION}", rig.cluster.path("boot.img").display());
    sh(&format!("mmd -i {image} ::loader ::loader/credentials"));
    sh(&format!("mcopy -i {image} {} ::loader/credentials/a.cred", rig.cluster.config().display()));
    rig.rom = "efi-virtio.rom";
    rig.boot("volume.toml", &rig.text());
    let console = rig.shows("does not allow");
    assert!(
        console.contains("the image check: it has pcr2 ") && console.contains(", pcr12 "),
        "{console}"
    );
    assert!(console.contains(NETWORK_STARTS), "{console}");

    // With this, the node would not check its own register.
    rig.boot("volume.toml", &rig.text().replace("certs = ", "test_signer = "));
    rig.shows("the node would never look at what is measured here");
    let console = rig.shows("reboot: Power down");
    assert!(!console.contains(NETWORK_STARTS), "{console}");
}

fn an_endorsers_image_attests() {
    let mut rig = Rig::new("endorser");
    let policy = format!("[attestation]{}", rig.text().split("[attestation]").nth(1).unwrap());
    rig.boot("endorser.policy", &policy);
    rig.shows("offers the key");
    fs::write(rig.makers.path("policy"), policy).unwrap();
    let init = format!(
        "ledger init --force --store file:store --key ledger.key --endorser {}:7500 --policy {}",
        address("a"),
        rig.makers.path("policy").display()
    );
    let url = eventually("it has its report", || {
        let ran = rig.cluster.rbc("a", &Vec::from_iter(init.split(' ')));
        (!ran.stderr.contains("waiting for its report")).then(|| ran.ok())
    });
    assert!(url.starts_with("nimble"));
}

fn no_key_is_put_into_an_image() {
    let folder = tempfile::tempdir().unwrap();
    let run = |line: &str| {
        let mut shell = Command::new("sh");
        shell.current_dir(&folder).env("CONFIGURE", source("deploy/image/configure"));
        Ran::of(shell.args(["-ec", line]))
    };
    run("truncate -s 12M disk; printf 'label: gpt\nstart=2048,size=16384,name=rbc-config' | sfdisk disk").ok();
    fs::write(folder.path().join("key"), "3f".repeat(32) + "\n").unwrap();
    for save in [
        "ln -s ../key etc/k",
        "base64 -w64 key >etc/k",
        "head -c 32 /dev/urandom | base64 >etc/k",
        r"printf '\357\273\277 %s\r\n' $(cat key) >etc/k",
        r#"echo "key_file = '$(cat key)'" >etc/pg.toml"#,
    ] {
        run(&format!(r#"rm -rf etc; mkdir etc; {save}; "$CONFIGURE" disk etc"#))
            .fails(2, "seems to have a key");
    }
    run(r#"echo "pcr4 = '$(cat key)'" >etc/pg.toml; "$CONFIGURE" disk etc; grep -q pcr4 disk"#)
        .ok();
    run(r#""$CONFIGURE" key etc"#).fails(2, "is not from make image");
}
