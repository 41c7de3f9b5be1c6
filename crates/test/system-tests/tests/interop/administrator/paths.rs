//! Questions about paths.

use super::*;

impl Interview {
    pub fn path(&mut self, what: &str, request: SaMad) -> Result<Vec<PathRecord>, u16> {
        self.ask(what, request, neutral_path)
    }

    pub fn paths(&mut self, here: Gid, there: Gid) {
        let good = self.path("path by GIDs", Query::PathByGids(here, there).request()).unwrap()[0];
        assert_eq!((good.slid.get(), good.dlid.get()), (2, 5));
        self.path("path by LIDs", Query::PathByLids(2, 5).request()).unwrap();
        self.path(
            "path by GUIDs",
            Query::PathByGuids(here.guid().unwrap().get(), there.guid().unwrap().get()).request(),
        )
        .unwrap();
        self.path("path to itself", Query::PathByGids(here, here).request()).unwrap();
        self.path(
            "path to a group",
            Query::PathByGids(here, Gid(BROADCAST.to_be_bytes())).request(),
        )
        .unwrap();
        self.path("path to an unknown LID", Query::PathByLids(2, 99).request()).unwrap_err();
        let by_gids = PathRecord::SGID | PathRecord::DGID;
        let stranger = Gid((u128::from_be_bytes(there.0) + 0x70).to_be_bytes());
        for (name, gid) in [("zero", Gid::default()), ("unknown", stranger)] {
            for (end, sgid, dgid) in [("to", here, gid), ("from", gid, there)] {
                let mut query = good;
                (query.sgid, query.dgid) = (sgid, dgid);
                assert_eq!(
                    self.path(
                        &format!("Get path {end} {name} GID"),
                        SaMad::request(Method::GET, by_gids, &query)
                    ),
                    Err(0x0300)
                );
                assert_eq!(
                    self.path(
                        &format!("GetTable path {end} {name} GID"),
                        Query::PathByGids(sgid, dgid).request()
                    ),
                    Ok(vec![])
                );
            }
        }
        for selector in
            [Selector::GreaterThan, Selector::LessThan, Selector::Exactly, Selector::Best]
        {
            for (mtu, rate) in [(3, 3), (5, 7)] {
                let mut query = good;
                (query.mtu, query.rate) =
                    (Selected::new(selector, mtu), Selected::new(selector, rate));
                for (name, mask) in [
                    ("MTU", PathRecord::MTU | PathRecord::MTU_SELECTOR),
                    ("rate", PathRecord::RATE | PathRecord::RATE_SELECTOR),
                ] {
                    let _ = self.path(
                        &format!("path with {name} {selector:?} {mtu}/{rate}"),
                        SaMad::request(Method::GET, by_gids | mask, &query),
                    );
                }
            }
        }
        let mut query = good;
        (query.service_id, query.pkey) = (7.into(), 0x8009.into());
        self.path(
            "path for a service",
            SaMad::request(Method::GET, by_gids | PathRecord::SERVICE_ID, &query),
        )
        .unwrap();
        self.path(
            "path in a foreign partition",
            SaMad::request(Method::GET, by_gids | PathRecord::PKEY, &query),
        )
        .unwrap_err();
    }

    pub fn odd_paths(&mut self, here: Gid, there: Gid) {
        type P = PathRecord;
        let mut query = P::default();
        (query.sgid, query.dgid, query.slid, query.dlid) = (here, there, 3.into(), 4.into());
        (query.traffic_class, query.pkey) = (1, 0x7fff.into());
        let components =
            [0, P::SLID, P::DLID, P::PATH_COUNT, P::TRAFFIC_CLASS, P::PKEY, 1, 3 << 16, 3 << 18];
        for (dgid, ends) in [(there, P::SGID | P::DGID), (Gid(BROADCAST.to_be_bytes()), P::DGID)] {
            query.dgid = dgid;
            for mask in components.map(|component| ends | component) {
                self.try_to(
                    &format!("path to {dgid} by {mask:#x}"),
                    Method::GET_TABLE,
                    mask,
                    query,
                );
            }
        }
    }
}
