//! `ibsoftu.dll`: the user-mode verbs provider of the software adapter, as WinOFED's `ib_uvp.h` defines one.
//!
//! Its callers make and destroy objects by their own ioctls, and call a *pre* hook before each and a *post* hook after
//! it. The driver's answer names the object to this library, which gives it rings through a file of its own.
//!
//! | Module | Its part |
//! |---|---|
//! | `table` | The one export, and the table of hooks |
//! | `pointer`, `lists`, `call` | What C passes in, and what it gets back |
//! | `adoption` | How an object that the caller has made becomes usable here |
//! | `adapter`, `av`, `cq`, `qp`, `srq`, `window` | The hooks of each kind of object |
//! | `post` | Work requests, which go to the rings |

// A panic in a release build ends the caller's program.
#![cfg_attr(
    not(test),
    deny(
        clippy::print_stdout,
        clippy::print_stderr,
        clippy::unwrap_used,
        clippy::expect_used,
        clippy::panic,
        clippy::indexing_slicing,
        clippy::unreachable
    )
)]

mod adapter;
mod adoption;
mod av;
mod call;
mod cq;
#[allow(unsafe_code)]
mod lists;
#[allow(unsafe_code)]
mod pointer;
mod post;
mod qp;
mod srq;
mod state_cell;
#[allow(unsafe_code)]
mod table;
#[cfg(all(test, target_os = "linux"))]
mod tests;
mod window;
