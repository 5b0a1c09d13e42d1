//! A malicious host and an unlucky one, drawn from seeds.
//!
//! An operation is two bytes, its client's number and a count, so each result shows a history.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use rbc_lcm::{Admin, Client, Completed, Error, Key};

use crate::lab::{Host, start};

fn seeds() -> u64 {
    if std::env::var_os("RBC_SOAK").is_some() { 100_000 } else { 1000 }
}

struct Member {
    client: Client,
    saved: Vec<u8>,
    invoked: u8,
    completed: BTreeMap<u8, Completed>,
}

/// The honest parties. They check what they are told, and count what happens.
struct Users {
    seed: u64,
    admin: Admin,
    /// `None` while the administrator adds.
    removing: Option<u64>,
    members: Vec<Member>,
    gone: Vec<Member>,
    counts: BTreeMap<String, u64>,
}

impl Member {
    fn new(client: Client) -> Self {
        Self { saved: client.save().to_vec(), client, invoked: 0, completed: BTreeMap::new() }
    }

    fn view(&self) -> &[u8] {
        self.completed.last_key_value().map_or(&[], |(_, last)| &last.result)
    }

    /// Its next request, or the last one again.
    fn request(&mut self) -> Option<Vec<u8>> {
        if self.client.invoke(&[self.client.id() as u8, self.invoked + 1]).is_ok() {
            (self.saved, self.invoked) = (self.client.save().to_vec(), self.invoked + 1);
        }
        self.client.request()
    }

    fn complete(&mut self, reply: &[u8], seed: u64) -> Result<(), Error> {
        let new = self.client.complete(reply)?;
        self.saved = self.client.save().to_vec();
        assert!(new.stable <= new.sequence, "seed {seed}: it has not seen what is stable");
        assert!(
            new.result.ends_with(&[self.client.id() as u8, self.invoked]),
            "seed {seed}: another's result"
        );
        assert!(
            new.result.starts_with(self.view()),
            "seed {seed}: a history went back or sideways"
        );
        let operations = BTreeSet::from_iter(new.result.chunks(2)).len();
        assert_eq!(2 * operations, new.result.len(), "seed {seed}: an operation ran twice");
        if let Some(last) = self.completed.get(&(self.invoked - 1)) {
            assert!(new.sequence > last.sequence && new.stable >= last.stable, "seed {seed}");
        }
        self.completed.insert(self.invoked, new);
        Ok(())
    }
}

impl Users {
    fn start(seed: u64, rng: &mut Rng, counts: BTreeMap<String, u64>) -> (Host, Self) {
        let (host, admin, clients) = start(rng.usize(1..=5));
        let members = clients.into_iter().map(Member::new).collect();
        (host, Self { seed, admin, removing: None, members, gone: Vec::new(), counts })
    }

    fn count(&mut self, event: &str) {
        *self.counts.entry(event.into()).or_default() += 1;
    }

    fn rekey(&mut self, nth: usize) {
        self.members[nth].client.rekey(self.admin.group_key().clone());
    }

    fn admin_request(&mut self, rng: &mut Rng) -> Option<Vec<u8>> {
        if self.admin.request().is_none() {
            let id = self.members[rng.usize(..self.members.len())].client.id();
            self.removing = rng.bool().then_some(id);
            if self.removing.is_some() { self.admin.remove(id) } else { self.admin.add() }.ok()?;
        }
        self.admin.request()
    }

    /// Shows a reply to everybody, and returns what the one that it was for has made of it.
    fn deliver(&mut self, reply: &[u8]) -> Option<Result<(), Error>> {
        let mut outcomes: Vec<_> =
            self.members.iter_mut().map(|member| member.complete(reply, self.seed)).collect();
        let changed = self.admin.complete(reply);
        self.admin = Admin::restore(&self.admin.save()).unwrap();
        match (changed, self.removing) {
            (Err(_), _) => {}
            (Ok(()), None) => {
                self.members.push(Member::new(self.admin.newcomer().unwrap()));
                self.count("added");
            }
            (Ok(()), Some(id)) => {
                self.gone.extend(self.members.extract_if(.., |it| it.client.id() == id));
                self.count("removed");
            }
        }
        outcomes.push(changed);
        outcomes.retain(|outcome| !matches!(outcome, Err(Error::Replayed | Error::Unreadable)));
        assert!(
            outcomes.len() <= 1 && !outcomes.contains(&Err(Error::Outdated)),
            "seed {}",
            self.seed
        );
        self.count(&outcomes.first().map_or("ignored".into(), |outcome| format!("{outcome:?}")));
        outcomes.pop()
    }

    /// Returns how many operations have been called stable.
    fn check_histories(&self) -> usize {
        let (all, seed) = (Vec::from_iter(self.members.iter().chain(&self.gone)), self.seed);
        let mut stable = Vec::from_iter(all.iter().flat_map(|member| {
            let limit = member.completed.values().map(|it| it.stable).max();
            member
                .completed
                .values()
                .filter(move |it| Some(it.sequence) <= limit)
                .map(|it| &it.result)
        }));
        stable.sort_by_key(|history| history.len());
        assert!(
            stable.is_sorted_by(|a, b| b.starts_with(a)),
            "seed {seed}: rival histories are stable"
        );
        for (one, other) in
            all.iter().flat_map(|one| all.iter().map(|other| (one.view(), other.view())))
        {
            let common = one.chunks(2).zip(other.chunks(2)).take_while(|(a, b)| a == b).count();
            let [one, other] =
                [one, other].map(|view| BTreeSet::from_iter(view.chunks(2).skip(common)));
            // The host can give one request to both sides, but not the client's next.
            let shared = Vec::from_iter(one.intersection(&other).map(|operation| operation[0]));
            assert!(shared.is_sorted_by(|a, b| a < b), "seed {seed}: forks were joined");
        }
        stable.len()
    }
}

fn run(play: fn(&mut Rng, Host, &mut Users), expected: &[&str]) {
    let mut counts = BTreeMap::new();
    for seed in 0..seeds() {
        let mut rng = Rng::with_seed(seed);
        let (host, mut users) = Users::start(seed, &mut rng, counts);
        play(&mut rng, host, &mut users);
        *users.counts.entry("stable".into()).or_default() += users.check_histories() as u64;
        counts = users.counts;
    }
    println!("{} seeds: {counts:?}", seeds());
    for event in expected {
        assert!(counts.get(*event) > Some(&(seeds() / 4)), "{event} is rare");
    }
}

/// It keeps every state and message, and mostly keeps each client on one fork.
fn malicious(rng: &mut Rng, host: Host, users: &mut Users) {
    let (mut forks, mut snapshots) = (vec![host.clone()], vec![host]);
    let (mut homes, mut requests, mut replies) = ([0; 256], Vec::new(), Vec::new());
    for _ in 0..150 {
        let nth = rng.usize(..users.members.len());
        let (id, any) = (users.members[nth].client.id() as usize, rng.usize(..forks.len()));
        match rng.u8(..100) {
            0..3 => {
                // A fork of a live state, which takes some of its clients along.
                forks.push(forks[any].clone());
                homes[..16]
                    .iter_mut()
                    .filter(|home| **home == any && rng.bool())
                    .for_each(|home| *home = forks.len() - 1);
            }
            3 => forks[any] = snapshots[rng.usize(..snapshots.len())].clone(),
            4 if rng.bool() => homes[id] = any,
            4 => {
                // It rebuilds a history from the recorded requests, in batches of its own.
                let mut fork = snapshots[rng.usize(..snapshots.len())].clone();
                for batch in requests.chunks(rng.usize(1..20)) {
                    let before = fork.clone();
                    replies.extend(fork.batch(batch).into_iter().flatten());
                    if fork.server().is_halted() {
                        fork = before;
                    }
                }
                forks.push(fork);
                homes[id] = forks.len() - 1;
            }
            5..10 => {
                let request = if rng.bool() {
                    users.members[nth].request()
                } else {
                    rng.choice(&requests).cloned()
                };
                let mut fork = forks[any].clone();
                replies.extend(fork.batch(request.as_slice()).into_iter().flatten());
                if !fork.server().is_halted() {
                    forks[any] = fork;
                }
            }
            10..15 => drop(rng.choice(&replies).map(|reply: &Vec<u8>| users.deliver(reply))),
            15..25 => {
                let Some(request) = users.admin_request(rng) else { continue };
                requests.push(request.clone());
                let before = users.members.len();
                users.deliver(&forks[homes[0]].answer(Some(request)).unwrap());
                if let Some(added) = users.members.get(before) {
                    homes[added.client.id() as usize] = homes[0];
                }
            }
            _ => {
                // A client on a fork without the removal gets on only with its old key.
                if homes[id] == homes[0] {
                    users.rekey(nth);
                }
                let Some(request) = users.members[nth].request() else { continue };
                let fork = &mut forks[homes[id]];
                let is_foreign = !fork.log().starts_with(users.members[nth].view());
                requests.push(request.clone());
                let Ok(reply) = fork.answer(Some(request)) else { continue };
                let outcome = users.deliver(&reply);
                assert!(
                    !is_foreign || outcome == Some(Err(Error::Forked)),
                    "seed {}: no alarm",
                    users.seed
                );
                snapshots.push(fork.clone());
                replies.push(reply);
            }
        }
    }
    let views = Vec::from_iter(users.members.iter().map(Member::view));
    if views.iter().any(|a| views.iter().any(|b| !a.starts_with(b) && !b.starts_with(a))) {
        users.count("split");
    }
}

#[test]
fn a_malicious_host_is_found_out_and_one_history_at_most_is_stable() {
    run(malicious, &["Ok(())", "Err(Forked)", "ignored", "added", "removed", "stable", "split"]);
}

/// It keeps the latest state, but all else fails: processes, stores and the network.
fn unlucky(rng: &mut Rng, mut host: Host, users: &mut Users) {
    let (mut server, mut requests, mut replies) = (host.server(), Vec::new(), Vec::new());
    // Mostly the newest, and it may stay to arrive again.
    let receive = |rng: &mut Rng, queue: &mut Vec<Vec<u8>>| match rng.u8(..4) {
        0 => rng.choice(&*queue).cloned(),
        1 => queue.last().cloned(),
        _ => queue.pop(),
    };
    for _ in 0..300 {
        let nth = rng.usize(..users.members.len());
        match rng.u8(..100) {
            0..30 => requests.extend(users.members[nth].request()),
            30..35 => requests.extend(users.admin_request(rng)),
            35..45 => users.rekey(nth),
            45..48 => {
                users.members[nth].client = Client::restore(&users.members[nth].saved).unwrap()
            }
            48..51 => server = host.server(),
            51 => {
                let key = Key::random();
                host = Host { state: server.migrate(&key), key };
                server = host.server();
                users.count("migrated");
            }
            52..70 => {
                let batch =
                    Vec::from_iter((0..rng.u8(1..6)).filter_map(|_| receive(rng, &mut requests)));
                let (is_kept, fails) = [(false, true), (true, true)]
                    .get(rng.usize(..8))
                    .copied()
                    .unwrap_or((true, false));
                let processed = server.process(batch, |state| {
                    if is_kept {
                        host.state = state.to_vec();
                    }
                    if fails { Err(()) } else { Ok(()) }
                });
                replies.extend(processed.into_iter().flatten().flatten());
                if fails && rng.bool() {
                    server = host.server();
                    users.count("crashed in a store");
                }
            }
            _ => {
                let outcome = receive(rng, &mut replies).and_then(|reply| users.deliver(&reply));
                assert_ne!(outcome, Some(Err(Error::Forked)), "seed {}", users.seed);
            }
        }
        assert!(!server.is_halted(), "seed {}: a false alarm", users.seed);
    }

    // The faults end. Every operation completes, and becomes stable.
    if let Some(request) = users.admin.request() {
        users.deliver(&host.answer(Some(request)).unwrap()).unwrap().ok();
    }
    let mut first_round = 0;
    for round in 0..4 {
        for nth in 0..users.members.len() {
            users.rekey(nth);
            let reply = host.answer(users.members[nth].request()).unwrap();
            assert_eq!(users.deliver(&reply), Some(Ok(())), "seed {}", users.seed);
            let last = &users.members[nth].completed[&users.members[nth].invoked];
            first_round = first_round.max(if round == 0 { last.sequence } else { 0 });
            assert!(round < 3 || last.stable >= first_round, "seed {}: not stable", users.seed);
        }
    }
    let log = host.log();
    for member in users.members.iter().chain(&users.gone) {
        assert!(log.starts_with(member.view()), "seed {}: a result was lost", users.seed);
    }
}

#[test]
fn honest_crashes_at_any_point_raise_no_alarm_and_lose_nothing() {
    run(
        unlucky,
        &["Ok(())", "ignored", "added", "removed", "stable", "migrated", "crashed in a store"],
    );
}
