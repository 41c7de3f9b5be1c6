//! Exact call stacks, from an image's unwind data.

use super::Thread;
use crate::host::guarded::read;
use crate::image::Image;

const PUSH_REGISTER: u8 = 0;
const ALLOCATE_LARGE: u8 = 1;
const ALLOCATE_SMALL: u8 = 2;
const SET_FRAME_POINTER: u8 = 3;
const SAVE_REGISTER: u8 = 4;
const SAVE_XMM: u8 = 8;
const RBP: u8 = 5;

/// The registers that lead to the next frame.
struct Cursor {
    /// Points at a return address.
    rsp: u64,
    /// `None` if its place cannot be read.
    rbp: Option<u64>,
}

impl Image {
    /// The address of the `UNWIND_INFO` of the function that holds `address`.
    pub(super) fn unwind_info(&self, address: u64) -> Option<u64> {
        let (base, table) = (self.range().start, &self.unwind_table);
        let (mut low, mut high) = (0, (table.end - table.start) / 12);
        while low < high {
            let middle = low.midpoint(high);
            let entry: [u32; 3] = read(table.start + 12 * middle)?;
            match entry.map(|offset| base + u64::from(offset)) {
                [begin, _, _] if address < begin => high = middle,
                [_, end, _] if address >= end => low = middle + 1,
                [_, _, info] => return Some(info),
            }
        }
        None
    }
}

impl Cursor {
    /// Undoes the prologue that `info` describes. Codes that rustc does not emit end the walk.
    fn leave(&mut self, info: u64) -> Option<()> {
        let [_, _, count, frame]: [u8; 4] = read(info)?;
        let (mut code, end) = (info + 4, info + 4 + 2 * u64::from(count));
        self.rsp += 8;
        while code < end {
            let [_, operation]: [u8; 2] = read(code)?;
            code += 2;
            match (operation & 0xF, operation >> 4) {
                (PUSH_REGISTER, register) => {
                    self.rbp = if register == RBP { read(self.rsp) } else { self.rbp };
                    self.rsp += 8;
                }
                (ALLOCATE_SMALL, size) => self.rsp += 8 * u64::from(size) + 8,
                (ALLOCATE_LARGE, 0) => {
                    self.rsp += 8 * u64::from(read::<u16>(code)?);
                    code += 2;
                }
                // Only a frame that realigns the stack needs its frame pointer.
                (SET_FRAME_POINTER, _) => {
                    self.rsp = self.rbp.map_or(self.rsp, |rbp| rbp - u64::from(frame & 0xF0));
                }
                (SAVE_REGISTER | SAVE_XMM, _) => code += 2,
                _ => return None,
            }
        }
        Some(())
    }
}

impl Thread<'_> {
    /// Up to `depth` return addresses of the call that the driver is making, innermost first.
    pub(super) fn call_stack(&self, depth: usize) -> Vec<u64> {
        let rsp = self.call_site.get().1;
        let (mut cursor, mut stack) =
            (Cursor { rsp, rbp: rsp.checked_sub(8).and_then(read) }, vec![]);
        while stack.len() < depth
            && cursor.rsp != 0
            && let Some(address) = read(cursor.rsp)
            && let Some(image) = self.kernel.image_at(address)
        {
            stack.push(address);
            if image.unwind_info(address).and_then(|info| cursor.leave(info)).is_none() {
                break;
            }
        }
        stack
    }
}
