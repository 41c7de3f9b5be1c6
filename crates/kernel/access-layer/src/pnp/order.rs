//! Which events a port's arrival, change or departure gives, in the original's order.

use verbs::{LinkState, PnpEvent, PortInfo};

/// What the adapter has said of a port since the last look, beyond what its attributes show.
#[derive(Clone, Copy, Default)]
pub(super) struct Hints {
    /// It was down, though it may be up again.
    pub(super) went_down: bool,
    /// Its LID was changed, though it may have the old one again.
    pub(super) lid_changed: bool,
    /// The subnet manager has lost what clients registered with it.
    pub(super) reregister: bool,
}

pub(super) fn arrival(state: LinkState) -> impl Iterator<Item = PnpEvent> {
    let down = (state == LinkState::Down).then_some(PnpEvent::PortDown);
    [PnpEvent::PortAdd].into_iter().chain(down).chain(climb(LinkState::Down, state))
}

pub(super) fn departure(state: LinkState) -> impl Iterator<Item = PnpEvent> {
    (state > LinkState::Down)
        .then_some(PnpEvent::PortDown)
        .into_iter()
        .chain([PnpEvent::PortRemove])
}

pub(super) fn change(
    old: &PortInfo,
    new: &PortInfo,
    hints: Hints,
) -> impl Iterator<Item = PnpEvent> + use<> {
    let (was, is) = (&old.attr, &new.attr);
    let configured = |state| matches!(state, LinkState::Armed | LinkState::Active);
    let tables = configured(was.link_state) && configured(is.link_state);
    let lid = hints.lid_changed || (was.lid, was.lmc) != (is.lid, is.lmc);
    let changes = [
        (PnpEvent::PkeyChange, tables && *old.pkeys != *new.pkeys),
        (PnpEvent::GidChange, tables && *old.gids != *new.gids),
        (PnpEvent::LidChange, hints.reregister || lid),
        (PnpEvent::SmChange, hints.reregister || (was.sm_lid, was.sm_sl) != (is.sm_lid, is.sm_sl)),
        (PnpEvent::SubnetTimeoutChange, was.subnet_timeout != is.subnet_timeout),
    ];
    transition(was.link_state, is.link_state, hints.went_down)
        .chain(changes.into_iter().filter_map(|(event, due)| due.then_some(event)))
}

/// A port can only fall all the way, so any step back is reported as DOWN and a new climb.
fn transition(old: LinkState, new: LinkState, went_down: bool) -> impl Iterator<Item = PnpEvent> {
    let (old, new) = (old.min(LinkState::Active), new.min(LinkState::Active));
    let fell = new < old || (went_down && old > LinkState::Down);
    fell.then_some(PnpEvent::PortDown)
        .into_iter()
        .chain(climb(if fell { LinkState::Down } else { old }, new))
}

/// Every step is reported, so that what a client sees does not depend on when we happened to look.
fn climb(from: LinkState, to: LinkState) -> impl Iterator<Item = PnpEvent> {
    [
        (LinkState::Init, PnpEvent::PortInit),
        (LinkState::Armed, PnpEvent::PortArmed),
        (LinkState::Active, PnpEvent::PortActive),
    ]
    .into_iter()
    .filter_map(move |(state, event)| (from < state && state <= to).then_some(event))
}

#[cfg(test)]
mod tests {
    use LinkState::*;
    use PnpEvent::*;

    use super::*;

    #[test]
    fn a_port_climbs_step_by_step_and_falls_at_once() {
        let cases: &[(_, _, _, &[_])] = &[
            (Down, Down, true, &[]),
            (Down, Active, false, &[PortInit, PortArmed, PortActive]),
            (Down, Active, true, &[PortInit, PortArmed, PortActive]),
            (Init, Active, false, &[PortArmed, PortActive]),
            (Active, ActiveDefer, false, &[]),
            (ActiveDefer, Active, false, &[]),
            (Active, Down, true, &[PortDown]),
            (Armed, Init, false, &[PortDown, PortInit]),
            (Active, Armed, false, &[PortDown, PortInit, PortArmed]),
            (Active, Active, true, &[PortDown, PortInit, PortArmed, PortActive]),
        ];
        for &(old, new, went_down, events) in cases {
            assert!(transition(old, new, went_down).eq(events.iter().copied()), "{old} to {new}");
        }
    }

    #[test]
    fn a_port_that_is_down_is_reported_so_once() {
        assert!(arrival(Down).eq([PortAdd, PortDown]));
        assert!(departure(Down).eq([PortRemove]));
        assert!(arrival(Armed).eq([PortAdd, PortInit, PortArmed]));
        assert!(departure(Init).eq([PortDown, PortRemove]));
    }
}
