use millpond_model::{Field, table::SchemaChange};

use super::{members::Member, *};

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
    contents.apply(&crate::journal::Change::Death(others.death));
    assert!(!keeps_table(catalog(), 3, &contents));
    assert!(keeps_table(others, 1, &contents));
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
    let tenures = [1, 1 << 32, (1 << 32) + 5, 3 << 32].map(|visit| {
        catalog.apply(Command::Admit(vec![Arrival { visit, ..arrival(client) }]), &mut Vec::new());
        catalog.roster.clients[&client].seats.alone
    });
    assert_eq!(tenures.map(|own| own == tenures[0]), [true, true, true, false]);
}

fn arrival(client: ClientId) -> Arrival {
    let (role, home, node) = (crate::message::Role::Writer, BufferId(1), String::new());
    Arrival { client, pid: 1, role, join: None, life: None, home, node, visit: 1, local: true }
}
