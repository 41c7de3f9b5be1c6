//! Each line marked `//~` must fail to compile with that message, and every other line must pass.

#![forbid(unsafe_code)]

use al_abi::{CmDrep, CmDreq, CmDrepRec, CqCreate, QueryRec};
use al_interface::foreign::*;
use complib_kmode::Passive;

pub fn followed(passive: Passive, request: In<CmDreq>, length: Out<u64>) {
    let request = request.snapshot().unwrap();
    length.write(request.p_dreq_pdata().len() as u64);
    request.pfn_cm_drep_cb().unwrap().report(passive, &mut CmDrepRec::default());
}

pub fn made_from_a_number(address: u64) {
    In::new(address as *const u8); //~ call to unsafe function
    Out::new(address as *mut u8); //~ call to unsafe function
    Callback::<Words<1>>::new(address); //~ call to unsafe function
    DestroyMode::new(address); //~ call to unsafe function
}

pub fn given_a_length(passive: Passive, host: &dyn Host, one: Out<u64>) {
    one.into_array::<u64>(2); //~ call to unsafe function
    WcLists::new(one, one); //~ call to unsafe function
    _ = host.lock(passive, one.address(), 4096, true); //~ call to unsafe function
}

pub fn followed_in_a_structure_of_our_own(address: u64) {
    CmDrep { p_drep_pdata: address, ..Default::default() }.p_drep_pdata(); //~ no method named
}

pub fn changed_in_a_copy(mut request: Snapshot<CmDrep>) {
    request.p_drep_pdata = 1; //~ cannot assign
    request.drep_length = 255; //~ cannot assign
}

pub fn changed_in_place(input: In<CmDrep>, both: InOut<CqCreate>, output: Out<CmDrep>) {
    input.write(CmDrep::default()); //~ no method named `write`
    both.write(CqCreate::default()); //~ no method named `write`
    output.snapshot(); //~ no method named `snapshot`
}

pub fn called_with_another_record(passive: Passive, callback: Callback<CmDrepRec>) {
    callback.report(passive, &mut QueryRec::default()); //~ mismatched types
}

pub fn kept_beyond_the_call(input: In<u8>, output: Out<u8>, copy: Snapshot<CmDrep>) {
    fn keep(_: impl Send) {}
    keep(input); //~ between threads safely
    keep(output); //~ between threads safely
    keep(copy); //~ between threads safely
}

pub fn bytes_kept_beyond_the_call(copy: Snapshot<CmDrep>) -> &'static [u8] {
    copy.p_drep_pdata() //~ cannot return value referencing
}
