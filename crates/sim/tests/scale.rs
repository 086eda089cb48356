use millpond_sim::scale::{Machine, Shape};

#[test]
fn a_commit_takes_one_entry_no_timer_and_no_message_per_rank_on_any_server() {
    let shape = Shape { ranks: 20_000, servers: 300, copies: 2, fan_in: 4, spread: 8 };
    let (mut machine, _) = Machine::start(shape);
    machine.commit(0);
    let cost = machine.commit(1);
    assert_eq!((cost.catalog_entries, cost.ticks), (1, 0), "{cost}");
    assert!(cost.messages_max < u64::from(shape.ranks) / 10, "{cost}");
}
