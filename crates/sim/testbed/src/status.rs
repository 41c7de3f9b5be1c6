//! `NTSTATUS`.

use std::fmt;

/// An `NTSTATUS` value.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Status(pub i32);

macro_rules! statuses {
    ($($name:ident = $value:literal,)*) => {
        impl Status {
            $(
                #[doc = concat!("`STATUS_", stringify!($name), "`")]
                pub const $name: Self = Self(u32::cast_signed($value));
            )*

            fn name(self) -> Option<&'static str> {
                match self {
                    $(Self::$name => Some(stringify!($name)),)*
                    _ => None,
                }
            }
        }
    };
}

statuses! {
    SUCCESS = 0,
    TIMEOUT = 0x102,
    PENDING = 0x103,
    OBJECT_NAME_EXISTS = 0x4000_0000,
    EVENT_PENDING = 0x4000_0013,
    BUFFER_OVERFLOW = 0x8000_0005,
    DEVICE_BUSY = 0x8000_0011,
    NO_MORE_ENTRIES = 0x8000_001A,
    UNSUCCESSFUL = 0xC000_0001,
    NOT_IMPLEMENTED = 0xC000_0002,
    INFO_LENGTH_MISMATCH = 0xC000_0004,
    ACCESS_VIOLATION = 0xC000_0005,
    INVALID_HANDLE = 0xC000_0008,
    INVALID_PARAMETER = 0xC000_000D,
    NO_SUCH_DEVICE = 0xC000_000E,
    NO_SUCH_FILE = 0xC000_000F,
    INVALID_DEVICE_REQUEST = 0xC000_0010,
    MORE_PROCESSING_REQUIRED = 0xC000_0016,
    NO_MEMORY = 0xC000_0017,
    ACCESS_DENIED = 0xC000_0022,
    BUFFER_TOO_SMALL = 0xC000_0023,
    OBJECT_TYPE_MISMATCH = 0xC000_0024,
    OBJECT_NAME_INVALID = 0xC000_0033,
    OBJECT_NAME_NOT_FOUND = 0xC000_0034,
    OBJECT_NAME_COLLISION = 0xC000_0035,
    OBJECT_PATH_SYNTAX_BAD = 0xC000_003B,
    QUOTA_EXCEEDED = 0xC000_0044,
    DELETE_PENDING = 0xC000_0056,
    UNKNOWN_REVISION = 0xC000_0058,
    REVISION_MISMATCH = 0xC000_0059,
    INVALID_ACL = 0xC000_0077,
    INVALID_SID = 0xC000_0078,
    INVALID_SECURITY_DESCR = 0xC000_0079,
    PROCEDURE_NOT_FOUND = 0xC000_007A,
    INVALID_IMAGE_FORMAT = 0xC000_007B,
    INSUFFICIENT_RESOURCES = 0xC000_009A,
    DEVICE_NOT_READY = 0xC000_00A3,
    BAD_IMPERSONATION_LEVEL = 0xC000_00A5,
    FILE_FORCED_CLOSED = 0xC000_00B6,
    NOT_SUPPORTED = 0xC000_00BB,
    BAD_NETWORK_NAME = 0xC000_00CC,
    INVALID_PARAMETER_2 = 0xC000_00F0,
    PROCESS_IS_TERMINATING = 0xC000_010A,
    IMAGE_ALREADY_LOADED = 0xC000_010E,
    CANCELLED = 0xC000_0120,
    DRIVER_INTERNAL_ERROR = 0xC000_0183,
    INVALID_DEVICE_STATE = 0xC000_0184,
    INVALID_BUFFER_SIZE = 0xC000_0206,
    INVALID_ADDRESS_COMPONENT = 0xC000_0207,
    ADDRESS_ALREADY_EXISTS = 0xC000_020A,
    DATA_NOT_ACCEPTED = 0xC000_021B,
    NOT_FOUND = 0xC000_0225,
    RETRY = 0xC000_022D,
    NETWORK_UNREACHABLE = 0xC000_023C,
    HOST_UNREACHABLE = 0xC000_023D,
    DRIVER_ENTRYPOINT_NOT_FOUND = 0xC000_0263,
    DEVICE_REMOVED = 0xC000_02B6,
    NOINTERFACE = 0xC000_02B9,
    SYSTEM_SHUTDOWN = 0xC000_02EB,
    WDF_BUSY = 0xC020_0204,
    WDF_OBJECT_ATTRIBUTES_INVALID = 0xC020_0209,
    WDF_NO_CALLBACK = 0xC020_020B,
    WDF_PARENT_ASSIGNMENT_NOT_ALLOWED = 0xC020_020F,
    WDF_SYNCHRONIZATION_SCOPE_INVALID = 0xC020_0210,
    WDF_EXECUTION_LEVEL_INVALID = 0xC020_0211,
}

impl Status {
    /// `NT_SUCCESS`: neither a warning nor an error.
    pub const fn is_success(self) -> bool {
        self.0 >= 0
    }

    /// `NT_ERROR`: the I/O manager returns no output with such a status.
    pub const fn is_error(self) -> bool {
        self.0.cast_unsigned() >> 30 == 3
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.name() {
            Some(name) => write!(f, "STATUS_{name}"),
            None => write!(f, "NTSTATUS {:#010X}", self.0),
        }
    }
}

impl fmt::Debug for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Status {}
