use millpond_model::{Field, table::SchemaChange};

use super::{members::Member, *};
use crate::{
    journal::{Change, TableEntry},
    message::Visit,
};

/// Of three voters, each with a copy of everything, and one table.
fn catalog() -> Catalog {
    let mut catalog = Catalog::default();
    catalog.members.copies = Some(3);
    for id in 1..=3 {
        catalog
            .members
            .all
            .insert(BufferId(id), Member { name: id.to_string(), address: None, seat: Some(id) });
    }
    let schema =
        SchemaChange { key: Some(Field::Int64.into()), ..Default::default() }.applied_to("t", None).unwrap();
    let load = TableChange::Load { schema, stored: None, ranges: Vec::new() };
    catalog.apply(Command::Table("t".into(), load), &mut Vec::new());
    catalog
}

#[test]
fn a_last_survivor_keeps_its_tables_unless_the_others_went_on_without_it() {
    let keeps_table = |mut own: Catalog, survivor, contents: &Contents| {
        own.recover(BufferId(survivor), 1, &[], contents);
        own.tables.all.contains_key("t")
    };
    let (mut others, mut contents) = (catalog(), Contents::default());
    assert!(keeps_table(catalog(), 3, &contents));
    others.apply(Command::Dismiss { member: BufferId(3), dead: true }, &mut Vec::new());
    contents.apply(&Change::Death(others.death));
    assert!(!keeps_table(catalog(), 3, &contents));
    assert!(keeps_table(others, 1, &contents));
}

#[test]
fn an_outdated_catalog_keeps_only_what_the_directory_has_of_a_transaction_with_a_table_or_file() {
    let serial = |epoch, count| Serial { epoch, count };
    let key = |stream: &str, count| StepKey { stream: stream.into(), number: 0, serial: serial(1, count) };
    let (source, result) = (key("source", 1), key("result", 2));
    let publish =
        |step: &StepKey| Change::Publish { step: step.clone(), bytes: 1, partial: false, prepared: false };
    let had = Change::MarkStep(source.clone(), Some("x".into()));
    for (is_file, is_drained) in [(false, false), (false, true), (true, false), (true, true)] {
        let (mut own, mut contents) = (catalog(), Contents::default());
        [publish(&source), publish(&result), had.clone()].iter().for_each(|change| contents.apply(change));
        own.streams = contents.streams.iter().map(|(name, all)| (name.clone(), all.clone().into())).collect();
        own.serial = serial(1, 3);
        own.streams.get_mut("source").unwrap().enrol("x".into());
        own.streams.get_mut("source").unwrap().mark(source.serial, Some("x"), true);
        let unit = Unit {
            steps: vec![result.clone()],
            deeds: vec![Deed::Have(source.clone(), "x".into())],
            joint: None,
            tables: (!is_file).then(|| "t".into()).into_iter().collect(),
            files: is_file.then_some(own.serial).into_iter().collect(),
            serial: own.serial,
        };
        own.units.insert(1, unit);
        if !is_drained {
            contents = Contents::default();
            contents.apply(&publish(&source));
        }
        // The others have drained the table since, with the transaction or without.
        let (schema, later) = (own.tables.all["t"].chart.schema.clone(), serial(2, 1));
        let entry = TableEntry { schema, cut: later, serial: later, joints: [].into(), bounds: Vec::new() };
        contents.apply(&Change::Table("t".into(), Some(entry)));

        own.recover(BufferId(1), 1, &[], &contents);
        assert_eq!((own.lists(&result), own.units.len()), (is_drained, 0));
        assert_eq!(own.streams["source"].owed_to("x").unwrap().count(), usize::from(!is_drained));
    }
}

#[test]
fn a_look_that_the_last_filing_may_have_overtaken_is_stale_for_new_servers() {
    let mut contents = Contents::default();
    contents.filing.serial = Serial { epoch: 2, count: 95 };
    let files = files::Files::after(&contents, None);
    let is_stale = |epoch, count| files.forgotten > Serial { epoch, count };
    assert_eq!([is_stale(2, 95), is_stale(2, 99), is_stale(3, 0)], [true, true, false]);
}

#[test]
fn a_follower_does_not_outlast_its_clients_place_in_the_roster() {
    let (mut catalog, client) = (catalog(), ClientId(7));
    let admit = || Command::Admit(vec![arrival(client)]);
    let mut bound_after = |commands: Vec<Command>| {
        commands.into_iter().for_each(|command| catalog.apply(command, &mut Vec::new()));
        catalog.streams["s"].readers[&3].client
    };
    let (stream, cursor) = ("s".into(), Default::default());
    let follow = Command::Follow { stream, id: 3, name: None, client: Some(client), cursor };
    assert_eq!(bound_after(vec![admit(), follow, admit()]), Some(client));
    assert_eq!(bound_after(vec![Command::Gone(vec![client]), admit()]), None);
}

#[test]
fn a_late_vote_of_a_group_that_has_ended_is_not_decided_again() {
    let (mut catalog, client) = (catalog(), ClientId(7));
    catalog.apply(Command::Admit(vec![arrival(client)]), &mut Vec::new());
    let group = catalog.roster.clients[&client].seats.alone;
    let tx = TxKey::new(LaneKey { group, stream: "s".into() }, Default::default());
    let (lane, failure) = (tx.lane.clone(), millpond_model::error!(Aborted, "as planned").into());
    for command in [
        Command::Abort { lane: lane.clone(), seq: tx.seq, failure },
        Command::Close { client, clean: true },
        Command::Leave { lane, ending: Flow::Closed },
        Command::Disband(group),
        Command::Gone(vec![client]),
    ] {
        catalog.apply(command, &mut Vec::new());
        assert_ne!(catalog.outcome(&tx), Outcome::Undecided);
    }
    assert!(catalog.lanes.is_empty());
}

#[test]
fn a_client_that_was_welcomed_behind_the_catalogs_back_comes_as_a_stranger() {
    let (mut catalog, client) = (catalog(), ClientId(7));
    let (first, after_welcome) = (Visit::default().next(), |visit: Visit| visit.welcomed().next());
    let second = after_welcome(first);
    let tenures = [first, second, second.next(), after_welcome(after_welcome(second))].map(|visit| {
        catalog.apply(Command::Admit(vec![Arrival { visit, ..arrival(client) }]), &mut Vec::new());
        catalog.roster.clients[&client].seats.alone
    });
    assert_eq!(tenures.map(|own| own == tenures[0]), [true, true, true, false]);
}

fn arrival(client: ClientId) -> Arrival {
    let (role, home, node) = (crate::message::Role::Writer, BufferId(1), String::new());
    Arrival {
        client,
        pid: 1,
        role,
        join: None,
        life: None,
        home,
        node,
        visit: Visit::default().next(),
        local: true,
    }
}
