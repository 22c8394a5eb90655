//! Single-threaded tests of the state machine, with a simulated clock.

mod claims;
mod events;
mod properties;
mod replay;
mod rules;
mod simulator;
