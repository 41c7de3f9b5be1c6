//! The cables and the switch: everything between a port that sends and one that receives.

mod capture;
mod counters;
mod delay;
mod faults;
mod per_link;
mod port;
mod reorder;
mod switch;
mod transit;

pub use capture::{Recorder, start_capture};
pub use counters::{Count, Counters, Totals};
pub use faults::Injector;
pub use per_link::{LinkId, NO_PORT, PerLink};
pub use port::FabricPort;
pub use switch::{Link, Switch};
pub use transit::Transit;
