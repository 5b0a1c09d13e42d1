//! Repositories in S3 and Azure, on servers that the tests start, and where the credentials come from.

use std::net::{TcpListener, TcpStream};
use std::process::{Command, Stdio};

use crate::harness::repo::{Background, Repo, contents, noise};
use crate::harness::{
    Cluster, Need, Network, Ran, Spec, Suite, command_in, eventually, own_address, program,
};

pub(crate) fn add(suite: &mut Suite) {
    crate::tests!(suite, &[Need::Program("weed"), Need::Program("curl")]; s3_keeps_snapshots);
    crate::tests!(suite, &[Need::Program("azurite-blob"), Need::Program("node")]; azure_keeps_snapshots);
    crate::tests!(suite, &[Need::Root]; the_metadata_service_is_asked_only_if_that_is_allowed);
}

fn launch(command: &mut Command, address: &str) -> Background {
    let server = Background(command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap());
    eventually("the store listens", || TcpStream::connect(address).ok());
    server
}

/// All that a repository is for, then with a wrong `secret`, and then without the `server`.
fn exercise(mut repo: Repo, secret: &'static str, server: Background) {
    let [source, target] =
        [(); 2].map(|()| Cluster::start(Spec { nodes: &["a"], ..Spec::default() }));
    let mut client = source.client("a");
    client.write(0, &noise(1, 18 << 20), false).unwrap();
    repo.create(&source, "a");
    client.write(2 << 20, &noise(2, 10 << 20), false).unwrap();
    let id = repo.create(&source, "a");
    assert!(repo.run(&source, "prune --keep 1").ok().contains("freed 10."));
    assert_eq!(repo.ids(&source), std::slice::from_ref(&id));
    repo.run(&source, "verify").ok();
    Ran::of(&mut repo.restore(&source, &target, "latest")).ok();
    let image = contents(&mut client);
    assert!(contents(&mut target.client("a")) == image && repo.export(&source, &id) == image);

    repo.variables.push((secret, "d3Jvbmc=".into()));
    repo.run(&source, "create").fails(1, "403");
    repo.variables.pop();
    let running = Background::start(&mut repo.command(&source, "a", "create --full --rate 4M"));
    drop(server);
    running.finish().fails(1, "the store has failed");
    assert_eq!(source.protected("a")["snapshot"], id);
}

fn s3_keeps_snapshots() {
    let (mut repo, ip) = (Repo::new(), own_address());
    let endpoint = format!("http://{ip}:8333");
    repo.url = "s3://backups/a volume/pg".into();
    repo.variables = vec![
        ("AWS_ENDPOINT_URL", endpoint.clone()),
        ("AWS_ACCESS_KEY_ID", "operator".into()),
        ("AWS_SECRET_ACCESS_KEY", "secret".into()),
    ];
    let mut weed = Command::new("weed");
    weed.args(["-logtostderr", "server", "-s3", "-master.telemetry=false", "-volume.max=16"]);
    weed.args([format!("-ip={ip}"), format!("-ip.bind={ip}"), "-dir=.".into()]);
    weed.args(["-master.volumeSizeLimitMB=64", "-master.raftHashicorp"]);
    weed.current_dir(repo.path("")).envs(repo.variables.clone());
    let server = launch(&mut weed, &endpoint[7..]);
    let put = |path: &str| {
        let mut curl = Command::new("curl");
        curl.args(["-sf", "--noproxy", "*", "-X", "PUT", "--aws-sigv4", "aws:amz:us-east-1:s3"]);
        curl.args(["--user", "operator:secret", &format!("{endpoint}/{path}")]);
        curl.output().unwrap().status.success().then_some(())
    };
    eventually("there is a bucket", || put("backups"));
    exercise(repo, "AWS_SECRET_ACCESS_KEY", server);
}

/// `object_store` makes no containers.
const MAKE_CONTAINER: &str = "
    const [url, key] = process.argv.slice(1), date = new Date().toUTCString();
    const headers = { 'x-ms-date': date, 'x-ms-version': '2023-11-03' };
    const signed = `PUT${'\\n'.repeat(12)}x-ms-date:${date}\\nx-ms-version:2023-11-03\\n/rbc/rbc/backups\\nrestype:container`;
    const mac = require('crypto').createHmac('sha256', Buffer.from(key, 'base64')).update(signed);
    headers.Authorization = `SharedKey rbc:${mac.digest('base64')}`;
    fetch(`${url}/backups?restype=container`, { method: 'PUT', headers }).then(it => process.exit(+!it.ok));
";

fn azure_keeps_snapshots() {
    let (mut repo, ip, key) = (Repo::new(), own_address().to_string(), "c2VjcmV0");
    let endpoint = format!("http://{ip}:10000/rbc");
    repo.url = "az://backups/pg".into();
    repo.variables = vec![
        ("AZURE_STORAGE_ENDPOINT", endpoint.clone()),
        ("AZURE_STORAGE_ACCOUNT_NAME", "rbc".into()),
        ("AZURE_STORAGE_ACCOUNT_KEY", key.into()),
    ];
    let mut azurite = Command::new("azurite-blob");
    azurite.args(["--disableTelemetry", "--skipApiVersionCheck", "--blobHost", &ip]);
    azurite.current_dir(repo.path("")).env("AZURITE_ACCOUNTS", format!("rbc:{key}"));
    let server = launch(&mut azurite, &format!("{ip}:10000"));
    Ran::of(Command::new("node").args(["-e", MAKE_CONTAINER, &endpoint, key])).ok();
    exercise(repo, "AZURE_STORAGE_ACCOUNT_KEY", server);
}

/// The commands run in a network namespace that leads nowhere, and a mock there stands for each service.
fn the_metadata_service_is_asked_only_if_that_is_allowed() {
    let (network, repo) = (Network::new(), Repo::new());
    let (namespace, address) = (network.namespace("a"), "127.0.0.1:8080");
    let listen = || {
        let handle = std::fs::File::open(format!("/run/netns/{namespace}")).unwrap();
        rustix::thread::move_into_link_name_space(std::os::fd::AsFd::as_fd(&handle), None).unwrap();
        TcpListener::bind(address).unwrap()
    };
    std::fs::write(repo.path("key"), "ab".repeat(32)).unwrap();
    let list = |url: &str, variables: &[(&str, &str)]| {
        let mut list = command_in(Some(&namespace), program());
        list.env_clear().env("PATH", std::env::var_os("PATH").unwrap()).env("HOME", repo.path(""));
        for name in ["AWS_METADATA_ENDPOINT", "AWS_ENDPOINT_URL", "AZURE_MSI_ENDPOINT"] {
            list.env(name, format!("http://{address}"));
        }
        list.envs([("GCE_METADATA_HOST", address), ("GCE_METADATA_IP", address)]);
        list.env("AZURE_STORAGE_ACCOUNT_NAME", "rbc").envs(variables.iter().copied());
        list.args(["snapshot", "list", "--repo", url, "--source-key"]).arg(repo.path("key"));
        list
    };
    for (url, halves) in [
        ("s3://b", &[("AWS_ROLE_ARN", "role"), ("AWS_SECRET_ACCESS_KEY", "secret")][..]),
        ("gs://b", &[("GOOGLE_BUCKET", "b")]),
        ("az://b", &[("AZURE_CLIENT_ID", "id"), ("AZURE_TENANT_ID", "tenant")]),
    ] {
        let service = std::thread::scope(|scope| scope.spawn(listen).join().unwrap());
        service.set_nonblocking(true).unwrap();
        for variables in [&[], halves, &[("RBC_INSTANCE_CREDENTIALS", "no")]] {
            Ran::of(&mut list(url, variables)).fails(2, "--instance-credentials");
        }
        assert!(service.accept().is_err(), "{url} has asked");
        let _allowed = Background::start(list(url, &[]).arg("--instance-credentials"));
        eventually("the service is asked", || service.accept().ok());
    }
}
