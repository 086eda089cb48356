//! Millpond's messages and state machines. Nothing here has I/O, a clock or a thread: inputs are
//! `handle_*`, outputs are `poll_*`, and the real programs and the simulator drive the same code.

pub mod journal;
