use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::{fs, thread};

use millpond_core::sim::Simulator;
use millpond_core::{Pool, Stream};

use crate::child::in_child;
use crate::defaults::in_fork;
use crate::pool_on;

/// A path in an empty directory.
fn scratch(name: &str) -> PathBuf {
    let directory = Path::new(env!("CARGO_TARGET_TMPDIR")).join("traces").join(name);
    let _ = fs::remove_dir_all(&directory);
    fs::create_dir_all(&directory).unwrap();
    directory.join("log.csv")
}

fn rows(path: &Path) -> Vec<Vec<String>> {
    let text = fs::read_to_string(path).unwrap();
    let body = text.strip_prefix("Thread,Time,Action,Pointer,Size,Stream\n").unwrap();
    assert!(text.ends_with('\n'));
    let rows: Vec<Vec<_>> =
        body.lines().map(|row| row.split(',').map(String::from).collect()).collect();
    assert!(rows.iter().all(|row| row.len() == 6 && row[1].len() == "00:00:00.000000".len()));
    rows
}

fn sizes(path: &Path) -> Vec<String> {
    rows(path).iter().map(|row| row[4].clone()).collect()
}

fn churn(pool: &Pool, bytes: usize, stream: Stream) -> u64 {
    let address = pool.allocate(bytes, stream).unwrap();
    // SAFETY: no work uses the block.
    unsafe { pool.free(address, stream) }.unwrap();
    address
}

#[test]
fn rows_are_in_rmms_format() {
    let (sim, path) = (Simulator::new(), scratch("format"));
    fs::write(&path, "an older and longer file ".repeat(100)).unwrap();
    let pool = pool_on(&sim, &format!("limit=8MiB,trace={}", path.display()));
    let first = churn(&pool, 1000, Stream::LEGACY);
    pool.allocate(1 << 30, Stream::PER_THREAD).unwrap_err();
    assert_eq!(rows(&path).len(), 3, "a refusal is written out at once");
    let stream = sim.create_stream(0);
    let second = churn(&pool, 7, stream);
    drop(pool);

    let expected = [
        format!("allocate,{first:#x},1000,0"),
        format!("free,{first:#x},1000,0"),
        "allocate failure,(nil),1073741824,0x2".into(),
        format!("allocate,{second:#x},7,{:#x}", stream.raw()),
        format!("free,{second:#x},7,{:#x}", stream.raw()),
    ];
    assert_eq!(rows(&path).iter().map(|row| row[2..].join(",")).collect::<Vec<_>>(), expected);
}

#[test]
fn many_threads_log_each_free_before_its_address_is_reused() {
    let (sim, path) = (Simulator::new(), scratch("threads"));
    let pool = pool_on(&sim, &format!("trace={}", path.display()));
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| (0..500).for_each(|_| _ = churn(&pool, 4096, Stream::LEGACY)));
        }
    });
    drop(pool);
    let (rows, mut live) = (rows(&path), HashSet::new());
    for row in &rows {
        assert!(if row[2] == "allocate" { live.insert(&row[3]) } else { live.remove(&row[3]) });
    }
    assert_eq!(
        (rows.len(), rows.iter().map(|row| &row[0]).collect::<HashSet<_>>().len()),
        (4000, 4)
    );
}

#[test]
fn the_defaults_get_sibling_files_that_are_flushed_at_exit_and_not_doubled_by_a_fork() {
    let path = scratch("defaults");
    let options = format!("driver=sim,trace={}", path.display());
    let ran = in_child(&[("MILLPOND_OPTIONS", &options)], || {
        churn(Pool::default_pinned().unwrap(), 30, Stream::LEGACY);
        churn(Pool::default_for(0).unwrap(), 10, Stream::LEGACY);
        churn(Pool::default_for(1).unwrap(), 20, Stream::LEGACY);
        let explicit = Pool::new(&options.parse().unwrap()).unwrap();
        let mut another = Some(Pool::new(&options.parse().unwrap()).unwrap());
        churn(&explicit, 40, Stream::LEGACY);
        churn(another.as_ref().unwrap(), 50, Stream::LEGACY);
        in_fork(|| another = None);
    });
    if ran.is_some() {
        for (name, size) in
            [("", "10"), (".dev1", "20"), (".pinned", "30"), (".dev0", "40"), (".dev0.2", "50")]
        {
            assert_eq!(sizes(&path.with_file_name(format!("log{name}.csv"))), [size, size]);
        }
    }
}

#[test]
fn a_bad_path_is_reported_once_and_does_no_harm() {
    let path = scratch("bad").join("missing/log.csv");
    let errors = in_child(&[], || {
        let pool = pool_on(&Simulator::new(), &format!("trace={}", path.display()));
        (0..100).for_each(|_| _ = churn(&pool, 1, Stream::LEGACY));
    });
    if let Some(errors) = errors {
        assert_eq!(errors.matches("missing/log.csv: No such file").count(), 1, "{errors}");
    }
}

#[test]
fn a_full_disk_is_reported_once_and_leaves_whole_rows() {
    let path = scratch("full");
    let errors = in_child(&[], || {
        let room = libc::rlimit { rlim_cur: 100_000, rlim_max: 100_000 };
        // SAFETY: this process is the test's own. Writes beyond the cap now fail as on a full disk.
        unsafe {
            libc::signal(libc::SIGXFSZ, libc::SIG_IGN);
            assert_eq!(libc::setrlimit(libc::RLIMIT_FSIZE, &room), 0);
        }
        let pool = pool_on(&Simulator::new(), &format!("trace={}", path.display()));
        (0..3000).for_each(|_| _ = churn(&pool, 1, Stream::LEGACY));
    });
    if let Some(errors) = errors {
        assert_eq!(errors.matches("cannot write the trace").count(), 1, "{errors}");
        assert!((1000..6000).contains(&rows(&path).len()));
    }
}
