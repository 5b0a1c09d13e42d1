//! Machines that hang, crawl, fill up or exist twice.

use std::time::Duration;

use rbc_recovery::Commit;
use rbc_testkit::simulate;
use rbc_types::DeviceError;
use tokio::time::{Instant, sleep};

use crate::cast::{Cast, TIMEOUT, blank_disk};
use crate::outcome;

async fn flushed(names: &str) -> Cast {
    let cast = Cast::new(names, Commit::Disk).await;
    assert_eq!(outcome(&mut cast.write('a', 1, true).await), Some(Ok(())));
    cast
}

#[test]
fn a_restarted_primary_does_without_either_backup_if_it_hangs_or_crawls() {
    for (laggard, hangs) in [('b', true), ('c', true), ('b', false), ('c', false)] {
        simulate(async {
            let mut cast = flushed("abc").await;
            cast.disks[&laggard].hang(hangs);
            // No request takes so long that the disk would count as hung.
            cast.disks[&laggard].slow_by(Duration::from_secs(9));
            let began = Instant::now();
            cast.restart('a').await;
            cast.serves('a').await;
            assert!(began.elapsed() < TIMEOUT * 2, "{laggard}: {:?}", began.elapsed());
            assert_eq!((cast.read('a').await, cast.node('a').status().await.anchored), (1, false));
        });
    }
}

#[test]
fn disks_that_fail_together_for_a_while_cost_no_consent() {
    for (order, is_orderly) in [("ab", true), ("ba", true), ("ab", false), ("ba", false)] {
        simulate(async {
            let mut cast = flushed("ab").await;
            cast.disks.values().for_each(|disk| disk.fail_one_in(1));
            // Both have it in memory, and neither on its disk.
            let write = cast.write('a', 2, true).await;
            assert_eq!(write.await.unwrap(), Err(DeviceError::Failed));
            cast.disks.values().for_each(|disk| disk.fail_one_in(0));
            for name in order.chars() {
                match is_orderly {
                    true => assert!(cast.node(name).stop().await.is_err()),
                    false => sleep(Duration::from_secs(2)).await,
                }
                cast.crash(name);
                cast.start(name, name, cast.disks[&name].clone()).await;
            }
            cast.serves('a').await;
            assert_eq!(cast.read('a').await, 1);
        });
    }
}

#[test]
fn a_second_process_of_the_primarys_name_waits_its_turn() {
    // With a backup as the witness, and with only the primary's own address.
    for has_backup in [true, false] {
        simulate(async {
            let mut cast = flushed("ab").await;
            let clone = blank_disk();
            clone.restore(cast.disks[&'a'].image());
            match has_backup {
                true => drop(cast.wire.nodes.lock().remove(&'a')),
                false => cast.crash('b'),
            }
            sleep(TIMEOUT * 2).await;
            cast.start('z', 'a', clone).await;
            sleep(TIMEOUT * 2).await;
            assert_eq!(outcome(&mut cast.write('a', 2, true).await), Some(Ok(())));
            let reason = cast.node('z').status().await.reason.unwrap();
            assert!(reason.contains("another process under this node's name"), "{reason}");
            let offer = cast.node('z').outage(&Default::default()).await;
            assert!(!offer.is_ok_and(|outage| outage.token.is_some()));
        });
    }
}

#[test]
fn a_primary_comes_back_once_the_namesake_that_replaced_it_has_gone() {
    simulate(async {
        let mut cast = flushed("ab").await;
        cast.start('z', 'a', blank_disk()).await;
        cast.node('z').set_takeover(true);
        cast.serves('z').await;
        sleep(TIMEOUT * 3).await;
        assert_eq!(outcome(&mut cast.write('z', 2, true).await), Some(Ok(())));
        assert!(cast.node('a').volume().is_none());
        cast.crash('z');
        cast.serves('a').await;
        assert_eq!(cast.read('a').await, 2);
    });
}

#[test]
fn a_disk_that_hangs_after_it_has_failed_makes_a_stop_unsafe() {
    simulate(async {
        let cast = flushed("ab").await;
        cast.disks[&'b'].fail_one_in(1);
        cast.write('a', 2, true).await.await.unwrap().unwrap();
        sleep(TIMEOUT).await;
        cast.disks[&'b'].fail_one_in(0);
        sleep(TIMEOUT).await;
        assert!(cast.node('b').status().await.safe_to_stop);
        cast.disks[&'b'].hang(true);
        sleep(TIMEOUT * 2).await;
        assert!(!cast.node('b').status().await.safe_to_stop);
    });
}
