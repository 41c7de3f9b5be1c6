//! Completion queues.

use std::sync::Arc;

use iba::verbs::{CompletionType, Notify, Status, WorkCompletion};
use ibal_abi::request::*;
use ibal_abi::{HasStatus, Request, raw};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use crate::ring::CqRing;
use crate::{Error, Event, File, Result};

/// A completion queue, with its ring if the adapter has rings. Drop it after the queue is destroyed.
pub struct Cq {
    /// Its handle.
    pub handle: u64,
    /// How many completions it could hold when it was made.
    pub first_size: u32,
    pub(crate) ring: Option<Arc<CqRing>>,
}

impl File {
    /// Makes a queue for at least `size` completions. A notification sets `event`, or without one queues a
    /// [record](Self::next_completion_record).
    pub fn create_cq(
        &self,
        h_ca: u64,
        size: u32,
        event: Option<&Event>,
        context: u64,
    ) -> Result<Cq> {
        let h_wait_obj = event.map_or(0, |event| event.0.handle());
        let input =
            CreateCqIn { h_ca, h_wait_obj, context, size, ev_notify: 1, ..Default::default() };
        let CreateCqOut { h_cq, size, .. } = self.device.verb::<CreateCq>(&input)?;
        self.finish::<DestroyCq, _>(h_cq, || self.map_cq(h_cq, size))
    }

    pub(crate) fn map_cq(&self, h_cq: u64, size: u32) -> Result<Cq> {
        let ring = CqRing::map(self, h_cq, size)?;
        Ok(Cq { handle: h_cq, first_size: size, ring: ring.map(Arc::new) })
    }

    /// How many completions a queue can hold.
    pub fn query_cq(&self, h_cq: u64) -> Result<u32> {
        Ok(self.device.verb::<QueryCq>(&QueryCqIn { h_cq, ..Default::default() })?.size)
    }

    /// Changes a queue's size to at least `size`, and gives the new size.
    pub fn resize_cq(&self, cq: &Cq, size: u32) -> Result<u32> {
        let input = ModifyCqIn { h_cq: cq.handle, size, ..Default::default() };
        self.reserve_cq(cq, size)?;
        Ok(self.device.verb::<ModifyCq>(&input)?.size)
    }

    /// Makes room in a queue's ring, as a resize needs first. The driver will refuse a size that no ring can have.
    pub fn reserve_cq(&self, cq: &Cq, size: u32) -> Result<()> {
        let ring = cq.ring.as_ref().filter(|_| size <= ring_abi::MAX_COMPLETIONS);
        ring.map_or(Ok(()), |ring| ring.reserve(self, cq.handle, size))
    }

    /// How many completions are waiting.
    pub fn peek_cq(&self, h_cq: u64) -> Result<u32> {
        Ok(self.device.verb::<PeekCq>(&PeekCqIn { h_cq })?.n_cqes)
    }

    /// Takes up to `N` completions, gives them to `each` oldest first, and says how many there were. With a ring that
    /// takes no ioctl, and otherwise one. `each` must not use this queue, or drop a [`Qp`](crate::Qp) of it.
    #[inline]
    pub fn poll_cq<const N: usize>(
        &self,
        cq: &Cq,
        each: impl FnMut(WorkCompletion),
    ) -> Result<usize> {
        self.poll::<N>(cq, N, each)
    }

    /// Like [`Self::poll_cq`], for up to `most`. Without a ring that takes an ioctl for every 32.
    #[inline]
    pub fn poll_cq_up_to(
        &self,
        cq: &Cq,
        most: usize,
        each: impl FnMut(WorkCompletion),
    ) -> Result<usize> {
        self.poll::<32>(cq, most, each)
    }

    /// `N` is the room of one ioctl.
    #[inline]
    fn poll<const N: usize>(
        &self,
        cq: &Cq,
        most: usize,
        mut each: impl FnMut(WorkCompletion),
    ) -> Result<usize> {
        let mut each = |mut done: WorkCompletion| {
            // Adapters flag the completion of a send with immediate data too, and may give no value there.
            if !matches!(done.kind, CompletionType::Recv | CompletionType::RecvRdmaWrite) {
                done.immediate = None;
            }
            each(done);
        };
        if let Some(ring) = &cq.ring
            && let Some(count) = ring.poll(self, cq.handle, most, &mut each)?
        {
            #[cfg(not(windows))]
            if count == 0 {
                self.process.0.take_interrupts();
            }
            return Ok(count);
        }
        let mut count = 0;
        while count < most {
            let room = N.min(most - count);
            match self.poll_by_ioctl::<N>(cq.handle, room, &mut each) {
                Ok(taken) if taken == room => count += taken,
                Ok(taken) => return Ok(count + taken),
                // The next poll meets it again, and those that were taken are not lost.
                Err(_) if count != 0 => break,
                Err(error) => return Err(error),
            }
        }
        Ok(count)
    }

    #[inline(never)]
    #[expect(
        clippy::indexing_slicing,
        reason = "`room` is at most `N`, and `count` at most `room`"
    )]
    fn poll_by_ioctl<const N: usize>(
        &self,
        h_cq: u64,
        room: usize,
        mut each: impl FnMut(WorkCompletion),
    ) -> Result<usize> {
        #[derive(FromBytes, IntoBytes)]
        #[repr(C, packed)]
        struct Output<const N: usize>(PollCqOut, [raw::Wc; N]);

        let input = PollCqIn { h_cq, num_wc: room as u32, ..Default::default() };
        let mut output = Output::<N>::new_zeroed();
        // The driver takes only an output that has exactly the room that the input names.
        let size = size_of::<PollCqOut>() + room * size_of::<raw::Wc>();
        let returned =
            self.device.bytes::<PollCq>(input.as_bytes(), &mut output.as_mut_bytes()[..size])?;
        let head = output.0;
        match head.status() {
            Ok(()) => {}
            Err(Status::NotFound) => return Ok(0),
            Err(status) => return Err(Error::verb::<PollCq>(status)),
        }
        let count = head.num_wc as usize;
        if count > room || returned < size_of::<PollCqOut>() + count * size_of::<raw::Wc>() {
            return Err(Error::BadAnswer(PollCq::NAME));
        }
        for index in 0..count {
            each(WorkCompletion::from(&{ output.1[index] }));
        }
        Ok(count)
    }

    /// Asks for one notification.
    pub fn arm_cq(&self, h_cq: u64, notify: Notify) -> Result<()> {
        #[cfg(not(windows))]
        self.process.0.stop_taking_interrupts();
        match notify {
            Notify::Count(n_cqes) => {
                self.device.verb::<RearmNCq>(&RearmNCqIn { h_cq, n_cqes, ..Default::default() })?
            }
            Notify::Next | Notify::Solicited => {
                let solicited = (notify == Notify::Solicited).into();
                self.device.verb::<RearmCq>(&RearmCqIn { h_cq, solicited, ..Default::default() })?
            }
        };
        Ok(())
    }
}
