//! Real object stores on loopback, each with one bucket called `backups`.

use std::net::TcpStream;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, Weak};

use object_store::ObjectStore;
use object_store::aws::AmazonS3Builder;
use object_store::azure::MicrosoftAzureBuilder;
use object_store::prefix::PrefixStore;
use rbc_ledger::{Backend, BucketLedger};

use super::repo::Background;
use super::{Need, Ran, block_on, eventually, own_address};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Provider {
    /// SeaweedFS.
    S3,
    /// Azurite.
    Azure,
}

pub(crate) struct Store {
    pub(crate) provider: Provider,
    /// For plain HTTP.
    pub(crate) address: String,
    port: u16,
    _server: Background,
    folder: tempfile::TempDir,
}

const WEED_PORTS: [&str; 5] =
    ["s3.port", "s3.port.https", "master.port", "volume.port", "filer.port"];
const AZURE_KEY: &str = "c2VjcmV0";

/// `object_store` makes no containers.
const MAKE_CONTAINER: &str = "
    const [url, key] = process.argv.slice(1), date = new Date().toUTCString();
    const headers = { 'x-ms-date': date, 'x-ms-version': '2023-11-03' };
    const signed = `PUT${'\\n'.repeat(12)}x-ms-date:${date}\\nx-ms-version:2023-11-03\\n/rbc/rbc/backups\\nrestype:container`;
    const mac = require('crypto').createHmac('sha256', Buffer.from(key, 'base64')).update(signed);
    headers.Authorization = `SharedKey rbc:${mac.digest('base64')}`;
    fetch(`${url}/backups?restype=container`, { method: 'PUT', headers }).then(it => process.exit(+!it.ok));
";

impl Provider {
    pub(crate) fn needs(self) -> &'static [Need] {
        match self {
            Self::S3 => &[Need::Program("weed"), Need::Program("curl")],
            Self::Azure => &[Need::Program("azurite-blob"), Need::Program("node")],
        }
    }

    /// The secret is last.
    pub(crate) fn credentials(self) -> [(&'static str, &'static str); 2] {
        match self {
            Self::S3 => {
                [("AWS_ACCESS_KEY_ID", "operator"), ("AWS_SECRET_ACCESS_KEY", "a-bucket-secret")]
            }
            Self::Azure => {
                [("AZURE_STORAGE_ACCOUNT_NAME", "rbc"), ("AZURE_STORAGE_ACCOUNT_KEY", AZURE_KEY)]
            }
        }
    }

    pub(crate) fn endpoint(self, address: &str) -> String {
        format!("http://{address}{}", if self == Self::Azure { "/rbc" } else { "" })
    }

    /// Of a ledger at `prefix`, for a store or a proxy at `address`.
    pub(crate) fn url(self, address: &str, prefix: &str) -> String {
        let scheme = if self == Self::Azure { "az" } else { "s3" };
        format!("{scheme}://backups/{prefix}?endpoint={}", self.endpoint(address))
    }

    /// The same ledger, through a client that retries as the library does by default.
    pub(crate) fn ledger(self, address: &str, prefix: &'static str) -> BucketLedger {
        let (endpoint, [(_, name), (_, secret)]) = (self.endpoint(address), self.credentials());
        BucketLedger::new(move || {
            let store: Box<dyn ObjectStore> = if self == Self::S3 {
                let builder = AmazonS3Builder::new().with_endpoint(&endpoint).with_allow_http(true);
                let builder = builder.with_access_key_id(name).with_secret_access_key(secret);
                Box::new(builder.with_bucket_name("backups").build().unwrap())
            } else {
                let builder = MicrosoftAzureBuilder::new().with_endpoint(endpoint.clone());
                let builder =
                    builder.with_allow_http(true).with_account(name).with_access_key(secret);
                Box::new(builder.with_container_name("backups").build().unwrap())
            };
            Ok(Arc::new(PrefixStore::new(store, prefix)))
        })
    }
}

impl Store {
    /// One that tests share for as long as any has it, because it is slow to start.
    pub(crate) fn shared(provider: Provider) -> Arc<Self> {
        static RUNNING: [Mutex<Weak<Store>>; 2] = [const { Mutex::new(Weak::new()) }; 2];
        let mut running = RUNNING[provider as usize].lock().unwrap();
        let store = running.upgrade().unwrap_or_else(|| Arc::new(Self::start(provider)));
        *running = Arc::downgrade(&store);
        store
    }

    pub(crate) fn start(provider: Provider) -> Self {
        let folder = tempfile::Builder::new().prefix("rbc-store-").tempdir().unwrap();
        let (ip, credentials) = (own_address().to_string(), provider.credentials());
        let (mut command, port);
        if provider == Provider::S3 {
            let own = rcgen::generate_simple_self_signed([ip.clone()]).unwrap();
            std::fs::write(folder.path().join("ca.pem"), own.cert.pem()).unwrap();
            std::fs::write(folder.path().join("tls.key"), own.signing_key.serialize_pem()).unwrap();
            (command, port) = (Command::new("weed"), own_ports());
            command.args([
                "-logtostderr",
                "server",
                "-s3",
                "-master.telemetry=false",
                "-volume.max=16",
            ]);
            command.args([format!("-ip={ip}"), format!("-ip.bind={ip}"), "-dir=.".into()]);
            command.args(["-master.volumeSizeLimitMB=64", "-master.raftHashicorp"]);
            command.args(["-s3.cert.file=ca.pem", "-s3.key.file=tls.key"]);
            command.args(WEED_PORTS.iter().zip(port..).map(|(it, port)| format!("-{it}={port}")));
            command.envs(credentials);
        } else {
            (command, port) = (Command::new("azurite-blob"), 10000);
            command.args(["--disableTelemetry", "--skipApiVersionCheck", "--blobHost", &ip]);
            command.env("AZURITE_ACCOUNTS", format!("rbc:{AZURE_KEY}"));
        }
        command.current_dir(folder.path()).stdout(Stdio::null()).stderr(Stdio::null());
        let (_server, address) = (Background(command.spawn().unwrap()), format!("{ip}:{port}"));
        eventually("the store listens", || TcpStream::connect(&address).ok());
        let endpoint = provider.endpoint(&address);
        if provider == Provider::Azure {
            Ran::of(Command::new("node").args(["-e", MAKE_CONTAINER, &endpoint, AZURE_KEY])).ok();
        } else {
            let mut curl = Command::new("curl");
            curl.args("-sf --noproxy * -X PUT --aws-sigv4 aws:amz:us-east-1:s3".split(' '));
            curl.args(["--user", &credentials.map(|it| it.1).join(":")]);
            curl.arg(format!("{endpoint}/backups"));
            eventually("there is a bucket", || {
                curl.output().unwrap().status.success().then_some(())
            });
            // A new SeaweedFS holds back writers for some seconds, while it warms up.
            eventually("the bucket takes rival writes", || {
                block_on(provider.ledger(&address, "first").try_conditions()).ok()
            });
        }
        Self { provider, address, port, _server, folder }
    }

    pub(crate) fn url(&self, prefix: &str) -> String {
        self.provider.url(&self.address, prefix)
    }

    /// SeaweedFS's URL over TLS, and the certificate to trust there.
    pub(crate) fn secure(&self, prefix: &str) -> (String, PathBuf) {
        let [plain, secure] = [self.port, self.port + 1].map(|port| format!(":{port}"));
        let url = self.url(prefix).replace("http:", "https:").replace(&plain, &secure);
        (url, self.folder.path().join("ca.pem"))
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        for port in (self.port..).take(WEED_PORTS.len()).filter(|_| self.provider == Provider::S3) {
            for part in ["s3", "master", "volume", "filer"] {
                for name in [format!("{port}"), format!("grpc-{}", port + 10_000)] {
                    std::fs::remove_file(format!("/tmp/seaweedfs-{part}-{name}.sock")).ok();
                }
            }
        }
    }
}

/// SeaweedFS's parts meet at sockets in /tmp that are named by port alone, so two servers need
/// different ports even at different addresses. Returns the first of them.
fn own_ports() -> u16 {
    static STARTED: AtomicU32 = AtomicU32::new(0);
    let slot = (std::process::id() * 16 + STARTED.fetch_add(1, Ordering::Relaxed)) % 1600;
    11_000 + slot as u16 * WEED_PORTS.len() as u16
}
