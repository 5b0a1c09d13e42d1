//! One test for each attack. `campaigns` mixes them at random.

use std::collections::BTreeSet;

use rbc_lcm::{Client, Error, Key, Server};

use crate::lab::{Host, Log, start};

#[test]
fn a_rollback_is_reported_to_the_client_that_lost_something_and_then_to_all() {
    let (mut host, _, mut clients) = start(2);
    let mut old = host.clone();
    host.run(&mut clients[0], b"a").unwrap();
    assert_eq!(old.run(&mut clients[0], b"b"), Err(Error::Forked));
    assert_eq!(old.run(&mut clients[1], b"c"), Err(Error::Forked));
    assert!(old.server().is_halted() && old.log().is_empty());
    // The true state does not make a client forget, nor does a restart.
    let mut restarted = Client::restore(&clients[0].save()).unwrap();
    assert_eq!(host.run(&mut restarted, b"d"), Err(Error::Forked));
}

#[test]
fn forks_cannot_be_joined_even_at_the_same_sequence_number() {
    let (mut left, _, mut clients) = start(3);
    let mut right = left.clone();
    left.run(&mut clients[0], b"l").unwrap();
    right.run(&mut clients[1], b"r").unwrap();
    clients[2].invoke(b"both").unwrap();
    right.answer(clients[2].request()).unwrap();
    let reply = left.answer(clients[2].request()).unwrap();
    assert_eq!(clients[2].complete(&reply).unwrap().sequence, 2);
    assert_eq!(right.run(&mut clients[2], b"x"), Err(Error::Forked));
}

#[test]
fn the_same_requests_on_an_old_state_make_another_history() {
    let (mut host, _, mut clients) = start(1);
    let mut again = host.clone();
    clients[0].invoke(b"a").unwrap();
    again.answer(clients[0].request()).unwrap();
    let reply = host.answer(clients[0].request()).unwrap();
    clients[0].complete(&reply).unwrap();
    assert_eq!(again.run(&mut clients[0], b"b"), Err(Error::Forked));
}

#[test]
fn a_late_reply_says_nothing_of_what_its_client_has_not_seen() {
    let (mut host, _, mut clients) = start(3);
    clients[0].invoke(b"a").unwrap();
    host.answer(clients[0].request()).unwrap();
    let mut fork = host.clone();
    assert!(host.settle(&mut clients[1..]) > 1);
    let reply = host.answer(clients[0].request()).unwrap();
    assert_eq!(clients[0].complete(&reply).unwrap().stable, 1);
    let alone = fork.run(&mut clients[0], b"b").unwrap();
    assert_eq!((alone.sequence, alone.stable), (2, 1));
}

#[test]
fn a_replayed_request_runs_once_and_a_replayed_reply_is_refused() {
    let (mut host, _, mut clients) = start(2);
    let (mut requests, mut replies) = (Vec::new(), Vec::new());
    for operation in [b"a", b"b", b"c"] {
        clients[0].invoke(operation).unwrap();
        requests.extend(clients[0].request());
        replies.push(host.answer(clients[0].request()).unwrap());
        clients[0].complete(replies.last().unwrap()).unwrap();
    }
    replies.extend(host.batch(&requests).into_iter().flatten());
    assert_eq!((replies.len(), host.log()), (6, b"abc".into()));
    for client in &mut clients {
        client.invoke(b"d").unwrap();
        replies.iter().for_each(|reply| assert_eq!(client.complete(reply), Err(Error::Replayed)));
        assert_eq!(client.complete(&client.request().unwrap()), Err(Error::Unreadable));
        client.complete(&host.answer(client.request()).unwrap()).unwrap();
    }
}

#[test]
fn only_a_majority_makes_operations_stable() {
    for (count, apart) in [(2, 1), (3, 1), (3, 2), (4, 2), (4, 3), (5, 2), (5, 3)] {
        let (mut fork, _, mut clients) = start(count);
        fork.settle(&mut clients);
        let first = fork.run(&mut clients[0], b"x").unwrap().sequence;
        let stable = (0..5).map(|_| fork.settle(&mut clients[..apart])).max().unwrap();
        assert_eq!(stable >= first, 2 * apart > count, "{apart} of {count}");
    }
}

#[test]
fn a_minority_cannot_become_a_majority_by_changing_the_group() {
    let (mut fork, mut admin, mut clients) = start(5);
    let key = fork.remove(&mut admin, 5).unwrap();
    clients[..2].iter_mut().for_each(|client| client.rekey(key.clone()));
    assert_eq!(fork.settle(&mut clients[..2]), 0);
    assert_eq!(fork.remove(&mut admin, 4).err(), Some(Error::Unsettled));
    assert_eq!(fork.add(&mut admin).err(), Some(Error::Unsettled));
    assert_eq!(fork.settle(&mut clients[..2]), 0);
}

#[test]
fn a_removed_client_is_locked_out_and_a_new_one_notices_a_state_without_it() {
    let (mut host, mut admin, mut clients) = start(3);
    let mut removed = clients.pop().unwrap();
    let key = host.remove(&mut admin, removed.id()).unwrap();
    assert_eq!(host.run(&mut removed, b"x"), Err(Error::Unreadable));
    clients.iter_mut().for_each(|client| client.rekey(key.clone()));
    host.settle(&mut clients);

    let mut old = host.clone();
    let mut added = host.add(&mut admin).unwrap();
    assert_eq!((added.id(), host.run(&mut added, b"new").unwrap().result), (4, b"new".into()));
    assert_eq!(old.clone().add(&mut admin).err(), Some(Error::Forked));
    assert_eq!(old.run(&mut added, b"x"), Err(Error::Forked));
}

#[test]
fn a_removal_that_is_rolled_back_and_replayed_gives_another_key() {
    let (mut host, mut admin, mut clients) = start(2);
    let mut old = host.clone();
    admin.remove(2).unwrap();
    let request = admin.request();
    admin.complete(&host.answer(request.clone()).unwrap()).unwrap();
    clients[0].rekey(admin.group_key().clone());
    old.run(&mut clients[1], b"late").unwrap();
    old.answer(request).unwrap();
    assert_eq!(old.run(&mut clients[0], b"x"), Err(Error::Unreadable));
}

#[test]
fn a_migrated_state_opens_on_the_next_host_alone_and_the_old_one_is_a_fork() {
    let (mut origin, _, mut clients) = start(1);
    origin.run(&mut clients[0], b"a").unwrap();
    let key = Key::random();
    let mut next = Host { state: origin.server().migrate(&key), key };
    assert_eq!(Server::<Log>::open(&origin.key, &next.state).err(), Some(Error::Unreadable));
    assert_eq!(next.run(&mut clients[0], b"b").unwrap().result, b"ab");
    assert_eq!(origin.run(&mut clients[0], b"c"), Err(Error::Forked));
}

#[test]
fn the_same_work_after_a_rollback_never_repeats_a_nonce() {
    let (host, _, mut clients) = start(1);
    clients[0].invoke(b"secret").unwrap();
    let (saved, mut nonces) = (clients[0].save(), BTreeSet::new());
    for _ in 0..1000 {
        let (mut again, request) = (host.clone(), Client::restore(&saved).unwrap().request());
        let reply = again.answer(request.clone()).unwrap();
        for sealed in [request.unwrap(), reply, again.state] {
            assert!(nonces.insert(*sealed.last_chunk::<12>().unwrap()));
            assert!(!sealed.windows(6).any(|window| window == b"secret"));
        }
    }
}

#[test]
fn changed_or_shortened_data_is_refused_and_raises_no_alarm() {
    let (mut host, _, mut clients) = start(1);
    let client = &mut clients[0];
    let spoiled = |bytes: &[u8]| {
        let flip = |at: usize| [&bytes[..at], &[bytes[at] ^ 1], &bytes[at + 1..]].concat();
        Vec::from_iter((0..bytes.len()).flat_map(|at| [flip(at), bytes[..at].to_vec()]))
    };
    client.invoke(b"a").unwrap();
    let before = host.state.clone();
    let replies = host.batch(&spoiled(&client.request().unwrap()));
    assert!(replies.iter().all(|reply| *reply == Err(Error::Unreadable)) && host.state == before);
    for state in spoiled(&host.state) {
        assert_eq!(Server::<Log>::open(&host.key, &state).err(), Some(Error::Unreadable));
    }
    let reply = host.answer(client.request()).unwrap();
    spoiled(&reply)
        .iter()
        .for_each(|reply| assert_eq!(client.complete(reply), Err(Error::Unreadable)));
    assert_eq!(client.complete(&reply).unwrap().result, b"a");
}
