//! Mistakes of an application's own.

use rbc_lcm::{Admin, Client, Error, Key, MAX_CLIENTS, MAX_OPERATION_BYTES, Server, found};

use crate::lab::{Log, start};

#[test]
fn a_client_has_constant_state_and_one_operation_at_a_time() {
    let (mut host, _, mut clients) = start(3);
    let size = clients[0].save().len();
    for _ in 0..50 {
        host.settle(&mut clients);
    }
    assert_eq!(clients[0].invoke(&vec![0; MAX_OPERATION_BYTES + 1]), Err(Error::TooLarge));
    assert_eq!((clients[0].save().len(), clients[0].request()), (size, None));
    clients[0].invoke(b"a").unwrap();
    assert_eq!(clients[0].invoke(b"b"), Err(Error::Busy));
}

#[test]
fn an_old_copy_of_a_client_is_told_so_and_harms_nobody() {
    let (mut host, _, mut clients) = start(1);
    let old = clients[0].save();
    for expected in ["a", "aa", "aaa"] {
        assert_eq!(host.run(&mut clients[0], b"a").unwrap().result, expected.as_bytes());
        assert_eq!(host.run(&mut Client::restore(&old).unwrap(), b"a"), Err(Error::Outdated));
    }
}

#[test]
fn a_group_keeps_within_its_bounds() {
    for count in [0, MAX_CLIENTS + 1] {
        assert_eq!(found(Log::default(), count, &Key::random()).err(), Some(Error::GroupSize));
    }
    let (mut host, mut admin, _) = start(MAX_CLIENTS);
    assert_eq!(host.add(&mut admin).err(), Some(Error::GroupSize));
    let (mut host, mut admin, mut clients) = start(1);
    for (id, error) in [(0, Error::NoSuchClient), (2, Error::NoSuchClient), (1, Error::GroupSize)] {
        assert_eq!(host.remove(&mut admin, id).err(), Some(error));
    }
    assert_eq!(host.run(&mut clients[0], b"a").unwrap().sequence, 4);
}

#[test]
fn no_newcomer_is_left_after_a_refusal_or_its_removal() {
    let (mut host, mut admin, mut clients) = start(3);
    host.add(&mut admin).unwrap();
    assert!(host.add(&mut admin).is_err() && admin.newcomer().is_none());
    host.settle(&mut clients);
    let id = host.add(&mut admin).unwrap().id();
    host.settle(&mut clients);
    assert!(host.remove(&mut admin, id).is_ok() && admin.newcomer().is_none());
}

#[test]
fn a_newer_format_and_the_wrong_file_are_refused() {
    let (mut host, admin, clients) = start(1);
    assert_eq!(Client::restore(&admin.save()).err(), Some(Error::Unreadable));
    assert_eq!(Admin::restore(&clients[0].save()).err(), Some(Error::Unreadable));
    let mut saved = clients[0].save();
    (saved[0], host.state[0]) = (2, 2);
    assert_eq!(Client::restore(&saved).err(), Some(Error::Newer(2)));
    assert_eq!(Server::<Log>::open(&host.key, &host.state).err(), Some(Error::Newer(2)));
}
