//! Outputs whose size a process chooses.

use ibal_abi::raw::UmvBuf;
use ibal_abi::request::VENDOR_COMMAND;

use super::address;
use crate::input::Input;

const FENCE: [u8; 64] = [0xfe; _];

/// Room for an output. Dropping it checks the bytes that follow.
pub struct Room(Vec<u8>);

impl Room {
    pub fn new(size: u32) -> Self {
        Self([&vec![0; size as usize][..], &FENCE].concat())
    }

    pub fn pointer<T>(&mut self) -> *mut T {
        self.0.as_mut_ptr().cast()
    }
}

impl Drop for Room {
    fn drop(&mut self) {
        assert!(self.0.ends_with(&FENCE), "an output exceeds its room");
    }
}

/// The data of a process's vendor library, if it has any.
pub struct Vendor(Option<(UmvBuf, Room)>);

impl Vendor {
    pub fn new(input: &mut Input) -> Self {
        Self(input.one_in(3).then(|| {
            let [input_size, output_size] = [(); 2].map(|()| input.pick(&[8, 0, 7, 40]));
            let mut room = Room::new(input_size.max(output_size));
            let (command, p_inout_buf) =
                (input.mostly(VENDOR_COMMAND), address::<u8>(room.pointer()));
            (UmvBuf { command, status: 0, input_size, output_size, p_inout_buf }, room)
        }))
    }

    pub fn pointer(&mut self) -> *mut UmvBuf {
        self.0.as_mut().map_or(std::ptr::null_mut(), |(umv, _)| umv)
    }
}
