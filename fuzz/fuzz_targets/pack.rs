#![no_main]

use std::cell::RefCell;

thread_local!(static CODEC: RefCell<tender_codec::Codec> = RefCell::default());

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    CODEC.with_borrow_mut(|codec| tender_pool::testing::parsers::pack(codec, bytes))
});
