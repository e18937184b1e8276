//! `millpond doctor`, from the outside.

mod common;

use common::{Finished, assert_has, millpond, run};

fn doctor(variable: &str) -> Finished {
    run(millpond(&["doctor"]).env("MILLPOND_OPTIONS", variable), b"")
}

#[test]
fn without_a_gpu_it_says_so_and_tests_the_simulator() {
    let doctor = run(&mut millpond(&["doctor"]), b"");
    assert_eq!(doctor.status, 0, "{}", doctor.stdout);
    assert_has(&doctor.stdout, "none usable: ");
    assert_has(&doctor.stdout, "Self-test on the simulator");
    assert_eq!(doctor.stdout.matches("\n  ok ").count(), 6, "{}", doctor.stdout);
}

#[test]
fn a_gpu_that_is_demanded_and_missing_is_a_failure() {
    let doctor = doctor("driver=cuda");
    assert_eq!(doctor.status, 1);
    assert_has(&doctor.stdout, "none usable: ");
}

#[test]
fn it_lists_devices_abilities_and_the_options_in_force() {
    let mut command = millpond(&["doctor", "--options", "keep=1GiB"]);
    let doctor = run(command.env("MILLPOND_OPTIONS", "driver=sim, LIMIT=2GiB"), b"");
    assert_eq!(doctor.status, 0, "{}", doctor.stdout);
    for part in ["limit=2GiB,keep=1GiB", "Device 1", "backing=expandable  yes"] {
        assert_has(&doctor.stdout, part);
    }
}

#[test]
fn options_that_cannot_work_fail_the_self_test() {
    let doctor = doctor("driver=sim,limit=4KiB");
    assert_eq!(doctor.status, 1);
    assert_has(&doctor.stdout, "FAILED  data survives a round trip");
    assert_has(&doctor.stdout, "out of memory");
}

#[test]
fn a_misspelt_option_is_named_with_its_source() {
    let doctor = doctor("limt=1GiB");
    assert_eq!(doctor.status, 2);
    assert_has(&doctor.stderr, "MILLPOND_OPTIONS");
    assert_has(&doctor.stderr, "limt");
}

#[test]
fn the_self_test_leaves_a_recording_alone() {
    let recording = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&recording, "precious").unwrap();
    assert_eq!(doctor(&format!("driver=sim,trace={}", recording.path().display())).status, 0);
    assert_eq!(std::fs::read_to_string(&recording).unwrap(), "precious");
}
