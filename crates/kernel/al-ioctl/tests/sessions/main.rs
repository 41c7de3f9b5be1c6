//! A process's objects, quotas, PnP events and callback queues, mostly over an adapter that only logs.

mod callbacks;
mod client;
mod failures;
mod local_mad;
mod objects;
mod paging;
mod quotas;
mod subscriptions;
