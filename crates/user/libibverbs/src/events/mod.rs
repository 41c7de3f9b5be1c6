//! The way from the driver's records to a program's channels.

mod acknowledgements;
mod queue;
mod router;
mod subscription;

pub use acknowledgements::Acknowledgements;
pub use queue::EventQueue;
pub use router::{AsyncQueue, CompletionQueue, Element, Readers, Router, Source};
pub use subscription::Subscription;
