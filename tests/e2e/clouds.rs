//! Nodes and endorsers on Azure and TDX, under test roots, with a real TPM.

use std::fs;
use std::net::TcpListener;
use std::process::Command;

use rbc_attest::Platform::{self, AzureSnp, AzureTdx, Snp, Tdx};
use rbc_attest::{AttestError, Attester, Check, Evidence};

use crate::attestation::{WAITS_FOR_KEY, is_blank, keep_key_off_the_nodes, waits};
use crate::harness::guest::{Guest, Makers, TDX_SVN};
use crate::harness::{
    Cluster, Endorsers, Model, Need, Ran, Spec, Suite, eventually, own_address, program,
};

pub(crate) const NEEDS: [Need; 4] =
    [Need::Root, Need::Program("openssl"), Need::Program("swtpm"), Need::Program("tpm2")];
pub(crate) const MONTH: u64 = 30 * 86_400;

pub(crate) fn add(suite: &mut Suite) {
    for (name, platform) in [("azure_snp", AzureSnp), ("azure_tdx", AzureTdx), ("tdx", Tdx)] {
        let name = format!("keyless_nodes_start_restart_and_refuse_impostors_on_{name}");
        suite.add(module_path!(), &name, &NEEDS, move || keyless_nodes(platform));
    }
    crate::tests!(suite, &NEEDS;
        one_volume_mixes_all_platforms,
        endorsers_attest_on_each_platform,
        a_guest_that_was_broken_into_cannot_state_another_configuration,
        old_collateral_is_a_warning_and_old_firmware_a_refusal,
        evidence_is_collected_and_explained_on_each_platform,
        only_the_given_metadata_service_is_contacted,
    );
}

/// A volume whose nodes a, b and so on are these guests.
fn volume(makers: &Makers, guests: &[Guest]) -> Cluster {
    let nodes = &["a", "b", "c", "d"][..guests.len()];
    let mut cluster = Cluster::create(Spec { nodes, init: &["--f=1"], ..Spec::default() });
    cluster.configure(&makers.policy(guests));
    keep_key_off_the_nodes(&mut cluster);
    for (node, guest) in nodes.iter().zip(guests) {
        cluster.configure_node(node, |text| guest.settled(&text));
    }
    cluster
}

fn start_keyless(cluster: &mut Cluster, nodes: &[&str]) {
    nodes.iter().for_each(|node| cluster.serve_until(node, None));
    nodes.iter().for_each(|node| drop(waits(cluster, node, WAITS_FOR_KEY)));
}

fn keyless_nodes(platform: Platform) {
    let makers = Makers::new(MONTH);
    let guests = [(); 3].map(|()| makers.guest(platform));
    let (mut cluster, mut model) = (volume(&makers, &guests), Model::new());
    start_keyless(&mut cluster, &["a", "b"]);
    cluster.rbc("operator", &["provision", "a"]).ok();
    cluster.wait("a", "b is a member", |status| status["nodes"][1]["complete"] == true);
    cluster.snapshot("a", "old");
    model.fill(&mut cluster.client("a"));

    // Each impostor's own policy admits it, so that the others have to refuse it.
    let honest = fs::read_to_string(cluster.config()).unwrap();
    let (settings, third) = (honest.split("[attestation]").next().unwrap(), &guests[2]);
    let verify = |cluster: &Cluster, guest: &Guest| {
        let mut verify = cluster.command("operator");
        verify.args(["attest", "verify", "--policy"]).arg(cluster.config());
        Ran::of(verify.arg("--evidence").arg(guest.evidence()))
    };
    assert!(verify(&cluster, &guests[0]).ok().contains("the guest has measured this one"));
    let refused = |cluster: &mut Cluster, guest: &Guest, text: &str, check: &str| {
        cluster.configure_node("c", |_| guest.settled(text));
        start_keyless(cluster, &["c"]);
        let refusal = format!("the report fails the {check} check");
        cluster.rbc("operator", &["provision", "c"]).fails(1, &refusal);
        cluster.await_log("a", &format!("node \"c\" does not get the volume key: {refusal}"), 1);
        cluster.stop("c");
    };
    third.boot(2);
    refused(&mut cluster, third, &format!("{settings}{}", makers.policy([third])), "image");
    let stranger = makers.guest(platform);
    stranger.replace_firmware();
    let check = if platform == Tdx { "image" } else { "paravisor" };
    refused(&mut cluster, &stranger, &format!("{settings}{}", makers.policy([&stranger])), check);
    third.boot(1);
    refused(&mut cluster, third, &format!("on_backup_loss = 'block'\n{honest}"), "configuration");

    // It has run the host's configuration since it booted.
    verify(&cluster, third).fails(1, "the configuration check");
    cluster.configure_node("c", |text| third.settled(&text));
    cluster.serve_until("c", None);
    waits(&cluster, "c", "holds another configuration");
    assert!(is_blank(&cluster, "c"));
    third.boot(1);
    cluster.protected("a");

    // First the process starts again, and then the guest, on an old disk.
    for reboots in [false, true] {
        cluster.kill(&["a"]);
        if reboots {
            cluster.restore("a", "old");
            guests[0].boot(1);
        }
        cluster.serve("a");
        cluster.protected("a");
        model.check(&mut cluster.client("a"));
    }
}

fn one_volume_mixes_all_platforms() {
    let makers = Makers::new(MONTH);
    let guests = [AzureSnp, Tdx, AzureTdx, Snp].map(|platform| makers.guest(platform));
    let (mut cluster, mut model) = (volume(&makers, &guests), Model::new());
    // This must not commit the guest to a configuration.
    let doctor = cluster.rbc("b", &["doctor"]).stdout;
    assert!(doctor.contains("the node will measure its configuration"), "{doctor}");
    assert!(cluster.rbc("b", &["doctor"]).stdout.contains("will measure"));
    start_keyless(&mut cluster, &["a", "b", "c", "d"]);
    cluster.rbc("operator", &["provision", "d"]).ok();
    cluster.protected("a");
    model.fill(&mut cluster.client("a"));
    cluster.kill(&["a"]);
    cluster.attach("c", &["--takeover"]).ok();
    model.check(&mut cluster.client("c"));
}

fn endorsers_attest_on_each_platform() {
    let (makers, mut endorsers) = (Makers::new(MONTH), Endorsers::new());
    let guests = [AzureSnp, AzureTdx, Tdx].map(|platform| makers.guest(platform));
    let policy = makers.policy(&guests);
    fs::write(endorsers.path("policy"), &policy).unwrap();
    let start = |endorsers: &mut Endorsers, nth: usize, policy: &str| {
        fs::write(endorsers.path("own"), guests[nth].settled(policy)).unwrap();
        endorsers.kill(nth);
        endorsers.start(nth, &["--policy=own"]);
    };
    let named = endorsers.start_three(&[]);
    (0..3).for_each(|nth| start(&mut endorsers, nth, &policy));
    // On Azure, the report for an endorser's next key takes up to two seconds.
    let recruit = |endorsers: &Endorsers, line: &str| {
        eventually("each has its report", || {
            let ran = endorsers.ledger(&format!("{line} --key key --policy policy"));
            (!ran.stderr.contains("waiting for its report")).then_some(ran)
        })
    };
    let init = format!("init --store file:store {named}");
    endorsers.url = recruit(&endorsers, &init).ok().trim().into();
    for (nth, guest) in guests.iter().enumerate() {
        guest.boot(2);
        start(&mut endorsers, nth, &makers.policy([guest]));
        recruit(&endorsers, "replace").fails(1, "the image check");
        guest.boot(1);
        start(&mut endorsers, nth, &policy);
        recruit(&endorsers, "replace").ok();
    }
    endorsers.ledger("status").ok();
}

/// Root in a guest can have anything signed, but cannot take a measurement back.
fn a_guest_that_was_broken_into_cannot_state_another_configuration() {
    let makers = Makers::new(MONTH);
    for guest in [AzureSnp, AzureTdx, Tdx].map(|platform| makers.guest(platform)) {
        fs::write(makers.path("policy"), makers.policy([&guest])).unwrap();
        let (policy, source) = (rbc_config::read_policy(&makers.path("policy")), &guest.source);
        let (policy, source) = (policy.unwrap().0, source.clone());
        let victim = Attester { policy, source, subject: [1; 16], configuration: [2; 32] };
        victim.measure().unwrap();
        let (honest, _) = victim.prove(b"key").unwrap();
        let judge =
            |evidence: &Evidence| victim.check_evidence(&evidence.encode().unwrap(), b"key");
        let honest = Evidence::decode(&honest).unwrap();
        assert_eq!(judge(&honest), Ok([2; 32]));

        guest.boot(1);
        let forge = |data| guest.source.collect(&data, 0).unwrap();
        assert_eq!(judge(&forge(honest.data())), Err(AttestError::Unmeasured));
        guest.source.measure(&[3; 32]).unwrap();
        let forged = forge(honest.data());
        assert!(matches!(judge(&forged), Err(AttestError::Refused(Check::Configuration, _))));
        if guest.platform == Tdx {
            continue;
        }

        // The same TPM has quoted good PCRs in another boot, for another request.
        guest.boot(1);
        victim.measure().unwrap();
        let (mut files, folder) = (forged.files(), tempfile::tempdir().unwrap());
        let is_the_tpms =
            |name: &str| ["tpm", "pcrs", "nonce"].iter().any(|it| name.starts_with(it));
        files.extend(forge([0; 64]).files().into_iter().filter(|(name, _)| is_the_tpms(name)));
        files.iter().for_each(|(name, bytes)| fs::write(folder.path().join(name), bytes).unwrap());
        let spliced = judge(&Evidence::from_folder(folder.path()).unwrap());
        assert!(matches!(spliced, Err(AttestError::Refused(Check::Binding, _))), "{spliced:?}");
    }
}

fn old_collateral_is_a_warning_and_old_firmware_a_refusal() {
    let makers = Makers::new(0);
    let guests = [Tdx, AzureTdx].map(|platform| makers.guest(platform));
    let mut cluster = volume(&makers, &guests);
    eventually("the collateral has expired", || {
        let mut verify = cluster.command("operator");
        verify.args(["attest", "verify", "--evidence"]).arg(guests[0].evidence());
        Ran::of(verify.arg("--policy").arg(cluster.config()))
            .stderr
            .contains("expired")
            .then_some(())
    });
    start_keyless(&mut cluster, &["a", "b"]);
    cluster.rbc("operator", &["provision", "a"]).ok();
    cluster.protected("a");
    for node in ["a", "b"] {
        cluster.await_log(node, "so it lacks what Intel has found since", 1);
        assert!(cluster.rbc(node, &["doctor"]).stdout.contains("expired at"));
        cluster.stop(node);
    }

    let floor = "evaluation = 20";
    for (svn, to, reason) in [
        (3, floor, "Intel calls its firmware OutOfDate"),
        (3, "evaluation = 20\nallow = 'OutOfDate'", WAITS_FOR_KEY),
        (1, "evaluation = 20\nallow = 'OutOfDate'", "Revoked"),
        (5, "evaluation = 21", "give that machine newer collateral"),
    ] {
        guests[0].edit(TDX_SVN, &[svn]);
        guests[0].boot(1);
        cluster.configure_node("a", |text| guests[0].settled(&text.replace(floor, to)));
        cluster.serve_until("a", None);
        waits(&cluster, "a", reason);
        cluster.stop("a");
    }
}

fn evidence_is_collected_and_explained_on_each_platform() {
    let (makers, challenge) = (Makers::new(MONTH), "5a".repeat(32));
    for guest in [Snp, AzureSnp, AzureTdx, Tdx].map(|platform| makers.guest(platform)) {
        let (policy, evidence) = (makers.path("policy"), guest.evidence());
        fs::write(&policy, makers.policy([&guest])).unwrap();
        let verify = |options: &[&str]| {
            let mut verify = Command::new(program());
            Ran::of(verify.args(["attest", "verify", "--evidence"]).arg(&evidence).args(options))
        };
        let strict = ["--policy", policy.to_str().unwrap(), "--challenge", &challenge];
        verify(&strict).fails(1, "the binding check");
        assert!(Ran::of(guest.report().args(&strict[2..])).ok().contains("not from hardware"));
        let said = verify(&strict).ok();
        let shown = ["ok  debug", "ok  minimum TCB", "ok  binding", &guest.platform.to_string()];
        assert!(shown.iter().all(|text| said.contains(text)), "{said}");
        let is_amds = matches!(guest.platform, Snp | AzureSnp);
        verify(&[]).fails(1, if is_amds { "the chain check" } else { "under Intel's root" });

        let rival = if guest.platform == Tdx { "hcl-report.bin" } else { "quote.bin" };
        fs::write(evidence.join(rival), "").unwrap();
        Ran::of(&mut guest.report()).fails(2, "from another platform");
    }
}

fn only_the_given_metadata_service_is_contacted() {
    let makers = Makers::new(MONTH);
    let (mut snp, mut tdx) = (makers.guest(AzureSnp), makers.guest(AzureTdx));
    let bystander = TcpListener::bind((own_address(), 0)).unwrap();
    bystander.set_nonblocking(true).unwrap();
    let url = format!("http://{}", bystander.local_addr().unwrap());
    Ran::of(tdx.report().envs(["ALL_PROXY", "HTTP_PROXY", "http_proxy"].map(|it| (it, &url)))).ok();

    let redirector = TcpListener::bind((own_address(), 0)).unwrap();
    snp.source.metadata_url = Some(format!("http://{}", redirector.local_addr().unwrap()));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let (mut client, _) = redirector.accept().unwrap();
            let answer =
                format!("HTTP/1.1 307 Moved\r\nLocation: {url}/\r\nContent-Length: 0\r\n\r\n");
            std::io::Write::write_all(&mut client, answer.as_bytes()).unwrap();
            std::io::copy(&mut client, &mut std::io::sink()).ok();
        });
        Ran::of(&mut snp.report()).fails(1, "check metadata_url");
    });
    assert!(bystander.accept().is_err());

    (snp.source.metadata_url, tdx.source.metadata_url) = (None, None);
    assert!(Ran::of(&mut snp.report()).ok().contains("The host did not supply the VCEK"));
    Ran::of(&mut tdx.report()).fails(1, "set metadata_url");
}
