//! A replay's memory follows the live blocks, not the rows.
#![cfg(target_os = "linux")]

use std::io::{BufWriter, Write};
use std::process::{Command, Stdio};

/// Replays a log in which every block has a new address and few are live at once. Returns the
/// highest resident memory of any child so far.
fn peak_kib_after_replaying(blocks: u64) -> libc::c_long {
    let page = tempfile::NamedTempFile::new().unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_millpond"));
    // The limit bounds the allocator's records of cached blocks, which are not under test here.
    command.args(["replay", "-", "--lag", "100", "--options", "limit=16MiB", "--html"]);
    command.arg(page.path());
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap();
    let mut log = BufWriter::new(child.stdin.take().unwrap());
    writeln!(log, "Action,Pointer,Size,Stream").unwrap();
    for block in 1..=blocks {
        let (bytes, stream) = (1 + block * 7919 % 100_000, 16 + block % 4);
        writeln!(log, "allocate,{block:#x},{bytes},{stream:#x}").unwrap();
        if block > 50 {
            writeln!(log, "free,{:#x},,{:#x}", block - 50, 16 + block % 3).unwrap();
        }
    }
    drop(log);
    assert!(child.wait().unwrap().success());

    // SAFETY: all zeros is a valid `rusage`, and the call writes only to it.
    unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        assert_eq!(libc::getrusage(libc::RUSAGE_CHILDREN, &mut usage), 0);
        usage.ru_maxrss
    }
}

#[test]
fn memory_does_not_grow_with_the_rows() {
    let short = peak_kib_after_replaying(15_000);
    let long = peak_kib_after_replaying(75_000);
    // As little as 8 bytes kept for each further row would exceed this.
    assert!(long - short < 900, "{short} KiB grew to {long} KiB");
}
