//! Keeps copies of packets for one reader.

use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;

use complib_kmode::OrBug;
use complib_kmode::Passive;
use complib_kmode::mem::{Arc, Box, Vec, unsize};
use complib_kmode::sync::SpinLock;
use complib_kmode::time::Instant;
use iba::packet::MAX_PACKET;
use verbs::{Capture, CaptureHeader, OrNoMemory, Result, Status};
use zerocopy::FromBytes;

use crate::TAG;

const BUFFER_BYTES: usize = 16 << 20;
const HEADER_BYTES: usize = size_of::<CaptureHeader>();

/// The capture of a link.
#[derive(Default)]
pub struct Recorder {
    on: AtomicBool,
    ring: SpinLock<Option<CaptureRing>>,
}

/// A ring of records. A record is never split: one that begins near the end runs on into spare room.
struct CaptureRing {
    bytes: Vec<u8>,
    /// Where the oldest record begins, and where the next will.
    oldest: usize,
    next: usize,
    used: usize,
    began: Instant,
    lost: u64,
    lost_since_record: u32,
}

impl CaptureRing {
    const LARGEST_RECORD: usize = HEADER_BYTES + MAX_PACKET;

    fn after(position: usize, size: usize) -> usize {
        Some(position + size).filter(|&end| end < BUFFER_BYTES).unwrap_or(0)
    }

    fn record(&mut self, length: usize, copy: impl FnOnce(&mut [u8]) -> Option<()>) {
        let size = HEADER_BYTES + length;
        if self.used + size > BUFFER_BYTES || self.write(length, copy).is_none() {
            self.lost += 1;
            self.lost_since_record = self.lost_since_record.saturating_add(1);
            return;
        }
        self.next = Self::after(self.next, size);
        self.used += size;
    }

    /// Writes the record of a single packet, of `length` bytes, at `next`.
    fn write(&mut self, length: usize, copy: impl FnOnce(&mut [u8]) -> Option<()>) -> Option<()> {
        let room = self.bytes.get_mut(self.next..self.next + HEADER_BYTES + length);
        let parts = room.and_then(|room| CaptureHeader::mut_from_prefix(room).ok());
        let (header, body) = parts.or_bug("a packet is too long for a capture")?;
        copy(body).or_bug("a packet is longer than it says")?;
        *header = CaptureHeader {
            time: (self.began.elapsed().as_nanos() as u64).into(),
            lost: core::mem::take(&mut self.lost_since_record).into(),
            length: (length as u16).into(),
        };
        Some(())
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
    /// Whether a capture is running.
    #[inline]
    pub fn is_on(&self) -> bool {
        self.on.load(Relaxed)
    }

    /// Records a packet of `length` bytes, which `copy` writes.
    pub fn record(&self, length: usize, copy: impl FnOnce(&mut [u8]) -> Option<()> + Send) {
        self.ring.with(|ring| ring.as_mut().map(|ring| ring.record(length, copy)));
    }

    /// Starts a capture, or gives `ResourceBusy`. `finish` completes each packet when it is read, at passive level.
    pub fn start(
        this: &Arc<Self>,
        finish: fn(&mut [u8]) -> Option<()>,
    ) -> Result<Box<dyn Capture>> {
        // Spares a refusal the buffer. The lock below decides a race.
        if this.is_on() {
            return Err(Status::ResourceBusy);
        }
        let bytes =
            Vec::try_filled(TAG, BUFFER_BYTES + CaptureRing::LARGEST_RECORD, 0).or_no_memory()?;
        // It stays outside the lock, so that a refusal does not free it at dispatch level.
        let mut new = Some(CaptureRing {
            bytes,
            oldest: 0,
            next: 0,
            used: 0,
            began: Instant::now(),
            lost: 0,
            lost_since_record: 0,
        });
        this.ring.with(|ring| {
            if ring.is_some() {
                return Err(Status::ResourceBusy);
            }
            *ring = new.take();
            this.on.store(true, Relaxed);
            Ok(())
        })?;
        let running = Running { recorder: this.clone(), finish };
        Ok(unsize!(Box::try_new(TAG, running).or_no_memory()? => dyn Capture))
    }
}

struct Running {
    recorder: Arc<Recorder>,
    finish: fn(&mut [u8]) -> Option<()>,
}

impl Capture for Running {
    fn read(&self, _: Passive, mut buffer: &mut [u8]) -> usize {
        let mut filled = 0;
        while let Some(size) = self.recorder.ring.with(|ring| ring.as_mut()?.take(buffer))
            && let Some(record) = buffer.split_off_mut(..size)
        {
            let written = record.get_mut(HEADER_BYTES..).and_then(self.finish);
            if written.or_bug("a record is too short for a packet").is_none() {
                break;
            }
            filled += size;
        }
        filled
    }

    fn lost(&self) -> u64 {
        self.recorder.ring.with(|ring| ring.as_ref().map_or(0, |ring| ring.lost))
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let recorder = &self.recorder;
        drop(recorder.ring.with(|ring| {
            recorder.on.store(false, Relaxed);
            ring.take()
        }));
    }
}
