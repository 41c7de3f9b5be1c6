//! MAD services, and requests to the subnet administrator.

use iba::Guid;
use iba::mad::sa::SaMad;
use iba::mad::{Address, Claim, Interface, MAD_SIZE, Mad, Mode};
use iba::packet::Grh;
use iba::verbs::{Cause, DatagramSource, QpType, Status};
use ibal_abi::request::*;
use ibal_abi::{HasStatus, raw};
use zerocopy::transmute_ref;

use crate::ioctl::output_of;
use crate::{Error, File, Pending, Result, address_of};

/// A message that the driver keeps until it is [fetched](File::fetch_mad) or its instance ends.
///
/// The ioctl that fetches it has no field for the buffer's length, so only the driver's own size can be in here.
#[derive(Clone, Copy, Debug)]
pub struct UnfetchedMad {
    pub(crate) handle: u64,
    pub(crate) size: u32,
}

/// A message that has arrived.
#[derive(Clone, Debug)]
pub struct IncomingMad {
    /// Padded with zeros to a whole datagram.
    padded: Vec<u8>,
    length: usize,
    /// Who sent it.
    pub source: DatagramSource,
    /// The global route header of its first packet.
    pub grh: Option<Grh>,
}

#[expect(
    clippy::indexing_slicing,
    clippy::expect_used,
    reason = "`padded` holds the message, and a datagram"
)]
impl IncomingMad {
    /// The whole message, with its headers once. Only RMPP makes it longer or shorter than a datagram.
    pub fn bytes(&self) -> &[u8] {
        &self.padded[..self.length]
    }

    /// The start of the message, padded with zeros if need be.
    pub fn mad(&self) -> &Mad {
        transmute_ref!(self.padded.first_chunk::<MAD_SIZE>().expect("it is padded"))
    }

    /// Where an answer goes.
    pub fn reply_address(&self) -> Address {
        Address::back_to(&self.source, self.grh.as_ref())
    }
}

impl File {
    /// Gives the key that [`Self::send_mad`] needs. The protection domain's type is `Alias`.
    pub fn register_mad_pool(&self, h_pd: u64) -> Result<u64> {
        Ok(self.device.verb::<RegMadPool>(&RegMadPoolIn { h_pd })?.pool_key)
    }

    /// Makes an alias of a port's QP0 or QP1, in a protection domain whose type is `Alias`.
    pub fn create_qp_alias(&self, h_pd: u64, port: Guid, interface: Interface) -> Result<u64> {
        let mut input =
            GetSplQpAliasIn { h_pd, port_guid: port.get().into(), ..Default::default() };
        input.qp_create.qp_type = match interface {
            Interface::Subnet => QpType::Qp0Alias.to_raw(),
            Interface::General => QpType::Qp1Alias.to_raw(),
        };
        Ok(self.device.verb::<GetSplQpAlias>(&input)?.h_qp)
    }

    /// Registers a service on an alias. A claim that overlaps another on the port gives [`Status::ResourceBusy`].
    pub fn register_mad_service(
        &self,
        h_qp: u64,
        mode: Mode,
        claim: Option<&Claim>,
        context: u64,
    ) -> Result<u64> {
        let mut input = RegMadSvcIn { h_qp, ..Default::default() };
        (input.mad_svc.mad_svc_context, input.mad_svc.svc_type) = (context, mode.to_raw());
        if let Some(claim) = claim {
            input.mad_svc.set_claim(claim);
        }
        match self.device.verb::<RegMadSvc>(&input) {
            Ok(output) => Ok(output.h_mad_svc),
            // The ioctl keeps WinOFED's misleading status for an overlap.
            Err(Error::Verb { request, cause: cause @ Some(Cause::ClaimTaken), .. }) => {
                Err(Error::Verb { request, status: Status::ResourceBusy, cause })
            }
            Err(error) => Err(error),
        }
    }

    /// Begins a send, and gives the token that cancels it. The driver copies everything before this returns.
    ///
    /// `element` has the destination and the options. The [records](crate::MiscRecord) of the send's end and of its
    /// response name it by the address of `element`, so no other send may use that address until then.
    pub fn send_mad(
        &self,
        h_mad_svc: u64,
        pool_key: u64,
        element: &mut raw::MadElement,
        message: &[u8],
        grh: &raw::Grh,
    ) -> Result<u64> {
        let size = u32::try_from(message.len())
            .map_err(|_| Error::verb::<MadSend>(Status::InvalidSetting))?;
        (element.p_mad_buf, element.p_grh, element.size) =
            (address_of(message), address_of(grh), size);
        let mut token = 0_u64;
        self.device.verb::<MadSend>(&MadSendIn {
            h_mad_svc,
            pool_key,
            p_mad_element: address_of(element),
            size,
            ph_proxy: address_of(&raw mut token),
            ..Default::default()
        })?;
        Ok(token)
    }

    /// Ends a send, which is then reported as `Canceled`, and says whether it was still going on.
    pub fn cancel_mad(&self, h_mad_svc: u64, token: u64) -> Result<bool> {
        match self.device.verb::<CancelMad>(&CancelMadIn { h_mad_svc, h_proxy_element: token }) {
            Ok(_) => Ok(true),
            Err(Error::Verb { status: Status::NotFound, .. }) => Ok(false),
            Err(error) => Err(error),
        }
    }

    /// Takes a message out of the driver, which forgets it even if this fails.
    pub fn fetch_mad(&self, message: UnfetchedMad) -> Result<IncomingMad> {
        let (h_mad, length) = (message.handle, message.size as usize);
        let (mut element, mut grh) = (raw::MadElement::default(), Grh::default());
        let mut padded = vec![0_u8; MAD_SIZE.max(length)];
        self.device.verb::<MadRecvComp>(&MadRecvCompIn {
            h_mad,
            p_user_mad: address_of(&raw mut element),
            p_mad_buf: address_of(padded.as_mut_ptr()),
            p_grh: address_of(&raw mut grh),
        })?;
        let source = element.source();
        Ok(IncomingMad { padded, length, source, grh: source.grh_valid.then_some(grh) })
    }

    /// Sends a request to a port's subnet administrator, with `retry_cnt` + 1 attempts of `timeout_ms` each. Gives
    /// the handle that cancels it, and the wait for its response, whose own status may be any.
    pub fn send_sa_request(
        &self,
        port: Guid,
        request: &SaMad,
        timeout_ms: u32,
        retry_cnt: u32,
    ) -> Result<(u64, Pending<UnfetchedMad>)> {
        let input = |p_status, ph_sa_req| SendSaReqIn {
            port_guid: port.get().into(),
            timeout_ms,
            retry_cnt,
            sa_req: request.into(),
            attr: request.data,
            ph_sa_req,
            p_status,
        };
        self.device.start_with_handle::<SendSaReq, _>(input, decode_sa_response)
    }

    /// Makes a request to the subnet administrator end with [`Status::Canceled`], unless the response has come.
    pub fn cancel_sa_request(&self, h_sa_req: u64) -> Result<()> {
        self.device.request::<CancelSaReq>(&CancelSaReqIn { h_sa_req })
    }
}

fn decode_sa_response(returned: &[u8]) -> Result<UnfetchedMad> {
    let output = output_of::<SendSaReq>(returned)?;
    match (output.h_resp, output.status()) {
        (0, Err(status)) => Err(Error::verb::<SendSaReq>(status)),
        (0, Ok(())) => Err(Error::BadAnswer(<SendSaReq as ibal_abi::Request>::NAME)),
        (handle, _) => Ok(UnfetchedMad { handle, size: output.resp_size }),
    }
}
