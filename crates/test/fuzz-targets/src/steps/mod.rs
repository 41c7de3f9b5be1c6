//! The steps that a process can take. Each sends one well-formed request, or a few that belong together.

/// Sends a verb. The fields of its input that are not named are zero.
macro_rules! verb {
    ($client:expr, $request:ident { $($field:ident $(: $value:expr)?),* $(,)? }) => {{
        type In = <$request as ibal_abi::Request>::Input;
        #[allow(clippy::needless_update)]
        let input = In { $($field $(: $value)?,)* ..Default::default() };
        $client.verb::<$request>(&input)
    }};
}

mod addresses;
mod connections;
mod management;
mod network_direct;
mod network_direct2;
mod objects;
mod session;
mod work;

use iba::mad::Mode;
use verbs::{Access, AvAttr, GlobalRoute, QpType};

use crate::client::{Client, Step};
use crate::mads::{LONG, PLAIN};
use crate::seen::{BROADCAST, BROADCAST_LID, Kind, SERVICE_ID};
pub use connections::{path, timeout};
pub use objects::{Link, PSN, qp_changes, route};

/// Every step. A group that is listed twice is drawn twice as often.
pub const ALL: &[&[Step]] = &[
    work::STEPS,
    work::STEPS,
    objects::CREATIONS,
    objects::CHANGES,
    objects::CHANGES,
    management::STEPS,
    management::STEPS,
    connections::STEPS,
    connections::STEPS,
    connections::STEPS,
    network_direct::STEPS,
    network_direct2::STEPS,
    session::STEPS,
];

/// The steps that give a peer something to answer.
pub const NETWORK: &[&[Step]] = &[work::STEPS, management::STEPS, connections::STEPS];

impl Client {
    /// Makes one object of most kinds: QPs that are ready, MAD services and a listen among them.
    pub fn furnish(&mut self) -> Option<()> {
        let (near, far) = (self.seen.ports[0], self.seen.ports[1]);
        self.open_domain(0)?;
        self.register(Access::all())?;
        self.create_window()?;
        self.create_cq(256, 0)?;
        self.create_srq(8)?;
        let grh = Some(GlobalRoute { dest_gid: BROADCAST, ..Default::default() });
        self.create_av(&AvAttr { grh, ..AvAttr::new(near.number, BROADCAST_LID) })?;
        self.create_av(&AvAttr::new(near.number, far.lid))?;
        for port in [near, far] {
            self.join_broadcast_group(port);
            self.datagram_qp(port)?;
            self.attach(self.seen.newest(Kind::DatagramQp))?;
        }
        self.connected_pair(QpType::UnreliableConnected, 0)?;
        self.connected_pair(QpType::ReliableConnected, 0)?;
        self.open_pool()?;
        self.create_alias(near, QpType::Qp0Alias)?;
        self.serve(iba::mad::Class::SUBNET, Mode::Default, 1 << 5)?;
        for port in [far, near] {
            self.create_alias(port, QpType::Qp1Alias)?;
            self.serve(PLAIN, Mode::Default, 0x7E)?;
            self.serve(LONG, Mode::Rmpp, 0x7E)?;
        }
        self.listen(SERVICE_ID, 0, 0)
    }
}
