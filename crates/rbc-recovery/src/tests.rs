//! One test for each way that a ballot's decisions can go.

use std::time::Duration;

use rbc_types::{
    Ballot, Digest, FinalMark, Identity, Offer, Position, Reach, Standing, VolumeId, WriteIndex,
};

use crate::*;

const NAMES: [&str; 3] = ["a", "b", "c"];
const ACTIVE: Ballot = Ballot(2);

/// The process of node `nth` that the active configuration lists.
fn member(nth: usize) -> Member {
    Member { name: NAMES[nth].into(), identity: Identity([1 + nth as u8; 32]) }
}

fn position(index: u64) -> Position {
    Position { ballot: ACTIVE, index: WriteIndex(index), ..Position::default() }
}

/// A volume with `f = 1` whose anchor is at write 5.
fn record(nodes: usize, members: usize, commit: Commit) -> Record {
    let names = NAMES[..nodes].iter().map(|name| name.to_string()).collect();
    let mut record = Record::new(VolumeId::default(), Some(1), 1, commit, names);
    let (primary, backups) = (member(0), (1..members).map(member).collect());
    record.propose(&Proposal { ballot: ACTIVE, by: member(0) }, &record.clone(), 1).unwrap();
    record.activate(&Configuration { primary, backups, f: 1, anchor: position(5) }).unwrap();
    record
}

fn crashed(nth: usize, index: u64) -> Report {
    let standing = Standing::at(Reach::exactly(position(index)));
    Report {
        node: Member { identity: Identity([100 + nth as u8; 32]), ..member(nth) },
        live: None,
        marks: Vec::new(),
        offer: Some(Offer { standing, held: WriteIndex(index) }),
        is_flawed: false,
        consent: None,
        capacity: 1,
    }
}

fn live(nth: usize, index: u64) -> Report {
    let report = crashed(nth, index);
    Report { node: member(nth), live: report.offer.map(|offer| offer.standing), ..report }
}

fn stopped(nth: usize, index: u64) -> Report {
    let mark =
        FinalMark { identity: member(nth).identity, standing: live(nth, index).live.unwrap() };
    Report { marks: vec![mark], ..crashed(nth, index) }
}

/// The source and the index that the first report's node would open from.
fn opens(record: &Record, reports: &[Report]) -> Result<(String, u64), Blocked> {
    designate(record, &reports[0], reports, &Laggards::new())
        .map(|plan| (plan.source.name, plan.position.index.0))
}

#[test]
fn a_restarted_primary_opens_from_its_live_backup() {
    assert_eq!(
        opens(&record(2, 2, Commit::Disk), &[crashed(0, 6), live(1, 9)]),
        Ok(("b".into(), 9))
    );
}

#[test]
fn a_restarted_process_cannot_answer_for_its_former_self() {
    let reports = [crashed(0, 9), crashed(1, 9)];
    assert_eq!(opens(&record(2, 2, Commit::Disk), &reports), Err(Blocked::Unproved));
}

#[test]
fn of_three_members_one_backup_proves_nothing_and_the_primarys_mark_is_enough() {
    let record = record(3, 3, Commit::Disk);
    assert_eq!(opens(&record, &[crashed(0, 9), live(1, 7)]), Err(Blocked::Unproved));
    assert_eq!(opens(&record, &[live(1, 7), live(2, 9)]), Ok(("c".into(), 9)));
    assert_eq!(opens(&record, &[stopped(0, 9)]), Ok(("a".into(), 9)));
}

#[test]
fn a_cloned_mark_counts_once() {
    let clone = Report { node: crashed(2, 7).node, ..stopped(1, 7) };
    assert_eq!(opens(&record(3, 3, Commit::Disk), &[stopped(1, 7), clone]), Err(Blocked::Unproved));
}

#[test]
fn an_anchor_admits_any_state_at_or_past_it() {
    for record in [record(2, 1, Commit::Disk), record(2, 2, Commit::Ledger)] {
        assert_eq!(opens(&record, &[crashed(0, 5)]), Ok(("a".into(), 5)));
        assert_eq!(opens(&record, &[crashed(0, 4)]), Err(Blocked::Behind(WriteIndex(5))));
    }
}

#[test]
fn a_state_that_lacks_flushed_data_waits_for_every_member() {
    let mut lacking = crashed(1, 7);
    lacking.offer.as_mut().unwrap().held = WriteIndex(4);
    let record = record(3, 2, Commit::Ledger);
    assert_eq!(opens(&record, std::slice::from_ref(&lacking)), Err(Blocked::Behind(WriteIndex(5))));
    assert_eq!(opens(&record, &[lacking.clone(), stopped(0, 9)]), Ok(("a".into(), 9)));
    assert_eq!(opens(&record, &[lacking, crashed(0, 0)]), Ok(("b".into(), 7)));
}

#[test]
fn a_write_that_no_disk_took_never_replaces_a_flushed_one() {
    let record = record(2, 2, Commit::Disk);
    let lacking = |mut report: Report| {
        report.offer = crashed(0, 9).offer.map(|it| Offer { held: WriteIndex(7), ..it });
        report
    };
    for reports in [[stopped(0, 7), stopped(1, 9)], [stopped(1, 9), stopped(0, 7)]] {
        let reports = reports.map(lacking);
        let plan = designate(&record, &reports[0], &reports, &Laggards::new()).unwrap();
        assert_eq!(plan.floor, WriteIndex(7));
    }
    let failed = Report { offer: None, capacity: 0, ..live(1, 9) };
    let reports = [lacking(crashed(0, 9)), failed];
    assert_eq!(opens(&record, &reports), Err(Blocked::Behind(WriteIndex(9))));
}

#[test]
fn a_disk_whose_mark_counts_is_not_overwritten_to_open() {
    let reports = [stopped(1, 7), stopped(2, 9)];
    assert_eq!(
        opens(&record(3, 3, Commit::Disk), &reports),
        Err(Blocked::NewerElsewhere("c".into()))
    );
}

fn flawed(report: Report) -> Report {
    Report { is_flawed: true, ..report }
}

#[test]
fn a_flawed_state_is_never_the_source() {
    let record = record(2, 2, Commit::Disk);
    assert_eq!(opens(&record, &[flawed(stopped(0, 9)), stopped(1, 8)]), Ok(("b".into(), 8)));
    for others in [vec![], vec![flawed(stopped(1, 8))], vec![crashed(1, 0)]] {
        let reports = [vec![flawed(stopped(0, 9))], others].concat();
        assert_eq!(opens(&record, &reports), Err(Blocked::Flawed("a".into())));
    }
}

#[test]
fn a_mark_gives_way_to_running_members_that_prove_the_floor() {
    let reports = [stopped(0, 9), live(1, 8)];
    let plan =
        designate(&record(2, 2, Commit::Disk), &reports[0], &reports, &Laggards::new()).unwrap();
    assert_eq!((&*plan.source.name, plan.ignores_own_mark), ("b", true));
    // Of three, one backup proves nothing.
    assert_eq!(opens(&record(3, 3, Commit::Disk), &reports), Ok(("a".into(), 9)));
}

#[test]
fn a_state_that_is_left_behind_has_the_source_checked() {
    let checks = |reports: &[Report]| {
        let plan =
            designate(&record(2, 2, Commit::Disk), &reports[0], reports, &Laggards::new()).unwrap();
        (plan.passed_over.len(), plan.leaves_a_state)
    };
    assert_eq!(checks(&[stopped(0, 9), stopped(1, 8)]), (1, true));
    assert_eq!(checks(&[stopped(0, 9), flawed(stopped(1, 8))]), (1, true));
    assert_eq!(checks(&[stopped(0, 9)]), (0, true));
    assert_eq!(checks(&[stopped(0, 9), stopped(1, 9)]), (0, false));
}

#[test]
fn a_disk_from_a_ballot_that_the_record_lacks_stops_the_opening() {
    let (record, mut ahead) = (record(2, 2, Commit::Disk), crashed(1, 20));
    ahead.offer.as_mut().unwrap().standing.head.position.ballot = Ballot(3);
    let blocked = Err(Blocked::RecordBehind("b".into()));
    assert_eq!(opens(&record, &[stopped(0, 9), ahead.clone()]), blocked);
    assert_eq!(opens(&record, &[live(0, 9), ahead]), blocked);
}

/// Both have crashed, and the operator has chosen b's disk.
fn consented() -> (Record, [Report; 2]) {
    let (mut record, mut reports) = (record(2, 2, Commit::Disk), [crashed(0, 3), crashed(1, 4)]);
    let rollback = candidates(ACTIVE, false, &reports)[0].rollback(&record);
    record.accept(rollback).unwrap();
    reports[1].consent = Some(rollback);
    (record, reports)
}

#[test]
fn consent_opens_the_chosen_state_and_is_void_in_the_next_ballot() {
    let (mut record, reports) = consented();
    assert_eq!(opens(&record, &reports), Ok(("b".into(), 4)));
    assert_eq!(opens(&record, &reports[..1]), Err(Blocked::Unproved));

    record.active.as_mut().unwrap().anchor.ballot = Ballot(3);
    assert_eq!(opens(&record, &reports), Err(Blocked::Unproved));
    let late = Rollback { held: WriteIndex(3), ..reports[1].consent.unwrap() };
    assert_eq!(record.accept(late), Err(RecordError::Changed));
}

#[test]
fn consent_ends_with_the_process_that_took_it() {
    assert_eq!(opens(&consented().0, &[crashed(0, 3), crashed(1, 4)]), Err(Blocked::Unproved));
}

#[test]
fn a_founding_opens_from_the_chosen_state_alone() {
    let (mut record, mut reports) = (record(2, 2, Commit::Disk), [stopped(0, 9), live(1, 8)]);
    record.found(ACTIVE.after(1000, 7), "a", position(8), WriteIndex(8));
    assert_eq!(opens(&record, &reports), Err(Blocked::Behind(WriteIndex(8))));
    reports[1].consent = record.consent().copied();
    assert_eq!(opens(&record, &reports), Ok(("b".into(), 8)));
}

#[test]
fn a_disk_with_more_data_outranks_an_opening_that_lacks_it() {
    let reports = [disk(0, reach(3, 9), Some(Reach::exactly(position(8))), 1), crashed(1, 4)];
    for (active, is_lost) in [(Ballot(0), true), (Ballot(3), false), (Ballot(1003), false)] {
        assert_eq!(candidates(active, is_lost, &reports)[0].node.name, "b", "{active}");
    }
}

fn reach(ballot: u64, index: u64) -> Reach {
    Reach::exactly(Position { ballot: Ballot(ballot), ..position(index) })
}

fn disk(nth: usize, head: Reach, parent: Option<Reach>, held: u64) -> Report {
    let offer = Offer { standing: Standing { head, parent }, held: WriteIndex(held) };
    Report { offer: Some(offer), ..crashed(nth, 0) }
}

/// The node that a consent in ballot 4 takes, whichever answers first.
fn best(mut reports: Vec<Report>) -> String {
    let first = candidates(Ballot(4), false, &reports).remove(0).node;
    reports.reverse();
    assert_eq!(candidates(Ballot(4), false, &reports)[0].node, first);
    first.name
}

#[test]
fn a_disk_of_the_newest_ballots_parent_counts_only_up_to_the_opening() {
    let lacking = || disk(0, reach(4, 9), Some(reach(2, 8)), 7);
    let ran_on = || disk(1, reach(2, 20), None, 20);
    assert_eq!(best(vec![lacking(), ran_on()]), "b");
    assert_eq!(best(vec![lacking(), ran_on(), disk(2, reach(4, 9), Some(reach(2, 8)), 9)]), "c");
    assert_eq!(best(vec![lacking(), ran_on(), disk(2, reach(4, 10), None, 10)]), "c");
}

#[test]
fn an_abandoned_opening_counts_for_the_data_of_its_parent() {
    let lacking = || disk(0, reach(4, 9), Some(reach(2, 8)), 7);
    assert_eq!(best(vec![lacking(), disk(1, reach(3, 3), Some(reach(2, 2)), 3)]), "a");
    assert_eq!(best(vec![lacking(), disk(1, reach(3, 9), Some(reach(2, 8)), 9)]), "b");
}

#[test]
fn what_one_disk_has_dropped_for_a_void_consent_counts_on_another() {
    let dropped = |reach| Reach { whole: WriteIndex(1), ..reach };
    let settled = disk(0, dropped(reach(4, 9)), Some(dropped(reach(2, 8))), 9);
    assert_eq!(best(vec![settled, disk(1, reach(2, 8), None, 8)]), "b");
}

#[test]
fn ballots_with_one_number_differ_and_follow_those_without_a_tag() {
    let [one, other] = [1, u64::MAX].map(|random| Ballot(17).after(1, random));
    assert!(Ballot(17) < one && one < other && other < one.after(1, 0));
    assert_eq!([one.number(), other.number(), one.after(1, 0).number()], [18, 18, 19]);
    assert!(Ballot(17).may_lead_to(one) && one.may_lead_to(Ballot(one.0 + 3)));
    assert!(
        !one.may_lead_to(other) && !other.may_lead_to(one) && !Ballot(17).may_lead_to(Ballot(16))
    );
    assert_eq!(one.after(1 << 28, 0), Ballot(u64::MAX));
}

#[test]
fn a_higher_proposal_stops_activation_and_anchoring() {
    let mut record = record(2, 1, Commit::Disk);
    let (old, rival) =
        (record.active.clone().unwrap(), Proposal { ballot: Ballot(3), by: member(1) });
    let seen = record.clone();
    record.propose(&rival, &seen, 1).unwrap();
    let superseded = Err(RecordError::Superseded(rival));
    assert_eq!(record.activate(&old), superseded);
    assert_eq!(record.raise_anchor(member(0).identity, position(6)), superseded);
    assert_eq!(
        record.propose(&Proposal { ballot: Ballot(4), by: member(0) }, &seen, 1),
        superseded
    );
}

const NOW: Duration = Duration::from_secs(100);
const LEASE: Duration = Duration::from_secs(5);

/// `record` once `by` has proposed the next ballot.
fn proposed(mut record: Record, by: &Member) -> Record {
    let proposal = Proposal { ballot: Ballot(3), by: by.clone() };
    record.propose(&proposal, &record.clone(), 1).unwrap();
    record
}

/// The first report's node, once it has had these answers to its fence.
fn fenced(record: Record, reports: &[Report]) -> Result<Proposer, Blocked> {
    let mut proposer = Proposer::opening(proposed(record, &reports[0].node).into());
    reports.iter().for_each(|report| proposer.promised(report.clone()));
    proposer.fenced(NOW, LEASE, None, &Laggards::new()).map(|()| proposer)
}

fn settled_at(index: u64) -> Option<(Reach, Digest)> {
    Some((Reach::exactly(position(index)), Digest([9; 32])))
}

/// The backups that `proposer` would activate.
fn backups_of(proposer: &Proposer) -> Option<Vec<String>> {
    let opening = Position { ballot: proposer.ballot(), ..Position::default() };
    Some(proposer.configuration(opening, NOW)?.backups.into_iter().map(|it| it.name).collect())
}

#[test]
fn a_ballot_activates_those_that_have_joined_and_only_with_its_proposer() {
    // Who joins, whether a flush would then lack a backup, and the backups of the configuration.
    let table: [(&[usize], _, Option<&[&str]>); 5] = [
        (&[], true, None),
        (&[1, 2], false, None),
        (&[0], true, Some(&[])),
        (&[2, 0], false, Some(&["c"])),
        (&[2, 0, 1, 1], false, Some(&["b", "c"])),
    ];
    for (joiners, needs_backup, expected) in table {
        let reports = [live(0, 9), live(1, 9), live(2, 8)];
        let mut proposer = fenced(record(3, 3, Commit::Disk), &reports).unwrap();
        assert_eq!(proposer.settle().position, position(9));
        proposer.settled(settled_at(9));
        joiners.iter().for_each(|nth| proposer.joined(&member(*nth)));
        assert_eq!(proposer.needs_backup(), needs_backup, "{joiners:?}");
        assert_eq!(
            backups_of(&proposer),
            expected.map(|it| it.iter().map(|it| it.to_string()).collect())
        );
    }
}

#[test]
fn a_source_that_fails_its_audit_ends_the_ballot() {
    for (is_flawed, expected) in [(false, Ok(())), (true, Err(Blocked::Flawed("a".into())))] {
        let reports = [stopped(0, 9), stopped(1, 7)];
        let mut proposer = fenced(record(2, 2, Commit::Ledger), &reports).unwrap();
        proposer.settled(settled_at(9));
        assert_eq!(proposer.plan().passed_over, [reports[1].node.clone()]);
        assert_eq!(proposer.audit(&reports[1].node).root, Digest([9; 32]));
        assert_eq!(proposer.audited(is_flawed), expected);
        assert_eq!(matches!(proposer.stage(), Stage::Joining { .. }), !is_flawed);
    }
}

#[test]
fn only_the_proposer_may_overwrite_a_disk_whose_mark_counts() {
    let reports = [stopped(0, 7), live(1, 9)];
    let mut proposer = fenced(record(2, 2, Commit::Disk), &reports).unwrap();
    proposer.settled(settled_at(9));
    assert_eq!(reports.map(|it| proposer.join(&it.node).active.is_some()), [false, true]);
}

#[test]
fn a_live_primary_takes_in_newcomers_only_with_a_root() {
    // The newcomers, its own answer if it is asked, and then who is asked to join.
    let table = [
        (vec![], None, 1),
        (vec![member(2)], Some(None), 1),
        (vec![member(2)], Some(settled_at(9)), 2),
    ];
    for (newcomers, answer, backups) in table {
        let record = proposed(record(3, 2, Commit::Disk), &member(0)).into();
        let mut proposer = Proposer::reconfiguring(record, position(9), vec![member(1)], newcomers);
        answer.into_iter().for_each(|answer| proposer.settled(answer));
        let request = proposer.join(&member(1));
        assert_eq!((request.parent.position, request.root.is_some()), (position(9), backups == 2));
        assert_eq!((proposer.backups().count(), proposer.not_before()), (backups, Duration::ZERO));
    }
}

#[test]
#[should_panic = "cannot do this in the stage Settling"]
fn nobody_is_asked_to_join_before_the_source_has_settled() {
    fenced(record(2, 2, Commit::Disk), &[live(1, 9)]).unwrap().join(&member(1));
}

#[test]
fn a_successor_waits_for_the_lease_unless_it_sees_the_old_primarys_end() {
    let blank = Report { offer: None, ..crashed(0, 0) };
    // What answers as the old primary, the lease in the record, the proposer's predecessor, and the wait.
    let table = [
        (None, None, None, Some(LEASE)),
        (None, Some(60_000), None, Some(Duration::from_secs(60))),
        (None, Some(1000), None, Some(Duration::from_secs(1))),
        (Some(blank), None, None, Some(LEASE)),
        (None, None, Some(member(0).identity), None),
        (Some(live(0, 9)), None, None, None),
        (Some(stopped(0, 9)), None, None, None),
        (Some(crashed(0, 6)), None, None, None),
    ];
    for (nth, (old, lease, predecessor, wait)) in table.into_iter().enumerate() {
        let record = proposed(Record { lease, ..record(2, 2, Commit::Disk) }, &member(1));
        let mut proposer = Proposer::opening(record.into());
        old.into_iter().chain([live(1, 9)]).for_each(|report| proposer.promised(report));
        proposer.fenced(NOW, LEASE, predecessor, &Laggards::new()).unwrap();
        assert_eq!(proposer.not_before().checked_sub(NOW), wait, "row {nth}");
    }
}

#[test]
fn who_can_extend_a_lease() {
    // The nodes, the members, the commit mode, how many backups can, and whether it lasts for ever.
    let table = [
        (1, 1, Commit::Disk, None, true),
        (2, 1, Commit::Disk, None, false),
        (3, 3, Commit::Disk, Some(1), false),
        (3, 3, Commit::Ledger, Some(2), false),
    ];
    for (nodes, members, commit, witnesses, is_endless) in table {
        let (record, mut lease) = (record(nodes, members, commit), Lease::default());
        let active = record.active.as_ref().unwrap();
        assert_eq!(Lease::witnesses(active, commit), witnesses);
        assert!(!lease.confirm(&proposed(record.clone(), &member(1)), member(0).identity, NOW));
        assert!(!lease.lasts(LEASE, active));
        assert!(lease.confirm(&record, member(0).identity, NOW) && !lease.extend(LEASE));
        assert_eq!([LEASE, NOW].map(|at| lease.lasts(at, active)), [true, is_endless]);
    }
}

#[test]
fn how_a_node_reaches_the_designated_state() {
    let root = Digest([9; 32]);
    let lacking = |report: Report| Report {
        offer: report.offer.map(|it| Offer { held: WriteIndex(8), ..it }),
        ..report
    };
    let table = [
        (live(1, 9), None, Some(Way::Followed)),
        (live(1, 8), None, None),
        (crashed(1, 9), None, None),
        (crashed(1, 9), Some(root), Some(Way::Verify(root))),
        (crashed(1, 8), Some(root), Some(Way::Copy(root))),
        (lacking(crashed(1, 9)), Some(root), Some(Way::Copy(root))),
        (lacking(stopped(1, 9)), Some(root), Some(Way::Verify(root))),
    ];
    for (nth, (report, root, expected)) in table.into_iter().enumerate() {
        let record = record(2, 2, Commit::Disk);
        let (source, parent) = (record.entry("a"), Reach::exactly(position(9)));
        let (ballot, to) = (Ballot(3), report.node.identity);
        let request =
            Reconfigure { ballot, to, active: record.active, size: 1, source, parent, root };
        assert_eq!(request.way(&report), expected, "row {nth}");
    }
}

#[test]
fn who_may_propose() {
    let (record, _) = consented();
    let given = *record.consent().unwrap();
    let (consent, other) =
        (Intent::Consent(given), Intent::Consent(Rollback { held: WriteIndex(0), ..given }));
    let (restarted, removed) = (crashed(0, 0).node, member(2));
    // The process, whether it has led, what it takes up or drops, and the answer.
    let table: [(_, _, &[(Intent, bool)], _); 10] = [
        (member(0), true, &[], true),
        (restarted.clone(), false, &[], true),
        (restarted, true, &[], false),
        (member(1), false, &[], false),
        (member(1), false, &[(Intent::Takeover, true)], true),
        (member(1), false, &[(Intent::Takeover, true), (Intent::Takeover, false)], false),
        (
            member(1),
            false,
            &[(consent, true), (Intent::Takeover, true), (Intent::Takeover, false)],
            true,
        ),
        (member(1), false, &[(consent, true), (other, true)], false),
        (member(1), true, &[(consent, true)], true),
        (removed, false, &[(Intent::Takeover, true)], false),
    ];
    for (nth, (me, has_led, changes, expected)) in table.into_iter().enumerate() {
        let mut intents = Intents::new(me);
        has_led.then(|| intents.fulfil());
        changes.iter().for_each(|&(intent, is_held)| intents.set(intent, is_held));
        assert_eq!(intents.may_propose(&record, Namesake::Unknown), expected, "row {nth}");
    }
}

#[test]
fn when_a_node_yields_to_an_unfinished_ballot() {
    let running = |is_proposing| Rival::Running { is_proposing };
    // The rival, whether its ballot is recent, whether this process has led or takes over, and the answer.
    let table = [
        (running(true), false, false, false, true),
        (running(true), true, false, true, false),
        (running(false), true, true, false, false),
        (Rival::Restarted, true, false, false, false),
        (Rival::Restarted, true, true, false, true),
        (Rival::Restarted, false, true, false, false),
        (Rival::Silent, true, false, false, true),
        (Rival::Silent, false, false, false, false),
    ];
    for row @ (rival, is_recent, has_led, takes_over, expected) in table {
        let (record, mut intents) = (record(2, 2, Commit::Disk), Intents::new(member(0)));
        has_led.then(|| intents.fulfil());
        intents.set(Intent::Takeover, takes_over);
        assert!(!intents.must_yield(&record, is_recent, |_| rival));
        let record = proposed(record, &member(1));
        assert_eq!(intents.must_yield(&record, is_recent, |_| rival), expected, "{row:?}");
    }
}

#[test]
fn what_an_acceptor_answers_to_ballot_2() {
    use Refusal::{Stopped, Stranger, Superseded};
    let (higher, nothing) = (Err(Superseded(Ballot(3))), |_: &mut Acceptor| {});
    // What has happened since it took that ballot's opening batch, whether work for the ballot may
    // go on, whether it takes its batches, and whether it has a state to answer with.
    let table: [(fn(&mut Acceptor), _, _, _); 6] = [
        (nothing, Ok(()), Ok(()), true),
        (|it| assert_eq!(it.promise(Ballot(1)), Err(Superseded(ACTIVE))), Ok(()), Ok(()), true),
        (|it| it.promise(Ballot(3)).unwrap(), higher, higher, true),
        (Acceptor::forget, Ok(()), Err(Stranger), false),
        (Acceptor::stop, Err(Stopped), Err(Stopped), true),
        (|it| *it = Acceptor::default(), Ok(()), Err(Stranger), false),
    ];
    for (nth, (event, check, follows, has_opened)) in table.into_iter().enumerate() {
        let mut acceptor = Acceptor::default();
        acceptor.promise(ACTIVE).unwrap();
        acceptor.open(ACTIVE);
        event(&mut acceptor);
        let answers = (acceptor.check(ACTIVE), acceptor.follows(ACTIVE), acceptor.has_opened());
        assert_eq!(answers, (check, follows, has_opened), "row {nth}");
        assert_eq!((acceptor.is_current(), acceptor.promise(ACTIVE)), (follows.is_ok(), check));
    }
}

#[test]
fn a_node_that_lags_is_the_source_only_if_no_other_is_as_good() {
    use Lag::{Slow, Stalled};
    let (record, b) = (record(3, 3, Commit::Disk), member(1).identity);
    // The proposer's disk, the third node, how b lags, and the source.
    let table = [
        (crashed(0, 9), live(2, 9), Slow, "c"),
        (crashed(0, 9), live(2, 9), Stalled, "c"),
        (crashed(0, 9), stopped(2, 9), Slow, "b"),
        (crashed(0, 9), stopped(2, 9), Stalled, "a"),
        (crashed(0, 6), live(2, 8), Stalled, "b"),
    ];
    for (nth, (own, third, lag, expected)) in table.into_iter().enumerate() {
        let reports = [own, third, live(1, 9)];
        let plan = designate(&record, &reports[0], &reports, &[(b, lag)].into()).unwrap();
        assert_eq!(plan.source.name, expected, "row {nth}");
    }
}

#[test]
fn a_process_leaves_the_volume_to_another_of_its_name_while_that_serves() {
    let table = [
        (Namesake::Serving, [false, false]),
        (Namesake::Unknown, [true, false]),
        (Namesake::Gone, [true, true]),
    ];
    for (namesake, expected) in table {
        let (record, mut intents) = (record(2, 2, Commit::Disk), Intents::new(crashed(0, 0).node));
        let as_newcomer = intents.may_propose(&record, namesake);
        intents.fulfil();
        assert_eq!([as_newcomer, intents.may_propose(&record, namesake)], expected, "{namesake:?}");
        intents.set(Intent::Takeover, true);
        assert!(intents.may_propose(&record, namesake));
    }
}
