//! Levels, flags, and the two variables that choose among them.

#![allow(unsafe_code)]

use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;

/// How much a message matters. It is traced if `g_al_dbg_level` is at least its number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[repr(u8)]
pub enum Level {
    /// The driver cannot go on.
    Critical = 1,
    /// A request or an operation failed.
    Error = 2,
    /// Something unexpected was dealt with.
    Warning = 3,
    /// A step in normal work.
    Information = 4,
    /// Detail, and the entry and exit of functions.
    Verbose = 5,
}

/// Traces errors; the same as bit 31.
pub const AL_DBG_ERR: u32 = 1 << 0;
/// Traces Plug and Play.
pub const AL_DBG_PNP: u32 = 1 << 1;
/// Traces handles.
pub const AL_DBG_HDL: u32 = 1 << 2;
/// Traces object references and destruction.
pub const AL_DBG_AL_OBJ: u32 = 1 << 3;
/// Traces the subnet management interface.
pub const AL_DBG_SMI: u32 = 1 << 4;
/// Traces subnet management callbacks.
pub const AL_DBG_SMI_CB: u32 = 1 << 5;
/// Traces fast memory region pools.
pub const AL_DBG_FMR_POOL: u32 = 1 << 6;
/// Traces MAD pools.
pub const AL_DBG_MAD_POOL: u32 = 1 << 7;
/// Traces MAD services.
pub const AL_DBG_MAD_SVC: u32 = 1 << 8;
/// Traces the connection manager.
pub const AL_DBG_CM: u32 = 1 << 10;
/// Traces channel adapters.
pub const AL_DBG_CA: u32 = 1 << 11;
/// Traces memory regions.
pub const AL_DBG_MR: u32 = 1 << 12;
/// Traces the access layer's manager.
pub const AL_DBG_MGR: u32 = 1 << 13;
/// Traces the device and its ioctls.
pub const AL_DBG_DEV: u32 = 1 << 14;
/// Traces multicast.
pub const AL_DBG_MCAST: u32 = 1 << 15;
/// Traces protection domains.
pub const AL_DBG_PD: u32 = 1 << 16;
/// Traces address vectors.
pub const AL_DBG_AV: u32 = 1 << 17;
/// Traces completion queues.
pub const AL_DBG_CQ: u32 = 1 << 18;
/// Traces queue pairs.
pub const AL_DBG_QP: u32 = 1 << 19;
/// Traces shared receive queues.
pub const AL_DBG_SRQ: u32 = 1 << 20;
/// Traces memory windows.
pub const AL_DBG_MW: u32 = 1 << 21;
/// Traces NetworkDirect.
pub const AL_DBG_NDI: u32 = 1 << 22;
/// Traces callbacks to user mode.
pub const AL_DBG_PROXY_CB: u32 = 1 << 23;
/// Traces the user-mode access layer.
pub const AL_DBG_UAL: u32 = 1 << 24;
/// Traces subnet administration queries.
pub const AL_DBG_QUERY: u32 = 1 << 25;
/// Traces subnet administration requests.
pub const AL_DBG_SA_REQ: u32 = 1 << 26;
/// Traces I/O controllers.
pub const AL_DBG_IOC: u32 = 1 << 27;
/// Traces subscriptions.
pub const AL_DBG_SUB: u32 = 1 << 28;
/// Traces management datagrams.
pub const AL_DBG_MAD: u32 = 1 << 29;
/// Traces the errors of every area.
pub const AL_DBG_ERROR: u32 = 1 << 31 | AL_DBG_ERR;

/// Errors are traced unless the registry says otherwise.
pub const DEFAULT_LEVEL: u32 = Level::Error as u32;
/// Every area is traced unless the registry says otherwise.
pub const DEFAULT_FLAGS: u32 = u32::MAX;

// Read at every trace call, so that a change made in the debugger takes effect at once.
#[unsafe(no_mangle)]
static g_al_dbg_level: AtomicU32 = AtomicU32::new(DEFAULT_LEVEL);
#[unsafe(no_mangle)]
static g_al_dbg_flags: AtomicU32 = AtomicU32::new(DEFAULT_FLAGS);

/// The value of `g_al_dbg_level`.
#[inline(always)]
pub fn level() -> u32 {
    g_al_dbg_level.load(Relaxed)
}

/// Sets `g_al_dbg_level`.
pub fn set_level(level: u32) {
    g_al_dbg_level.store(level, Relaxed);
}

/// The value of `g_al_dbg_flags`.
#[inline(always)]
pub fn flags() -> u32 {
    g_al_dbg_flags.load(Relaxed)
}

/// Sets `g_al_dbg_flags`.
pub fn set_flags(flags: u32) {
    g_al_dbg_flags.store(flags, Relaxed);
}

/// Whether a message would be traced: the level must reach it, and all its flags must be set. For
/// an error, either bit of [`AL_DBG_ERROR`] does as well.
#[inline(always)]
pub fn enabled(message_level: Level, message_flags: u32) -> bool {
    level() >= message_level as u32 && {
        let flags = flags();
        flags & message_flags == message_flags
            || (message_level <= Level::Error && flags & AL_DBG_ERROR != 0)
    }
}
