//! Kernel bypass: queues that lie in a process's memory.

mod bypass;
mod corruption;
mod mapping;
mod raw;
