//! Completion queues.

use iba::verbs::{CompletionType, Notify, Status, WorkCompletion};
use ibal_abi::request::*;
use ibal_abi::{HasStatus, Request, raw};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use crate::{Error, Event, File, Result};

impl File {
    /// Makes a queue for at least `size` completions. A notification sets `event`, or without one queues a
    /// [record](Self::next_completion_record).
    pub fn create_cq(
        &self,
        h_ca: u64,
        size: u32,
        event: Option<&Event>,
        context: u64,
    ) -> Result<u64> {
        let h_wait_obj = event.map_or(0, |event| event.0.handle());
        let input =
            CreateCqIn { h_ca, h_wait_obj, context, size, ev_notify: 1, ..Default::default() };
        Ok(self.device.verb::<CreateCq>(&input)?.h_cq)
    }

    /// How many completions a queue can hold.
    pub fn query_cq(&self, h_cq: u64) -> Result<u32> {
        Ok(self.device.verb::<QueryCq>(&QueryCqIn { h_cq, ..Default::default() })?.size)
    }

    /// Changes a queue's size to at least `size`, and gives the new size.
    pub fn resize_cq(&self, h_cq: u64, size: u32) -> Result<u32> {
        Ok(self.device.verb::<ModifyCq>(&ModifyCqIn { h_cq, size, ..Default::default() })?.size)
    }

    /// How many completions are waiting.
    pub fn peek_cq(&self, h_cq: u64) -> Result<u32> {
        Ok(self.device.verb::<PeekCq>(&PeekCqIn { h_cq })?.n_cqes)
    }

    /// Takes up to `N` completions with one ioctl, gives them to `each` oldest first, and says how many there were.
    pub fn poll_cq<const N: usize>(
        &self,
        h_cq: u64,
        mut each: impl FnMut(WorkCompletion),
    ) -> Result<usize> {
        #[derive(FromBytes, IntoBytes)]
        #[repr(C, packed)]
        struct Output<const N: usize>(PollCqOut, [raw::Wc; N]);

        let input = PollCqIn { h_cq, num_wc: N as u32, ..Default::default() };
        let mut output = Output::<N>::new_zeroed();
        let returned = self.device.bytes::<PollCq>(input.as_bytes(), output.as_mut_bytes())?;
        let head = output.0;
        match head.status() {
            Ok(()) => {}
            Err(Status::NotFound) => return Ok(0),
            Err(status) => return Err(Error::verb::<PollCq>(status)),
        }
        let count = head.num_wc as usize;
        if count > N || returned < size_of::<PollCqOut>() + count * size_of::<raw::Wc>() {
            return Err(Error::BadAnswer(PollCq::NAME));
        }
        for index in 0..count {
            let mut done = WorkCompletion::from(&{ output.1[index] });
            // Adapters flag the completion of a send with immediate data too, and give no value there.
            if !matches!(done.kind, CompletionType::Recv | CompletionType::RecvRdmaWrite) {
                done.immediate = None;
            }
            each(done);
        }
        Ok(count)
    }

    /// Asks for one notification.
    pub fn arm_cq(&self, h_cq: u64, notify: Notify) -> Result<()> {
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
