//! The object tree, PnP and the callback queues, over an adapter that records what it is asked to do.

mod adapter;
mod callbacks;
mod client;
mod failures;
mod objects;
mod paging;
mod pnp;
mod quotas;
mod subscriptions;
