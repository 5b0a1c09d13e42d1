//! Repositories in S3 and Azure, on servers that the tests start, and where the credentials come from.

use std::net::TcpListener;

use crate::harness::repo::{Background, Repo, contents, noise};
use crate::harness::{
    Cluster, Need, Network, Provider, Ran, Spec, Store, Suite, command_in, eventually, program,
};

pub(crate) fn add(suite: &mut Suite) {
    crate::tests!(suite, Provider::S3.needs(); s3_keeps_snapshots);
    crate::tests!(suite, Provider::Azure.needs(); azure_keeps_snapshots);
    crate::tests!(suite, &[Need::Root, Need::Program("ip")]; the_metadata_service_is_asked_only_if_that_is_allowed);
}

/// All that a repository is for, then with a wrong secret, and then without the `server`.
fn exercise(server: Store, url: &str, endpoint: &'static str) {
    let (mut repo, credentials @ [_, (secret, _)]) = (Repo::new(), server.provider.credentials());
    repo.url = url.into();
    repo.variables = vec![(endpoint, server.provider.endpoint(&server.address))];
    repo.variables.extend(credentials.map(|(name, value)| (name, value.into())));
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
    exercise(Store::start(Provider::S3), "s3://backups/a volume/pg", "AWS_ENDPOINT_URL");
}

fn azure_keeps_snapshots() {
    exercise(Store::start(Provider::Azure), "az://backups/pg", "AZURE_STORAGE_ENDPOINT");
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
