//! A view into the driver: its objects, allocations, trace and time at dispatch level.

use std::borrow::Cow;

use ibal_abi::Plain;
pub use ibal_abi::diagnostics::{
    BudgetRecord, ControlTraceOut as TraceState, Cursor, DropCause, DropRecord, ObjectRecord,
    ObjectType, QpRecord, RegionRecord, SiteRecord, TraceRecord, UsageRecord,
};
use ibal_abi::diagnostics::{
    ControlTrace, ControlTraceIn, ListBudget, ListDrops, ListObjects, ListOut, ListQps,
    ListRegions, ListSites, ListTrace, ListUsage,
};
use ibal_sys::SelfContained;
use zerocopy::{FromBytes, IntoBytes};

use crate::{Error, Instance, Result};

const PAGE_SIZE: usize = 64 * 1024;

/// The text in a record's zero-padded field.
pub fn text(field: &[u8]) -> Cow<'_, str> {
    String::from_utf8_lossy(field.split(|&byte| byte == 0).next().unwrap_or_default())
}

impl Instance {
    /// Every object that has a handle, in any process.
    pub fn objects(&self) -> Result<Vec<ObjectRecord>> {
        self.list::<ListObjects, _>(&mut Cursor::default())
    }

    /// The RC, UC and UD queue pairs of every process. One that its adapter does not describe is left out.
    pub fn queue_pairs(&self) -> Result<Vec<QpRecord>> {
        self.list::<ListQps, _>(&mut Cursor::default())
    }

    /// The memory regions of every process. One that its adapter does not describe is left out.
    pub fn regions(&self) -> Result<Vec<RegionRecord>> {
        self.list::<ListRegions, _>(&mut Cursor::default())
    }

    /// The memory that all processes together have taken, and then that of each.
    pub fn usage(&self) -> Result<Vec<UsageRecord>> {
        self.list::<ListUsage, _>(&mut Cursor::default())
    }

    /// The management datagrams that have been dropped: a record for each port and each cause that it has met.
    pub fn dropped_mads(&self) -> Result<Vec<DropRecord>> {
        let mut records = self.list::<ListDrops, DropRecord>(&mut Cursor::default())?;
        records.retain(|record| record.count != 0);
        Ok(records)
    }

    /// The places in the driver's source that have live allocations.
    pub fn allocation_sites(&self) -> Result<Vec<SiteRecord>> {
        self.list::<ListSites, _>(&mut Cursor::default())
    }

    /// How long each routine has run at dispatch level.
    pub fn dpc_budget(&self) -> Result<Vec<BudgetRecord>> {
        self.list::<ListBudget, _>(&mut Cursor::default())
    }

    /// The next trace lines from `cursor` on, which starts as the default and is moved past them, and
    /// whether more are ready. Asking is itself traced at high levels, so there may always be more.
    pub fn trace(&self, cursor: &mut Cursor) -> Result<(Vec<TraceRecord>, bool)> {
        let mut lines = Vec::new();
        let more = self.page::<ListTrace, _>(cursor, &mut lines)?;
        Ok((lines, more))
    }

    /// Changes whichever of the trace's level and flags are given, and gives its settings and counters.
    pub fn control_trace(&self, level: Option<u32>, flags: Option<u32>) -> Result<TraceState> {
        let input = ControlTraceIn {
            set_level: level.is_some().into(),
            level: level.unwrap_or(0),
            set_flags: flags.is_some().into(),
            flags: flags.unwrap_or(0),
        };
        Ok(self.session.main.request::<ControlTrace>(&input)?)
    }

    fn list<R: SelfContained<Input = Cursor, Output = ListOut>, T: Plain>(
        &self,
        cursor: &mut Cursor,
    ) -> Result<Vec<T>> {
        let mut records = Vec::new();
        while self.page::<R, T>(cursor, &mut records)? {}
        Ok(records)
    }

    fn page<R: SelfContained<Input = Cursor, Output = ListOut>, T: Plain>(
        &self,
        cursor: &mut Cursor,
        records: &mut Vec<T>,
    ) -> Result<bool> {
        let mut page = vec![0; PAGE_SIZE];
        let length = self.session.main.bytes::<R>(cursor.as_bytes(), &mut page)?;
        let (head, mut rest) =
            ListOut::read_from_prefix(&page[..length]).map_err(|_| Error::BadAnswer(R::NAME))?;
        for _ in 0..head.count {
            let record;
            (record, rest) = T::read_from_prefix(rest).map_err(|_| Error::BadAnswer(R::NAME))?;
            records.push(record);
        }
        *cursor = head.next;
        Ok(head.more != 0)
    }
}
