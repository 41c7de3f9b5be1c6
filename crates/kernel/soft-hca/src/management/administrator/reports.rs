//! Tells subscribers of events, and repeats each report until it is confirmed.

use complib_kmode::time::{Duration, Instant};
use iba::mad::sa::{GidDetails, Notice, SaMad, trap};
use iba::mad::{Header, Method, overlay_mut};
use verbs::{EventCode, Gid};

use super::has_pkey;
use crate::management::{Agents, Management, Sender, event_bit};
use crate::network::LinkId;

/// How many reports may await their confirmations. A further one is sent only once.
pub const MAX_REPORTS: usize = 256;
const RESEND_AFTER: Duration = Duration::from_millis(200);
const MAX_RESENDS: u8 = 3;
/// In a notice: generic, and about the management of the subnet.
const SUBNET_MANAGEMENT: u8 = 0x83;
const CLASS_MANAGER: [u8; 3] = [0, 0, 4];
const DEFAULT_PKEY: u16 = u16::MAX;

#[derive(Clone, Copy)]
pub struct Report {
    subscriber: Sender,
    transaction_id: u32,
    notice: Notice,
    resends: u8,
    deadline: Instant,
}

impl Agents<'_> {
    /// Reports the ports that have come or gone, by the events that they are about to raise.
    pub(in crate::management) fn report_port_events(&mut self) {
        let changes = [
            (event_bit(EventCode::PortDown), trap::GID_OUT_OF_SERVICE),
            (event_bit(EventCode::PortActive), trap::GID_IN_SERVICE),
        ];
        let happened = self.state.cables.iter().fold(0, |all, cable| all | cable.events);
        if self.state.administrator.is_none() || changes.iter().all(|(bit, _)| happened & bit == 0)
        {
            return;
        }
        let issuer_gid = self.subnet.switch.link(LinkId::SWITCH).gid();
        self.report(&Notice { trap: self.link_notice(), issuer_gid }, DEFAULT_PKEY);
        self.delete_unused_groups();
        for link in self.subnet.switch.ports() {
            for (bit, number) in changes {
                if self.state.cables[link].events & bit != 0 {
                    self.report_gid(number, self.subnet.switch.link(link).gid(), DEFAULT_PKEY);
                }
            }
        }
    }

    /// Raises one of the manager's own traps, about a port or a group in the partition `pkey`.
    pub(super) fn report_gid(&mut self, number: u16, gid: Gid, pkey: u16) {
        let manager = self.subnet.switch.link(LinkId::SWITCH);
        let mut notice = Notice { issuer_gid: manager.gid(), ..Notice::default() };
        let trap = &mut notice.trap;
        (trap.generic_type, trap.producer) = (SUBNET_MANAGEMENT, CLASS_MANAGER);
        (trap.trap_number, trap.issuer_lid) = (number.into(), manager.lid_with(0).into());
        overlay_mut::<GidDetails, _>(&mut trap.details).gid = gid;
        self.report(&notice, pkey);
    }

    fn report(&mut self, notice: &Notice, pkey: u16) {
        for index in 0.. {
            let Some(administrator) = &mut self.state.administrator else { return };
            let Some(subscription) = administrator.subscriptions.get(index) else { return };
            let subscriber = subscription.subscriber;
            if !subscription.wants(notice)
                || !has_pkey(self.subnet.switch.link(subscriber.link), pkey)
            {
                continue;
            }
            administrator.last_report = administrator.last_report.wrapping_add(1);
            let report = Report {
                subscriber,
                transaction_id: administrator.last_report,
                notice: *notice,
                resends: 0,
                deadline: Instant::now() + RESEND_AFTER,
            };
            if administrator.reports.push_within_capacity(report).is_ok() {
                // The switch's thread sets the timer.
                Management::wake(self.subnet);
            }
            self.send_report(&report);
        }
    }

    fn send_report(&self, report: &Report) {
        let mut mad = SaMad::request(Method::REPORT, 0, &report.notice);
        mad.header.transaction_id.set(report.transaction_id.into());
        let Sender { link, qp, service_level, .. } = report.subscriber;
        let lid = self.subnet.switch.link(link).lid_with(0);
        self.send(lid, qp, service_level, zerocopy::transmute_mut!(&mut mad));
    }

    /// Takes a ReportResp.
    pub(super) fn confirm_report(&mut self, sender: Sender, response: &Header) {
        let Ok(administrator) = self.administrator() else { return };
        administrator.reports.retain(|report| {
            (report.subscriber.link, report.transaction_id.into())
                != (sender.link, response.transaction_id.get())
        });
    }

    /// Sends again what has not been confirmed in time. Gives the time until that is next due.
    pub(super) fn resend_reports(&mut self) -> Option<Duration> {
        let now = Instant::now();
        for index in 0.. {
            let Some(report) = self.state.administrator.as_mut()?.reports.get_mut(index) else {
                break;
            };
            if report.deadline <= now {
                (report.resends, report.deadline) = (report.resends + 1, now + RESEND_AFTER);
                let report = *report;
                self.send_report(&report);
            }
        }
        let reports = &mut self.state.administrator.as_mut()?.reports;
        reports.retain(|report| report.resends < MAX_RESENDS);
        reports.iter().map(|report| report.deadline - now).min()
    }
}
