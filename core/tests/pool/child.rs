//! Runs a test in a process of its own, for state that a process has only once.

use std::env;
use std::process::Command;

const MARK: &str = "MILLPOND_TEST_CHILD";

/// In the parent, runs the calling test again with these variables set, checks that it passed,
/// and returns its standard error. In that child, runs `test` and returns `None`.
pub fn in_child(variables: &[(&str, &str)], test: impl FnOnce()) -> Option<String> {
    if env::var_os(MARK).is_some() {
        test();
        return None;
    }
    let name = std::thread::current().name().expect("tests run on named threads").to_owned();
    let output = Command::new(env::current_exe().unwrap())
        .args([&name, "--exact", "--nocapture"])
        .env_remove("MILLPOND_OPTIONS")
        .env(MARK, "1")
        .envs(variables.iter().copied())
        .output()
        .unwrap();
    let [out, errors] = [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
    assert!(
        output.status.success() && out.contains("1 passed"),
        "{}\n{out}{errors}",
        output.status
    );
    Some(errors.into_owned())
}
