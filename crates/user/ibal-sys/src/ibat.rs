//! The lookup of IP addresses.

use std::net::IpAddr;

use iba::Guid;
use iba::ibat::IpPort;
use iba::mad::sa::PathRecord;
use ibal_abi::request::*;
use ibal_abi::{Request, ntstatus};
use zerocopy::{FromBytes, IntoBytes};

use crate::{Error, File, Pending, Result};

impl File {
    /// The addresses of a port, or of all ports.
    pub fn ip_addresses(&self, port: Option<Guid>) -> Result<Vec<IpAddr>> {
        let port_guid = port.map_or(0, Guid::get).into();
        let input = IbatIpAddressesIn { version: IBAT_VERSION, port_guid, ..Default::default() };
        let malformed = || Error::BadAnswer(IbatIpAddresses::NAME);
        let mut output = vec![0; 1024];
        // Addresses may come between two tries.
        loop {
            let length = self.bytes::<IbatIpAddresses>(input.as_bytes(), &mut output)?;
            let returned = output.get(..length).ok_or_else(malformed)?;
            let ([size, count], rest) =
                <[u32; 2]>::read_from_prefix(returned).map_err(|_| malformed())?;
            if size as usize > output.len() {
                output.resize(size as usize, 0);
                continue;
            }
            if rest.len() as u64 != u64::from(count) * size_of::<SockaddrInet>() as u64 {
                return Err(malformed());
            }
            let address = |bytes| SockaddrInet::read_from_bytes(bytes).ok()?.address().ok();
            let addresses: Option<_> =
                rest.chunks(size_of::<SockaddrInet>()).map(address).collect();
            return addresses.ok_or_else(malformed);
        }
    }

    /// The port that has an address, if any has.
    pub fn ip_to_port(&self, address: IpAddr) -> Result<Option<IpPort>> {
        let input = IbatIpToPortIn { version: IBAT_VERSION, address: address.into() };
        match self.request::<IbatIpToPort>(&input) {
            Ok(record) => {
                (&record).try_into().map(Some).or(Err(Error::BadAnswer(IbatIpToPort::NAME)))
            }
            Err(Error::Request { ntstatus: ntstatus::NOT_FOUND, .. }) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Asks for the path between two addresses. If `local` is unspecified, the driver chooses one.
    ///
    /// [`lookup_status`] has the statuses. Either this call or the wait may give them.
    pub fn query_path(&self, local: IpAddr, remote: IpAddr) -> Result<Pending<PathRecord>> {
        let (local, remote) = (local.into(), remote.into());
        self.start::<IbatQueryPath>(&IbatQueryPathIn { version: IBAT_VERSION, local, remote })
    }
}
