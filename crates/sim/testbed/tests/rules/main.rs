//! Each rule of the testbed, broken on purpose by a small driver, next to the correct use.

mod children;
mod definedness;
mod dispatch_level;
mod error_log;
mod irps;
mod kernel;
mod life_cycle;
mod locks;
mod machine_code;
mod memory;
mod planted;
mod requests;
mod scheduling;
mod user_memory;
