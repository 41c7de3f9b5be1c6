//! Each rule of the testbed, broken on purpose by a small driver, next to the correct use.

mod children;
mod dispatch_level;
mod kernel;
mod life_cycle;
mod machine_code;
mod memory;
mod planted;
mod requests;
