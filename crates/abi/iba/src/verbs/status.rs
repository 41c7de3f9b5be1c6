//! Why a verb failed, and how a work request ended.

named_enum! {
    /// An `ib_api_status_t` other than `IB_SUCCESS`, which is `Ok` here.
    pub enum Status: u32 {
        InsufficientResources = 1 => "IB_INSUFFICIENT_RESOURCES",
        InsufficientMemory = 2 => "IB_INSUFFICIENT_MEMORY",
        InvalidParameter = 3 => "IB_INVALID_PARAMETER",
        InvalidSetting = 4 => "IB_INVALID_SETTING",
        NotFound = 5 => "IB_NOT_FOUND",
        Timeout = 6 => "IB_TIMEOUT",
        Canceled = 7 => "IB_CANCELED",
        Interrupted = 8 => "IB_INTERRUPTED",
        InvalidPermission = 9 => "IB_INVALID_PERMISSION",
        Unsupported = 10 => "IB_UNSUPPORTED",
        Overflow = 11 => "IB_OVERFLOW",
        MaxMcastQpsReached = 12 => "IB_MAX_MCAST_QPS_REACHED",
        InvalidQpState = 13 => "IB_INVALID_QP_STATE",
        InvalidApmState = 14 => "IB_INVALID_APM_STATE",
        InvalidPortState = 15 => "IB_INVALID_PORT_STATE",
        InvalidState = 16 => "IB_INVALID_STATE",
        ResourceBusy = 17 => "IB_RESOURCE_BUSY",
        InvalidPkey = 18 => "IB_INVALID_PKEY",
        InvalidLkey = 19 => "IB_INVALID_LKEY",
        InvalidRkey = 20 => "IB_INVALID_RKEY",
        InvalidMaxWrs = 21 => "IB_INVALID_MAX_WRS",
        InvalidMaxSge = 22 => "IB_INVALID_MAX_SGE",
        InvalidCqSize = 23 => "IB_INVALID_CQ_SIZE",
        InvalidSrqSize = 24 => "IB_INVALID_SRQ_SIZE",
        InvalidServiceType = 25 => "IB_INVALID_SERVICE_TYPE",
        InvalidGid = 26 => "IB_INVALID_GID",
        InvalidLid = 27 => "IB_INVALID_LID",
        InvalidGuid = 28 => "IB_INVALID_GUID",
        InvalidGuidMask = 29 => "IB_INVALID_GUID_MASK",
        InvalidCaHandle = 30 => "IB_INVALID_CA_HANDLE",
        InvalidAvHandle = 31 => "IB_INVALID_AV_HANDLE",
        InvalidCqHandle = 32 => "IB_INVALID_CQ_HANDLE",
        InvalidQpHandle = 33 => "IB_INVALID_QP_HANDLE",
        InvalidSrqHandle = 34 => "IB_INVALID_SRQ_HANDLE",
        InvalidPdHandle = 35 => "IB_INVALID_PD_HANDLE",
        InvalidMrHandle = 36 => "IB_INVALID_MR_HANDLE",
        InvalidFmrHandle = 37 => "IB_INVALID_FMR_HANDLE",
        InvalidMwHandle = 38 => "IB_INVALID_MW_HANDLE",
        InvalidMcastHandle = 39 => "IB_INVALID_MCAST_HANDLE",
        InvalidCallback = 40 => "IB_INVALID_CALLBACK",
        InvalidAlHandle = 41 => "IB_INVALID_AL_HANDLE",
        InvalidHandle = 42 => "IB_INVALID_HANDLE",
        Error = 43 => "IB_ERROR",
        RemoteError = 44 => "IB_REMOTE_ERROR",
        VerbsProcessingDone = 45 => "IB_VERBS_PROCESSING_DONE",
        InvalidWrType = 46 => "IB_INVALID_WR_TYPE",
        QpInTimewait = 47 => "IB_QP_IN_TIMEWAIT",
        EeInTimewait = 48 => "IB_EE_IN_TIMEWAIT",
        InvalidPort = 49 => "IB_INVALID_PORT",
        NotDone = 50 => "IB_NOT_DONE",
        InvalidIndex = 51 => "IB_INVALID_INDEX",
        NoMatch = 52 => "IB_NO_MATCH",
        Pending = 53 => "IB_PENDING",
        UnknownError = 54 => "IB_UNKNOWN_ERROR",
    }
}

impl Status {
    /// The `ib_api_status_t` of a result.
    pub const fn code_of<T>(result: &Result<T, Self>) -> u32 {
        match result {
            Ok(_) => 0,
            Err(status) => status.to_raw(),
        }
    }

    /// The result that an `ib_api_status_t` stands for.
    pub fn result_of(code: u32) -> Result<(), Self> {
        if code == 0 { Ok(()) } else { Err(Self::from_raw(code).unwrap_or(Self::UnknownError)) }
    }
}

impl core::error::Error for Status {}

named_enum! {
    /// `ib_wc_status_t`.
    pub enum CompletionStatus: u32 {
        Success = 0 => "IB_WCS_SUCCESS",
        LocalLenErr = 1 => "IB_WCS_LOCAL_LEN_ERR",
        LocalOpErr = 2 => "IB_WCS_LOCAL_OP_ERR",
        LocalProtectionErr = 3 => "IB_WCS_LOCAL_PROTECTION_ERR",
        WrFlushedErr = 4 => "IB_WCS_WR_FLUSHED_ERR",
        MemWindowBindErr = 5 => "IB_WCS_MEM_WINDOW_BIND_ERR",
        RemAccessErr = 6 => "IB_WCS_REM_ACCESS_ERR",
        RemOpErr = 7 => "IB_WCS_REM_OP_ERR",
        RnrRetryErr = 8 => "IB_WCS_RNR_RETRY_ERR",
        TimeoutRetryErr = 9 => "IB_WCS_TIMEOUT_RETRY_ERR",
        RemInvalidReqErr = 10 => "IB_WCS_REM_INVALID_REQ_ERR",
        BadRespErr = 11 => "IB_WCS_BAD_RESP_ERR",
        LocalAccessErr = 12 => "IB_WCS_LOCAL_ACCESS_ERR",
        GeneralErr = 13 => "IB_WCS_GENERAL_ERR",
        UnmatchedResponse = 14 => "IB_WCS_UNMATCHED_RESPONSE",
        Canceled = 15 => "IB_WCS_CANCELED",
        RemAbortErr = 16 => "IB_WCS_REM_ABORT_ERR",
        Unknown = 17 => "IB_WCS_UNKNOWN",
    }
}
