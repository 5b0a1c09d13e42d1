//! The protocol, message by message, on the code that ships.

mod cast;
mod machines;
mod wire;

use futures::{FutureExt, StreamExt, stream};
use rbc_node::PeerError;
use rbc_recovery::{Commit, Settle};
use rbc_testkit::simulate;
use rbc_types::{BLOCK, DeviceError, Plaintext};
use tokio::task::JoinHandle;

use crate::cast::{Cast, SIZE, TIMEOUT};
use crate::wire::Kind::{self, Ack, Append, Appended, Batch, Join, Promise, Read};
use crate::wire::{LEDGER, settle};

/// How a write has ended, if it has.
fn outcome(write: &mut JoinHandle<Result<(), DeviceError>>) -> Option<Result<(), DeviceError>> {
    write.now_or_never().map(Result::unwrap)
}

#[test]
fn a_fua_write_waits_for_one_backup_and_a_plain_one_for_none() {
    simulate(async {
        let cast = Cast::new("abc", Commit::Disk).await;
        cast.wire.hold(&[('a', 'b', Batch), ('a', 'c', Batch), ('b', 'a', Ack)]);
        assert_eq!(outcome(&mut cast.write('a', 1, false).await), Some(Ok(())));
        let mut write = cast.write('a', 2, true).await;
        for message in [('a', 'b', Batch), ('b', 'a', Ack), ('a', 'b', Batch)] {
            cast.wire.deliver(message).await;
            assert_eq!(outcome(&mut write), None, "after {message:?}");
        }
        cast.wire.deliver(('b', 'a', Ack)).await;
        assert_eq!(outcome(&mut write), Some(Ok(())));
        assert!(cast.wire.has(('a', 'c', Batch)));
    });
}

#[test]
fn an_anchor_follows_the_disk_and_the_backup_and_outlives_a_lost_reply() {
    simulate(async {
        let cast = Cast::new("ab", Commit::Ledger).await;
        let (append, reply) = (('a', LEDGER, Append), (LEDGER, 'a', Appended));
        cast.wire.hold(&[append, reply]);
        cast.disks[&'a'].hang(true);
        let mut write = cast.write('a', 1, true).await;
        assert!(!cast.wire.has(append));
        cast.disks[&'a'].hang(false);
        cast.wire.deliver(append).await;
        cast.wire.lose(reply).await;
        cast.wire.deliver(append).await;
        assert_eq!(outcome(&mut write), None);
        // The repeat has met a conflict with itself (R8).
        cast.wire.deliver(reply).await;
        assert_eq!(outcome(&mut write), Some(Ok(())));
    });
}

#[test]
fn a_batch_that_comes_after_the_fence_completes_no_flush() {
    simulate(async {
        let cast = Cast::new("ab", Commit::Disk).await;
        assert_eq!(outcome(&mut cast.write('a', 1, true).await), Some(Ok(())));
        cast.wire.hold(&[('a', 'b', Batch), ('b', 'a', Promise), ('a', LEDGER, Read)]);
        let mut write = cast.write('a', 2, true).await;
        cast.node('b').set_takeover(true);
        // By now b has promised its own ballot, and a has not heard of it.
        cast.wire.lose(('b', 'a', Promise)).await;
        cast.wire.pass(('a', 'b', Batch)).await;
        cast.serves('b').await;
        assert_eq!(outcome(&mut write), Some(Err(DeviceError::Failed)));
        assert_eq!(cast.read('b').await, 1);
    });
}

#[test]
fn a_primary_that_lost_its_disk_serves_only_after_the_last_step_of_its_ballot() {
    simulate(async {
        let mut cast = Cast::new("ab", Commit::Disk).await;
        assert_eq!(outcome(&mut cast.write('a', 1, true).await), Some(Ok(())));
        let steps = [
            ('a', LEDGER, Append),
            ('a', 'b', Promise),
            ('a', 'b', Kind::Settle),
            ('a', 'b', Join),
            ('a', LEDGER, Append),
        ];
        cast.wire.hold(&steps);
        cast.restart('a').await;
        for step in steps {
            cast.wire.expect(step).await;
            assert!(
                steps.iter().all(|other| cast.wire.has(*other) == (*other == step)),
                "{step:?}"
            );
            assert!(cast.node('a').volume().is_none(), "before {step:?}");
            cast.wire.deliver(step).await;
        }
        assert_eq!(cast.read('a').await, 1);
    });
}

#[test]
fn a_ballot_that_is_outbid_before_its_activation_opens_no_device() {
    simulate(async {
        let cast = Cast::new("abc", Commit::Disk).await;
        assert_eq!(outcome(&mut cast.write('a', 1, true).await), Some(Ok(())));
        let append = ('b', LEDGER, Append);
        cast.wire.hold(&[append]);
        cast.node('b').set_takeover(true);
        cast.wire.deliver(append).await;
        cast.wire.expect(append).await;
        cast.node('b').set_takeover(false);
        cast.node('c').set_takeover(true);
        cast.serves('c').await;
        cast.wire.pass(append).await;
        assert_eq!(
            ['a', 'b', 'c'].map(|it| cast.node(it).volume().is_some()),
            [false, false, true]
        );
        assert_eq!(cast.read('c').await, 1);
    });
}

#[test]
fn a_ledger_that_forgets_an_activation_does_not_undo_what_reads_have_shown() {
    simulate(async {
        let mut cast = Cast::new("ab", Commit::Disk).await;
        assert_eq!(outcome(&mut cast.write('a', 1, true).await), Some(Ok(())));
        cast.wire.hold(&[('a', 'b', Batch)]);
        assert_eq!(outcome(&mut cast.write('a', 2, false).await), Some(Ok(())));
        cast.node('a').stop().await.unwrap();
        cast.crash('a');
        cast.node('b').set_takeover(true);
        cast.serves('b').await;
        assert_eq!(cast.read('b').await, 1);

        // Only a has the second write, and the record once more calls it the primary.
        cast.crash('b');
        cast.wire.ledger.forget_last();
        cast.wire.pass(('a', 'b', Batch)).await;
        for name in ['b', 'a'] {
            cast.start(name, name, cast.disks[&name].clone()).await;
        }
        tokio::time::sleep(TIMEOUT * 3).await;
        assert_eq!(cast.node('a').record().active.as_ref().unwrap().primary.name, "a");
        assert!(cast.node('a').volume().is_none(), "it reads {}", cast.read('a').await);
        let reason = cast.node('a').status().await.reason.unwrap();
        assert!(reason.contains("the ledger has gone back"), "{reason}");
    });
}

#[test]
fn a_growth_takes_no_write_until_the_disks_would_show_up_a_ledger_that_forgets_it() {
    simulate(async {
        let cast = Cast::new("ab", Commit::Disk).await;
        let (join, volume) = (('a', 'b', Join), cast.node('a').volume().unwrap());
        let write = || volume.write(SIZE * BLOCK as u64, Plaintext::copy_of(&[1; BLOCK]), true);
        cast.wire.hold(&[join]);
        let meanwhile = async {
            cast.wire.expect(join).await;
            assert_eq!(cast.node('a').record().size(), 2 * SIZE);
            assert_eq!(cast.node('a').status().await.size, Some(SIZE * BLOCK as u64));
            assert_eq!(write().now_or_never(), Some(Err(DeviceError::OutOfRange)));
            cast.wire.deliver(join).await;
        };
        let grow = async { (cast.node('a').grow(None).await, write().await) };
        assert_eq!(tokio::join!(grow, meanwhile).0, (Ok(2 * SIZE), Ok(())));
    });
}

#[test]
fn no_peer_can_change_a_primarys_copy_in_its_own_ballot() {
    simulate(async {
        let cast = Cast::new("ab", Commit::Disk).await;
        let (service, volume) = (cast.node('a').service(), cast.node('a').volume().unwrap());
        let (active, refused) =
            (volume.configuration(), PeerError::Refused("it is the primary".into()));
        let (ballot, to, position) = (active.ballot(), active.primary.identity, active.anchor);
        // It is in the open batch when the requests come.
        volume.write(0, Plaintext::copy_of(&[1; BLOCK]), false).await.unwrap();
        let request =
            Settle { ballot, to, position, floor: position.index, check_tree: false, size: 0 };
        assert_eq!(service.settle(request).await, Err(refused.clone()));
        assert_eq!(
            service.replicate(ballot, to, stream::empty().boxed()).await.err(),
            Some(refused)
        );
        settle().await;
        assert_eq!(cast.read('a').await, 1);
    });
}

#[test]
fn a_cached_read_takes_no_lock_that_excludes_another_threads() {
    simulate(async {
        let cast = Cast::new("ab", Commit::Disk).await;
        assert_eq!(outcome(&mut cast.write('a', 1, true).await), Some(Ok(())));
        // A checkpoint moves the leaf into the tree.
        tokio::time::sleep(std::time::Duration::from_secs(40)).await;
        let volume = cast.node('a').volume().unwrap();
        volume.read(0, BLOCK).await.unwrap();
        let mut locks = rbc_types::locks_of(volume.read(0, BLOCK)).await;
        locks.retain(|(guarded, _)| {
            !guarded.contains("rbc_testkit") && !guarded.contains("fastrand")
        });
        // The last is this thread's own list of requests to the disk.
        let own = (std::any::type_name::<std::collections::VecDeque<(u64, usize)>>(), false);
        assert_eq!(
            locks,
            [("rbc_store::state::State", true), ("rbc_store::tree::Cache", true), own, own]
        );
    });
}
