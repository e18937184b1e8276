//! Runs the built tool as a user would.

use std::io::Write;
use std::process::{Command, Stdio};

pub struct Finished {
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

/// The tool, with every GPU hidden so that the tests mean the same on any machine.
pub fn millpond(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_millpond"));
    command.args(arguments).env_remove("MILLPOND_OPTIONS").env("CUDA_VISIBLE_DEVICES", "");
    command
}

pub fn run(command: &mut Command, input: &[u8]) -> Finished {
    let piped = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = piped.spawn().unwrap();
    // A tool that refuses its arguments exits without reading.
    let _ = child.stdin.take().unwrap().write_all(input);
    let output = child.wait_with_output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    let status = output.status.code().expect("the tool was killed");
    Finished { status, stdout: text(output.stdout), stderr: text(output.stderr) }
}

#[track_caller]
pub fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "no {part:?} in:\n{text}");
}
