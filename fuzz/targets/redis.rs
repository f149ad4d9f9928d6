#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| zklb_fuzz::database::redis(data));
