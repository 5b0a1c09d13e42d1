//! Confidential VMs on each platform, under test roots.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use rbc_attest::{Platform, Source};
use serde_json::{Value, json};

use super::paravisor::{Paravisor, signed};
use super::{Ran, own_address, program, sh, source, succeed};

/// Offsets into a test signer's report and quote.
const MEASUREMENT: u64 = 0x90;
pub(crate) const TDX_SVN: u64 = 48;
const MRTD: u64 = 184;
const RTMR2: u64 = 472;

/// AMD and Intel.
pub(crate) struct Makers(tempfile::TempDir);

pub(crate) struct Guest {
    pub(crate) platform: Platform,
    pub(crate) source: Source,
    pub(crate) paravisor: Option<Paravisor>,
    /// Its own copy of a test signer.
    processor: PathBuf,
    folder: tempfile::TempDir,
}

impl Makers {
    /// Intel's collateral lasts for these `seconds`.
    pub(crate) fn new(seconds: u64) -> Self {
        let this = Self(tempfile::tempdir().unwrap());
        succeed(Command::new(source("scripts/make-test-signer")).arg(this.path("amd")));
        let mut intel = Command::new(source("scripts/make-tdx-test-signer"));
        succeed(intel.arg(this.path("intel")).arg(seconds.to_string()));
        let roots = ["amd/ark.pem", "intel/root.pem"].map(|it| fs::read(this.path(it)).unwrap());
        fs::write(this.path("roots.pem"), roots.concat()).unwrap();
        this
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// It has booted image 1.
    pub(crate) fn guest(&self, platform: Platform) -> Guest {
        let folder = tempfile::tempdir().unwrap();
        let is_snp = matches!(platform, Platform::Snp | Platform::AzureSnp);
        let (maker, processor) = (if is_snp { "amd" } else { "intel" }, folder.path().join("cpu"));
        sh(&format!("cp -r {} {}", self.path(maker).display(), processor.display()));
        let mut source = Source { test_signer: Some(processor.clone()), ..Source::default() };
        let paravisor = matches!(platform, Platform::AzureSnp | Platform::AzureTdx).then(|| {
            source = Source {
                test_signer: Some(folder.path().into()),
                certificates: (!is_snp).then(|| self.path(maker)),
                metadata_url: Some(metadata_service(processor.clone())),
            };
            Paravisor::start(folder.path(), is_snp.then(|| processor.clone()))
        });
        let guest = Guest { platform, source, paravisor, processor, folder };
        guest.boot(1);
        guest
    }

    /// One table that admits these guests, from what `rbc attest policy` prints for each.
    pub(crate) fn policy<'a>(&self, guests: impl IntoIterator<Item = &'a Guest>) -> String {
        let (mut all, roots) = (toml::Table::new(), self.path("roots.pem"));
        for guest in guests {
            let mut policy = Command::new(program());
            policy.args(["attest", "policy", "--evidence"]).arg(guest.evidence());
            merge(&mut all, succeed(policy.arg("--test-root").arg(&roots)).parse().unwrap());
        }
        all["attestation"].as_table_mut().unwrap().insert("test_root".into(), text(&roots));
        all.to_string()
    }
}

impl Guest {
    pub(crate) fn boot(&self, image: u8) {
        match (&self.paravisor, self.platform) {
            (Some(paravisor), _) => paravisor.boot([image; 32]),
            (None, Platform::Snp) => self.edit(MEASUREMENT, &[image; 48]),
            (None, _) => self.edit(RTMR2, &[[image; 48], [0; 48]].concat()),
        }
    }

    /// From the next boot on, the processor measures other firmware or another paravisor.
    pub(crate) fn replace_firmware(&self) {
        self.edit(
            if self.processor.join("report.bin").exists() { MEASUREMENT } else { MRTD },
            &[7; 48],
        );
    }

    /// Changes what its processor signs.
    pub(crate) fn edit(&self, at: u64, bytes: &[u8]) {
        let files = ["report.bin", "quote.bin"].map(|name| self.processor.join(name));
        let file = files.iter().find_map(|path| File::options().write(true).open(path).ok());
        file.unwrap().write_all_at(bytes, at).unwrap();
    }

    /// The `text` of a file with a policy, with this guest's source of evidence in it.
    pub(crate) fn settled(&self, file: &str) -> String {
        let Source { test_signer, certificates, metadata_url } = &self.source;
        let keys = [
            ("test_signer", test_signer.as_deref().map(text)),
            ("certs", certificates.as_deref().map(text)),
            ("metadata_url", metadata_url.clone().map(toml::Value::from)),
        ];
        let lines =
            keys.into_iter().filter_map(|(key, value)| Some(format!("{key} = {}\n", value?)));
        assert!(file.contains("[attestation]\n"), "{file}");
        file.replace("[attestation]\n", &format!("[attestation]\n{}", String::from_iter(lines)))
    }

    /// `rbc attest report`, into the folder `evidence` beside its configuration.
    pub(crate) fn report(&self) -> Command {
        let [id, authority, measurement] = [16, 32, 48].map(|count| "11".repeat(count));
        let config = format!(
            "name = 'v'\nid = '{id}'\nauthority = '{authority}'\nledger = 'file:l'\nnodes.a = 'a:1'\n\
             [attestation]\nmeasurements = '{measurement}'\nmin_tcb = 'any'"
        );
        fs::write(self.folder.path().join("v.toml"), self.settled(&config)).unwrap();
        let mut report = Command::new(program());
        report.current_dir(self.folder.path());
        report.args(["attest", "report", "--config=v.toml", "--out=evidence"]);
        report
    }

    pub(crate) fn evidence(&self) -> PathBuf {
        Ran::of(&mut self.report()).ok();
        self.folder.path().join("evidence")
    }
}

fn text(path: &Path) -> toml::Value {
    path.to_str().unwrap().into()
}

fn merge(all: &mut toml::Table, more: toml::Table) {
    for (key, value) in more {
        match (all.get_mut(&key), value) {
            (Some(toml::Value::Table(known)), toml::Value::Table(more)) => merge(known, more),
            (Some(toml::Value::Array(known)), toml::Value::Array(more)) => known.extend(more),
            (_, value) => drop(all.insert(key, value)),
        }
    }
}

/// A mock of Azure's on loopback, for the machine of this test signer. Returns its URL.
fn metadata_service(signer: PathBuf) -> String {
    let listener = TcpListener::bind((own_address(), 0)).unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for client in listener.incoming().flatten() {
            answer(&client, &signer);
        }
    });
    url
}

fn answer(mut client: &TcpStream, signer: &Path) -> Option<()> {
    let mut request = BufReader::new(client);
    let lines = request.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty());
    let head = Vec::from_iter(lines);
    let header = |name: &str| {
        head.iter().find_map(|line| Some(line.to_lowercase().strip_prefix(name)?.to_owned()))
    };
    header("metadata: true")?;
    let pem = |name| fs::read_to_string(signer.join(name)).unwrap();
    let body = match head[0].as_str() {
        "GET /metadata/THIM/amd/certification HTTP/1.1" => {
            json!({ "vcekCert": pem("vcek.pem"), "certificateChain": pem("ask.pem") + &pem("ark.pem") })
        }
        "POST /acc/tdquote HTTP/1.1" => {
            let body = request.take(header("content-length: ")?.parse().ok()?);
            let body: Value = serde_json::from_reader(body).ok()?;
            let report: [u8; 1024] =
                URL_SAFE_NO_PAD.decode(body["report"].as_str()?).ok()?.try_into().ok()?;
            let quote = signed(signer, report[128..].first_chunk()?, "quote.bin");
            json!({ "quote": URL_SAFE_NO_PAD.encode(quote) })
        }
        _ => return None,
    };
    write!(client, "HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n{body}").ok()
}
