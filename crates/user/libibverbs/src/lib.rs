//! The C interfaces of rdma-core's `libibverbs` and `librdmacm`, over [`ibal_sys`].
//!
//! One library has both, since on Linux it holds the machine, and a program must have only one.
//!
//! | Module | Its part |
//! |---|---|
//! | `abi` | The layouts and the numbers of the C headers |
//! | `exports` | Every symbol, with its version |
//! | `pointer`, `call` | What C passes in, and what it gets back |
//! | `driver`, `events` | The process's one instance, and the way from its records to a channel |
//! | `os`, `shortage` | What differs between the systems, and what outlasts a driver that has no memory |
//! | `verbs`, `cm` | The `ibv_` and the `rdma_` functions |

// On Windows a panic ends the user's program. Printing panics when the stream's reader has left.
#![cfg_attr(
    not(test),
    deny(
        clippy::print_stdout,
        clippy::print_stderr,
        clippy::indexing_slicing,
        clippy::unwrap_used,
        clippy::expect_used,
        clippy::panic,
        clippy::unreachable
    )
)]

mod abi;
mod call;
mod cm;
mod driver;
mod events;
#[allow(unsafe_code)]
mod exports;
#[allow(unsafe_code)]
mod os;
#[allow(unsafe_code)]
mod pointer;
#[allow(unsafe_code)]
mod section;
mod shortage;
mod verbs;

pub use driver::run_in;
pub use exports::offered;
