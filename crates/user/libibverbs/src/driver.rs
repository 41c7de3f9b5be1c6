//! The process's one instance in the driver, which is opened at its first use and lasts until the program ends.

use std::collections::HashMap;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use iba::Guid;
use iba::verbs::{PnpClass, PnpEvent};
use ibal_sys::{File, Process};
use parking_lot::Mutex;

use crate::call::{Failure, Result};
use crate::events::{Readers, Router, Subscription};
use crate::os;
use crate::pointer::Handle;
use crate::verbs::Qp;

/// How many forks lie between the program's start and this process.
static GENERATION: AtomicU32 = AtomicU32::new(0);
/// `None` for this one.
static PROCESS: Mutex<Option<Process>> = Mutex::new(None);

/// For tests: puts the library in a process of their own machine. It must precede every other call.
pub fn run_in(process: Process) {
    *PROCESS.lock() = Some(process);
}

extern "C" fn note_fork() {
    GENERATION.fetch_add(1, Relaxed);
}

pub struct Driver {
    file: File,
    generation: u32,
    pub router: Router,
    /// By their adapters and numbers, which is how a program names its own QP to a connection.
    pub qps: Mutex<HashMap<(Guid, u32), Handle<Qp>>>,
}

impl Driver {
    pub fn get() -> Result<&'static Self> {
        static OPEN: Mutex<Option<&Driver>> = Mutex::new(None);
        let mut open = OPEN.lock();
        if let Some(driver) = *open {
            return driver.file().map(|_| driver);
        }
        let file = File::open(&PROCESS.lock().clone().map_or_else(Process::current, Ok)?)?;
        let readers = Readers::open(&file)?;
        os::in_forked_children(note_fork)?;
        let driver = Self {
            file,
            generation: GENERATION.load(Relaxed),
            router: Router::default(),
            qps: Mutex::default(),
        };
        let driver = &*Box::leak(Box::new(driver));
        readers.start(&driver.router, &driver.file)?;
        Ok(*open.insert(driver))
    }

    #[inline]
    pub fn file(&self) -> Result<&File> {
        if self.generation != GENERATION.load(Relaxed) {
            let reason = "a forked child cannot use its parent's devices; fork before the first verb, or exec";
            return Err(Failure::new(libc::EIO, reason));
        }
        Ok(&self.file)
    }

    /// Oldest first.
    pub fn adapters(&self) -> Result<Vec<Guid>> {
        let mut adapters = Vec::new();
        for notice in Subscription::open(self.file()?, PnpClass::Ca)?.1 {
            match notice.event {
                PnpEvent::CaAdd => adapters.extend(notice.guid),
                _ => adapters.retain(|&guid| Some(guid) != notice.guid),
            }
        }
        Ok(adapters)
    }
}
