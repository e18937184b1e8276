//! The option parser: any text gives a short error, or options that survive being printed.

#![no_main]

use millpond_core::Options;

libfuzzer_sys::fuzz_target!(|text: &str| {
    match text.parse::<Options>() {
        Ok(options) => {
            let printed = options.to_string();
            assert_eq!(printed.parse(), Ok(options), "{printed}");
        }
        Err(error) => assert!((10..2000).contains(&error.to_string().len()), "{error}"),
    }
});
