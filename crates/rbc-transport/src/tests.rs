//! Handshakes and key release against peers that cheat, over real TLS.

use std::pin::pin;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use futures::StreamExt;
use rbc_attest::{Attester, Certificates, Policy, Source};
use rbc_crypto::VolumeKey;
use rbc_types::VolumeId;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;

use crate::socket::{accept, connect};
use crate::tls::{PROVIDER, server_builder, server_name};
use crate::{Credentials, GiveError, KeyGiver, KeyPin, PinnedKey, ProcessKey, receive_key};

const LIMIT: Duration = Duration::from_secs(60);
const VOLUME: VolumeId = VolumeId([1; 16]);

struct Hardware(tempfile::TempDir);

impl Hardware {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts/make-test-signer");
        assert!(
            Command::new(script)
                .arg(folder.path().join("signer"))
                .output()
                .unwrap()
                .status
                .success()
        );
        Self(folder)
    }

    fn attester(&self, volume: VolumeId, configuration: u8) -> Arc<Attester> {
        let signer = self.0.path().join("signer");
        let test_roots = Certificates::from_file(&signer.join("ark.pem")).unwrap();
        Arc::new(Attester {
            policy: Policy { test_roots, ..Policy::default() },
            source: Source { test_signer: Some(signer), ..Source::default() },
            subject: volume.0,
            configuration: [configuration; 32],
        })
    }

    fn honest(&self) -> ProcessKey {
        ProcessKey::new(Some(self.attester(VOLUME, 0))).unwrap()
    }

    /// Processes that would accept an honest peer, each with why it must be refused.
    fn cheats(&self) -> [(ProcessKey, &'static str); 3] {
        let other_volume = ProcessKey::new(Some(self.attester(VolumeId([2; 16]), 0))).unwrap();
        let attester = self.honest().attester;
        [
            (ProcessKey { evidence: self.honest().evidence, ..self.honest() }, "the binding check"),
            (ProcessKey { attester, ..other_volume }, "the binding check"),
            (ProcessKey { evidence: None, ..self.honest() }, "the peer sent none"),
        ]
    }
}

fn key(byte: u8) -> VolumeKey {
    VolumeKey::new([byte; 32].into())
}

fn pinned(byte: u8) -> PinnedKey {
    PinnedKey { key: key(byte), keys: key(byte).derive(VOLUME).into() }
}

fn pin() -> KeyPin {
    KeyPin::of(&key(7).derive(VOLUME)).unwrap()
}

async fn listen() -> (TcpListener, String) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    (listener, address)
}

/// Whether a byte gets through between two processes that both have the volume key.
async fn talk(client: &ProcessKey, server: &ProcessKey) -> Result<u8, String> {
    let credentials = |process| Credentials::new(&key(7).derive(VOLUME), "a", process).unwrap();
    let (listener, address) = listen().await;
    let serve =
        accept(listener, credentials(server).server, LIMIT).for_each(|mut stream| async move {
            stream.write_u8(42).await.unwrap();
            stream.shutdown().await.unwrap();
        });
    let call = async {
        let stream = connect(credentials(client).client, server_name("a"), &address, LIMIT).await;
        stream
            .map_err(|error| error.to_string())?
            .read_u8()
            .await
            .map_err(|error| error.to_string())
    };
    tokio::select! {
        () = serve => unreachable!(),
        outcome = call => outcome,
    }
}

#[tokio::test]
async fn each_side_refuses_a_report_for_another_key_or_volume_and_a_peer_without_one() {
    let hardware = Hardware::new();
    let honest = hardware.honest();
    assert_eq!(talk(&honest, &hardware.honest()).await, Ok(42));
    for (cheat, why) in hardware.cheats() {
        let as_server = talk(&honest, &cheat).await.unwrap_err();
        assert!(as_server.contains(why), "{as_server}");
        let as_client = talk(&cheat, &honest).await.unwrap_err();
        assert!(as_client.contains("received fatal alert"), "{as_client}");
    }
}

#[tokio::test]
async fn the_key_goes_to_no_cheat_and_to_no_node_with_other_rules() {
    let hardware = Hardware::new();
    let giver = KeyGiver::new(pinned(7), hardware.attester(VOLUME, 0));
    let laxer = ProcessKey::new(Some(hardware.attester(VOLUME, 1))).unwrap();
    // With the key already, other rules are no obstacle, or no policy could ever be changed.
    assert_eq!(talk(&hardware.honest(), &laxer).await, Ok(42));
    for (cheat, why) in hardware.cheats().into_iter().chain([(laxer, "the configuration check")]) {
        let ((listener, address), pin) = (listen().await, pin());
        tokio::select! {
            _ = receive_key(listener, &cheat, &pin, LIMIT, || {}) => panic!("it got the key despite {why}"),
            given = giver.give("a", &address, LIMIT) => {
                assert!(matches!(&given, Err(GiveError::Refused(error)) if error.contains(why)), "{given:?}");
            }
        }
    }
}

#[tokio::test]
async fn a_replayed_certificate_is_useless_without_its_private_key() {
    let hardware = Hardware::new();
    let (recorded, _) = hardware.honest().self_signed().unwrap();
    let (_, own) = ProcessKey::new(None).unwrap().self_signed().unwrap();
    let replay = CertifiedKey::new(recorded, PROVIDER.key_provider.load_private_key(own).unwrap());
    let config = server_builder()
        .with_no_client_auth()
        .with_cert_resolver(Arc::new(SingleCertAndKey::from(replay)));
    let (listener, address) = listen().await;
    let mut connections = pin!(accept(listener, config.into(), LIMIT));
    let giver = KeyGiver::new(pinned(7), hardware.attester(VOLUME, 0));
    tokio::select! {
        _ = connections.next() => panic!("the handshake was completed"),
        given = giver.give("a", &address, LIMIT) => {
            assert!(given.as_ref().unwrap_err().to_string().contains("BadSignature"), "{given:?}");
        }
    }
}

#[tokio::test]
async fn a_peers_own_key_is_refused_and_the_pinned_one_is_then_taken() {
    let hardware = Hardware::new();
    let ((listener, address), process, pin) = (listen().await, hardware.honest(), pin());
    let wrong_keys = AtomicUsize::new(0);
    let receive = receive_key(listener, &process, &pin, LIMIT, || {
        wrong_keys.fetch_add(1, Ordering::Relaxed);
    });
    let give = async |byte| {
        KeyGiver::new(pinned(byte), hardware.attester(VOLUME, 0)).give("a", &address, LIMIT).await
    };
    let (received, given) = tokio::join!(receive, async { [give(8).await, give(7).await] });
    assert_eq!(
        given,
        [Err(GiveError::Refused("its configuration pins another key".into())), Ok(())]
    );
    assert_eq!(received.unwrap().key.expose(), &[7; 32]);
    assert_eq!(wrong_keys.into_inner(), 1);
}
