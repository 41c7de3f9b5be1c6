//! MAD services, MAD elements and SA queries.

use iba::mad::sa::{self, SaMad};
use iba::mad::{Address, Claim, Class, GSI_QKEY, Header, Method};
use iba::verbs::{DatagramSource, Status};

use crate::raw::{self, RECV_OPT_GRH_VALID, RECV_OPT_IMMEDIATE};

impl raw::MadSvc {
    /// The requests that the service asks for.
    pub fn claim(&self) -> Option<Claim> {
        (self.support_unsol != 0).then(|| Claim {
            class: Class(self.mgmt_class),
            version: Some(self.mgmt_version),
            methods: self.method_array.iter().rfold(0, |bits, &on| bits << 1 | u128::from(on != 0)),
        })
    }

    /// Asks for these requests.
    pub fn set_claim(&mut self, claim: &Claim) {
        self.support_unsol = 1;
        (self.mgmt_class, self.mgmt_version) = (claim.class.0, claim.version.unwrap_or(1));
        self.method_array = core::array::from_fn(|method| (claim.methods >> method) as u32 & 1);
    }

    /// The status that a failed registration reports. WinOFED gives `IB_INSUFFICIENT_MEMORY` for a claim that
    /// overlaps another, and its clients may look for that.
    pub fn reported_status(failure: Status) -> Status {
        if failure == Status::ResourceBusy { Status::InsufficientMemory } else { failure }
    }
}

impl raw::MadElement {
    /// The element of a send without an address vector. Its pointers are 0.
    pub fn addressed(to: &Address) -> Self {
        Self {
            remote_lid: to.lid.into(),
            remote_qp: to.qp.into(),
            remote_qkey: to.qkey.into(),
            pkey_index: to.pkey_index,
            remote_sl: to.sl,
            path_bits: to.path_bits,
            grh_valid: to.grh.is_some().into(),
            ..Self::default()
        }
    }

    /// Where a send without an address vector goes. `grh` is what `p_grh` points to, if that is valid.
    pub fn address(&self, grh: Option<&raw::Grh>) -> Address {
        Address {
            qp: self.remote_qp.get(),
            qkey: self.remote_qkey.get(),
            pkey_index: self.pkey_index,
            sl: self.remote_sl,
            path_bits: self.path_bits,
            grh: grh.map(Into::into),
            ..Address::general(self.remote_lid.get())
        }
    }

    /// The element of a message of `size` bytes that has arrived from `source`. Its pointers are 0.
    pub fn received(size: u32, source: &DatagramSource) -> Self {
        Self {
            size,
            grh_valid: source.grh_valid.into(),
            recv_opt: if source.grh_valid { RECV_OPT_GRH_VALID } else { 0 },
            // A completion has no Q_Key. The original gives QP1's on both QPs, and servers answer with it.
            remote_qkey: GSI_QKEY.into(),
            ..Self::addressed(&Address::back_to(source, None))
        }
    }

    /// Adds the immediate data of a message that has arrived.
    #[must_use]
    pub fn with_immediate(self, immediate: Option<u32>) -> Self {
        let Some(value) = immediate else { return self };
        Self { immediate_data: value.to_be(), recv_opt: self.recv_opt | RECV_OPT_IMMEDIATE, ..self }
    }

    /// The sender of a message that has arrived.
    pub fn source(&self) -> DatagramSource {
        DatagramSource {
            remote_qp: self.remote_qp.get(),
            remote_lid: self.remote_lid.get(),
            pkey_index: self.pkey_index,
            remote_sl: self.remote_sl,
            path_bits: self.path_bits,
            grh_valid: self.grh_valid != 0,
            forward: false,
        }
    }
}

impl raw::UserQuery {
    /// The datagram that asks this, with `attribute` in place of the pointer.
    ///
    /// An attribute that does not fit, or a method that is no request, gives `InvalidSetting`.
    pub fn request(&self, attribute: &[u8]) -> Result<SaMad, Status> {
        let (method, size) = (Method(self.method), self.attr_size as usize);
        if self.method == 0 || method.is_response() {
            return Err(Status::InvalidSetting);
        }
        let header = Header::new(
            Class::SUBNET_ADMINISTRATION,
            sa::CLASS_VERSION,
            method,
            self.attr_id.get(),
        );
        let mut mad = SaMad { header, ..SaMad::default() };
        let (to, from) =
            mad.data.get_mut(..size).zip(attribute.get(..size)).ok_or(Status::InvalidSetting)?;
        to.copy_from_slice(from);
        mad.sa.attribute_offset.set(size.div_ceil(8) as u16);
        mad.sa.component_mask = self.comp_mask;
        Ok(mad)
    }
}

impl From<&SaMad> for raw::UserQuery {
    fn from(mad: &SaMad) -> Self {
        Self {
            method: mad.header.method.0,
            attr_id: mad.header.attribute_id,
            attr_size: u32::from(mad.sa.attribute_offset.get()) * 8,
            comp_mask: mad.sa.component_mask,
            ..Self::default()
        }
    }
}
