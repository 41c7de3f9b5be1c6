//! Records each packet as it leaves its sender.

use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;

use complib_kmode::OrBug;
use complib_kmode::Passive;
use complib_kmode::mem::{Arc, Box, Vec, unsize};
use complib_kmode::sync::SpinLock;
use complib_kmode::time::Instant;
use iba::packet::{CRC_BYTES, MAX_PACKET, seal};
use verbs::{Capture, CaptureHeader, OrNoMemory, Result, Status};
use zerocopy::FromBytes;

use super::Packet;
use crate::TAG;
use crate::fabric::Subnet;

const BUFFER_BYTES: usize = 16 << 20;
const HEADER_BYTES: usize = size_of::<CaptureHeader>();

#[derive(Default)]
pub struct Recorder {
    on: AtomicBool,
    tape: SpinLock<Option<Tape>>,
}

/// A ring of records. A record is never split: one that begins near the end runs on into spare room.
struct Tape {
    bytes: Vec<u8>,
    /// Where the oldest record begins, and where the next will.
    oldest: usize,
    next: usize,
    used: usize,
    began: Instant,
    lost: u64,
    lost_since_record: u32,
}

impl Tape {
    const LARGEST_RECORD: usize = HEADER_BYTES + MAX_PACKET;

    fn after(position: usize, size: usize) -> usize {
        Some(position + size).filter(|&end| end < BUFFER_BYTES).unwrap_or(0)
    }

    fn record(&mut self, packet: &Packet<'_>) {
        let length =
            packet.headers.wire_size() + packet.payload.len().next_multiple_of(4) + CRC_BYTES;
        let size = HEADER_BYTES + length;
        let room = self.bytes.get_mut(self.next..self.next + size);
        let room = room.filter(|_| self.used + size <= BUFFER_BYTES).unwrap_or_default();
        let Ok((header, body)) = CaptureHeader::mut_from_prefix(room) else {
            self.lost += 1;
            self.lost_since_record = self.lost_since_record.saturating_add(1);
            return;
        };
        *header = CaptureHeader {
            time: (self.began.elapsed().as_nanos() as u64).into(),
            lost: core::mem::take(&mut self.lost_since_record).into(),
            length: (length as u16).into(),
        };
        let mut places = body.iter_mut();
        packet.headers.for_each(|bytes| {
            bytes.iter().zip(&mut places).for_each(|(byte, place)| *place = *byte);
        });
        let rest = places.into_slice();
        let copied = packet
            .payload
            .read_into(rest)
            .or_bug("a record has no room for its payload")
            .map_or(0, |copy| copy.len());
        rest.iter_mut().skip(copied).for_each(|padding| *padding = 0);
        self.next = Self::after(self.next, size);
        self.used += size;
    }

    /// Moves the oldest record to the start of `buffer` if it fits, and gives its size.
    fn take(&mut self, buffer: &mut [u8]) -> Option<usize> {
        let record = self.bytes.get(self.oldest..).filter(|_| self.used != 0)?;
        let size =
            HEADER_BYTES + usize::from(CaptureHeader::ref_from_prefix(record).ok()?.0.length.get());
        buffer.get_mut(..size)?.copy_from_slice(record.get(..size)?);
        self.oldest = Self::after(self.oldest, size);
        self.used -= size;
        Some(size)
    }
}

impl Recorder {
    #[inline]
    pub fn is_on(&self) -> bool {
        self.on.load(Relaxed)
    }

    pub(super) fn record(&self, packet: &Packet<'_>) {
        self.tape.with(|tape| tape.as_mut().map(|tape| tape.record(packet)));
    }
}

pub fn start_capture(subnet: &Arc<Subnet>) -> Result<Box<dyn Capture>> {
    let recorder = &subnet.recorder;
    let bytes = Vec::try_filled(TAG, BUFFER_BYTES + Tape::LARGEST_RECORD, 0).or_no_memory()?;
    // It stays outside the lock, so that a refusal does not free it at dispatch level.
    let mut new = Some(Tape {
        bytes,
        oldest: 0,
        next: 0,
        used: 0,
        began: Instant::now(),
        lost: 0,
        lost_since_record: 0,
    });
    recorder.tape.with(|tape| {
        if tape.is_some() {
            return Err(Status::ResourceBusy);
        }
        *tape = new.take();
        recorder.on.store(true, Relaxed);
        Ok(())
    })?;
    Ok(unsize!(Box::try_new(TAG, Running(subnet.clone())).or_no_memory()? => dyn Capture))
}

struct Running(Arc<Subnet>);

impl Capture for Running {
    fn read(&self, _: Passive, mut buffer: &mut [u8]) -> usize {
        let mut filled = 0;
        while let Some(size) = self.0.recorder.tape.with(|tape| tape.as_mut()?.take(buffer))
            && let Some(record) = buffer.split_off_mut(..size)
        {
            // Nothing between two QPs can damage a packet, so only a capture needs the checksums.
            seal(record.get_mut(HEADER_BYTES..).unwrap_or_default());
            filled += size;
        }
        filled
    }

    fn lost(&self) -> u64 {
        self.0.recorder.tape.with(|tape| tape.as_ref().map_or(0, |tape| tape.lost))
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let recorder = &self.0.recorder;
        drop(recorder.tape.with(|tape| {
            recorder.on.store(false, Relaxed);
            tape.take()
        }));
    }
}
